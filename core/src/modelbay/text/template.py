"""A checkpoint's Jinja chat template. It is untrusted code, so it runs in a child process."""

import json
from collections.abc import Mapping, Sequence

from modelbay.checkpoint import limits
from modelbay.errors import CheckpointError, ModelbayError, RequestError, describe
from modelbay.plugin import Message, Tool
from modelbay.system.child import ChildError, ChildPool
from modelbay.text.variables import read_variables

# There are several, so that one slow rendering holds up no other request.
_renderers = ChildPool("modelbay.text.renderer", size=4, site=False)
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
        if name == "tool_use":  # This template loops over the tools, so they cannot be `None`.
            tools = tools or []
        text = self._texts.get(name) or next(iter(self._texts.values()))
        variables = {"messages": messages, "tools": tools, "documents": None, **self._tokens}
        outcome, result = _render(text, variables | read_variables())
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


def _render(text: str, variables: Mapping[str, object]) -> tuple[str, str]:
    """Render in a child process. Returns `("done", prompt)`, or a kind of failure and its cause."""
    try:
        given = json.dumps(variables, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The messages or tools are not JSON ({describe(error)}).") from error
    longest = limits.TEMPLATE_CHARACTERS + limits.PROMPT_GROWTH * len(given)
    try:
        outcome, result = _renderers.call(
            text, given, longest, cpu_seconds=limits.TEMPLATE_SECONDS, memory=limits.TEMPLATE_MEMORY
        )
    except ChildError as error:
        return error.reason if error.reason in ("time", "memory") else "crashed", str(error)
    return outcome, result


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
