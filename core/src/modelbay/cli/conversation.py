"""The state and the commands of `modelbay chat`."""

import bisect
import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

from modelbay import cache
from modelbay.checkpoint.files import text_lines
from modelbay.cli import options
from modelbay.cli.transcript import Transcript
from modelbay.engine.api.limits import prompt_limit
from modelbay.engine.api.rendering import EFFORTS
from modelbay.engine.api.replies import Usage
from modelbay.engine.api.sync import Engine, Stream
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.progress import notice

SETTINGS = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty",
    "presence_penalty", "max_tokens", "seed", "stop", "reasoning_effort", "thinking_token_budget",
)  # fmt: skip
COMMANDS = {
    "/help": "show this list",
    "/exit": "leave; so does Ctrl-D",
    "/image": "add a picture, by path or URL, to your next message",
    "/reset": "forget the conversation",
    "/stats": "the speed of the last reply",
    "/metrics": "the engine's counters",
    "/set": "change settings, as in /set temperature=0.5;stop=END,STOP",
}


def user_message(text: str, pictures: Sequence[Any], detail: str = "auto") -> dict[str, Any]:
    parts = [{"type": "image", "image": picture, "detail": detail} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def open_picture(place: str, name: str) -> Any:
    """Whoever types a command may read their own files and network."""
    from modelbay.engine.api.pictures import read_picture

    return read_picture(place, name, ("file", "url"))


def cut_off(engine: Engine, generated: int, max_tokens: int | None) -> str:
    """Why a reply ended before the model did."""
    if generated == max_tokens:
        return f"The reply was cut off: max_tokens is {generated}."
    if generated == engine._model.sampling.max_new_tokens:
        return (
            f"The reply was cut off at the model's default of {generated} tokens; set max_tokens."
        )
    return "The reply was cut off: the context is full."


def read_lines() -> Iterator[str]:
    """What the user types, with line editing on a terminal."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from text_lines(sys.stdin.buffer, "Standard input")
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings

    class PrivateHistory(FileHistory):
        def store_string(self, string: str) -> None:
            cache.history_file()  # `cache clear` may have removed it, and its mode with it.
            super().store_string(string)

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    history = None
    with contextlib.suppress(OSError):  # The cache may be read-only.
        history = PrivateHistory(cache.history_file())
    prompt: PromptSession[str] = PromptSession(
        ">>> ",
        history=history,
        key_bindings=keys,
        completer=WordCompleter(list(COMMANDS), sentence=True),
        complete_while_typing=False,
    )
    notice("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            yield prompt.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


class Conversation:
    def __init__(
        self,
        engine: Engine,
        system: str | None,
        settings: dict[str, Any],
        allow_control_tokens: bool = False,
    ) -> None:
        self._engine, self._settings = engine, settings
        self._allow_control_tokens = allow_control_tokens
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, Any]] = []
        self._pictures: list[Any] = []
        self._usage: Usage | None = None

    def handle(self, line: str) -> None:
        """A mistake costs the user that line and nothing else."""
        try:
            if command := re.fullmatch(r"(/[a-z]+)(?:\s+(.*))?", line.strip(), re.DOTALL):
                self._command(command[1], command[2] or "")
            elif line.strip():
                pictures, self._pictures = self._pictures, []
                self._answer(user_message(line, pictures))
        except RequestError as error:
            notice(f"Error: {error}")

    def _command(self, name: str, argument: str) -> None:
        match name:
            case "/help":
                options.print_table(list(COMMANDS.items()))
                click.echo(f"Settings: {', '.join(SETTINGS)}.\nEscape, then Enter, adds a line.")
            case "/image":
                self._add_picture(argument.strip("'\""))
            case "/reset":
                self._turns, self._pictures = [], []
                notice("The conversation is forgotten.")
            case "/stats":
                click.echo(self._stats())
            case "/metrics":
                options.print_table(list(self._engine.metrics().items()))
            case "/set":
                self._set(argument)
            case _:
                raise RequestError(f"There is no command {name}. /help lists them.")

    def _add_picture(self, place: str) -> None:
        self._engine._model.check_takes_pictures()
        if not place:
            raise RequestError("Give a path or a URL, as in /image cat.jpg.")
        picture = open_picture(place, "The picture")
        self._pictures.append(picture)
        notice(f"The picture ({picture.width} x {picture.height}) goes with your next message.")

    def _set(self, text: str) -> None:
        try:
            given = options.parse_assignments(text)
        except ValueError as error:
            raise RequestError(f"{error}.") from error
        if unknown := given.keys() - set(SETTINGS):
            raise RequestError(f"There is no setting {min(unknown)}. Use {', '.join(SETTINGS)}.")
        changed = self._settings | {
            name: (value.split(",") if name == "stop" else options.as_number(value))
            if value
            else None
            for name, value in given.items()
        }
        fields = Fields(changed)
        self._engine._model.sampling.for_request(fields, 0)
        fields.integer("max_tokens", None, -1)
        fields.integer("thinking_token_budget", None, -1)
        fields.choice("reasoning_effort", EFFORTS, EFFORTS[0])
        self._settings = changed
        notice("; ".join(f"{n}={v}" for n, v in changed.items() if v is not None) or "Defaults.")

    def _stats(self) -> str:
        if self._usage is None:
            return "No reply has finished yet."
        usage, speed = self._usage, self._usage.extra
        return (
            f"prefill: {speed['prefill_tokens_per_s']:.1f} tokens/s ({usage.prompt_tokens} tokens, "
            f"{usage.prompt_tokens_details.cached_tokens} cached), "
            f"decode: {speed['decode_tokens_per_s']:.1f} tokens/s "
            f"({usage.completion_tokens} tokens)"
        )

    def _answer(self, message: dict[str, Any]) -> None:
        transcript, stream = Transcript(), self._make_room(message)
        reason = None
        try:
            with stream:
                for chunk in stream:
                    self._usage = chunk.usage or self._usage
                    for choice in chunk.choices:
                        transcript.add(choice.delta.content, choice.delta.reasoning_content)
                        reason = choice.finish_reason
        except KeyboardInterrupt:
            reason = None  # What was said so far stays in the conversation.
        transcript.end()
        if reason == "length" and self._usage:
            generated = self._usage.completion_tokens
            notice(cut_off(self._engine, generated, self._settings.get("max_tokens")))
        said = {"role": "assistant", "content": "".join(transcript.answer)}
        if transcript.thinking:
            said["reasoning_content"] = "".join(transcript.thinking)
        self._turns += [message, said]

    def _make_room(self, message: dict[str, Any]) -> Stream:
        """The request, without the oldest turns if they would leave no room for the reply."""
        model = self._engine._model
        context = min(model.longest, prompt_limit(model, "messages").tokens)
        asked = self._settings.get("max_tokens")
        reserve = context // 4 if asked in (None, -1) else min(asked, context // 2)

        def fitting(dropped: int, room: float) -> Stream | None:
            try:
                stream = self._request(dropped, message)
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                return None
            return stream if stream._jobs[0].prompt_tokens <= room else None

        if self._turns and (stream := fitting(0, context - reserve)):
            return stream
        # Down to half, so that the next few turns begin alike and come from the prefix cache.
        turns, half = range(len(self._turns) // 2), context // 2
        dropped = bisect.bisect(turns, False, key=lambda n: fitting(n, half) is not None)
        if dropped == len(turns) > 1 and fitting(dropped - 1, context - reserve):
            dropped -= 1  # The last turn is worth more than the cache.
        stream = self._request(dropped, message)  # If the message alone is too long, nothing goes.
        if dropped:
            del self._turns[: 2 * dropped]
            which = "turn is" if dropped == 1 else f"{dropped} turns are"
            stays = " The system message stays." if self._opening else ""
            notice(f"The context is full, so the oldest {which} forgotten.{stays}")
        return stream

    def _request(self, dropped: int, message: dict[str, Any]) -> Stream:
        """A stream runs only once it is read, so this is also how a prompt is measured."""
        return self._engine.chat.completions.create(
            messages=[*self._opening, *self._turns[2 * dropped :], message],
            stream=True,
            stream_options={"include_usage": True},
            allow_control_tokens=self._allow_control_tokens,
            **self._settings,
        )
