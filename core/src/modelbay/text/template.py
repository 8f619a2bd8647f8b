"""A checkpoint's chat template, which is a stranger's program and so runs in its own process."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelbay import child
from modelbay.checkpoint import limits
from modelbay.errors import CheckpointError, ModelbayError, RequestError, describe
from modelbay.plugin import Message, Tool

_DISTRUST = "Do not trust this checkpoint; --conv-template replaces its template."


class JinjaTemplate:
    """Implements `modelbay.plugin.ChatTemplate`."""

    def __init__(self, texts: Mapping[str, str], tokens: Mapping[str, str]) -> None:
        if max(map(len, texts.values())) > limits.TEMPLATE_CHARACTERS:
            raise limits.exceeded("The chat template", limits.TEMPLATE_CHARACTERS, "characters")
        self._texts, self._tokens = texts, tokens

    def __call__(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
        called = tools or any("tool_calls" in message for message in messages)
        name = "tool_use" if called and "tool_use" in self._texts else "default"
        tools = tools or [] if name == "tool_use" else tools  # That one loops over them.
        text = self._texts.get(name) or next(iter(self._texts.values()))
        variables = {"messages": messages, "tools": tools, "documents": None, **self._tokens}
        outcome, result = _renderer.render(text, variables | {"add_generation_prompt": True})
        if outcome != "done":
            raise _explained(outcome, result)
        if not text.strip():
            raise CheckpointError(
                "The chat template is empty. Restore the publisher's file, or give another with "
                "--conv-template."
            )
        return result


def _explained(outcome: str, cause: str) -> ModelbayError:
    overruns = {
        "time": f"ran for over {limits.TEMPLATE_SECONDS} seconds",
        "memory": f"needed over {limits.TEMPLATE_MEMORY >> 20} MiB of memory",
        "long": "made a prompt far longer than its messages",
        "escaped": f"tried to leave its sandbox ({cause})",
    }
    match outcome:
        case "refused":
            return RequestError(f"The model's chat template refuses these messages: {cause}")
        case "failed":
            return RequestError(
                f"The model's chat template cannot render these messages ({cause})."
            )
        case "invalid":
            return CheckpointError(
                f"The chat template is not valid Jinja ({cause}). Restore the publisher's file, "
                "or give another with --conv-template."
            )
        case "crashed":
            return CheckpointError(f"The chat template could not be rendered: {cause}.")
    return CheckpointError(f"The chat template {overruns[outcome]}. {_DISTRUST}")


class _Renderer:
    """One process serves every template. It is started when needed, and ends with its input."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)
        atexit.register(self._stop)

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, text: str, variables: Mapping[str, Any]) -> tuple[str, str]:
        try:
            given = json.dumps(variables, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(
                f"The messages or tools are not JSON ({describe(error)})."
            ) from error
        longest = limits.TEMPLATE_CHARACTERS + limits.PROMPT_GROWTH * len(given)
        request = f"[{limits.TEMPLATE_SECONDS}, {json.dumps(text)}, {given}, {longest}]\n".encode()
        with self._lock:
            answer = b""
            try:
                answer = self._ask(request)
            finally:  # After an interruption its next answer would be to this request.
                status = None if answer.endswith(b"\n") else self._stop()
        if status is None:
            outcome, result = json.loads(answer)
            return outcome, result
        return "time" if status == -signal.SIGVTALRM else "crashed", child.describe_exit(status)

    def _ask(self, request: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = _start()
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        return self._process.stdout.readline()

    def _stop(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        process.kill()
        with contextlib.suppress(BrokenPipeError), process:  # Closes its pipes.
            pass
        return process.wait()


def _start() -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("renderer.py")
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-S", script, str(limits.TEMPLATE_MEMORY)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=child.environment(),
            start_new_session=True,  # Ctrl-C is for the caller.
        )
    except OSError as error:
        raise ModelbayError(
            f"Cannot start the process that renders chat templates: {error.strerror}."
        ) from error


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


_renderer = _Renderer()
