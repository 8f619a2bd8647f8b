"""The state and the commands of `modelbay chat`."""

import bisect
import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
from PIL import Image

from modelbay import cache
from modelbay.checkpoint.files import text_lines
from modelbay.cli import options
from modelbay.cli.chat_file import ChatFile, SavedChat, Turn
from modelbay.cli.terminal import printable
from modelbay.cli.transcript import Transcript
from modelbay.engine.api.limits import prompt_limit
from modelbay.engine.api.pictures import read_picture
from modelbay.engine.api.rendering import EFFORTS
from modelbay.engine.api.replies import Usage
from modelbay.engine.api.sync import Engine, ReplyStream
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.paths import user_path
from modelbay.plugin import Message
from modelbay.progress import notice

SETTINGS = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty",
    "presence_penalty", "max_tokens", "seed", "stop", "reasoning_effort", "thinking_token_budget",
)  # fmt: skip
COMMANDS = {
    "/help": "show this list",
    "/exit": "leave; so does Ctrl-D",
    "/image": "add a picture, by path or URL, to your next message",
    "/save": "save the conversation to a new file, now and after each reply",
    "/resume": "go on with a saved conversation, as in /resume trip.json",
    "/reset": "forget the conversation; a saved one stays in its file",
    "/stats": "the speed of the last reply",
    "/metrics": "the engine's counters",
    "/set": "change settings, as in /set temperature=0.5;stop=END,STOP",
}
_UNSEEN_PICTURE = "[A picture, which you cannot see.]\n"
_RECALLED_TURNS = 2


def user_message(
    text: str, pictures: Sequence[Image.Image], detail: str = "auto"
) -> dict[str, Any]:
    parts = [{"type": "image", "image": picture, "detail": detail} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def open_picture(place: str, name: str) -> Image.Image:
    """Read a picture from a path or a URL. A local user may read their own files and network."""
    return read_picture(place, name, ("file", "url"))


def cut_off(engine: Engine, generated: int, max_tokens: int | None) -> str:
    """The notice that says which limit cut a reply off."""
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


def _public_name(model: str) -> str:
    """A saved chat may be shared, so a local model goes by its name, as on the server."""
    path = user_path(model)
    return os.path.basename(os.path.abspath(path)) if path.exists() else model


class ChatSession:
    """One terminal chat: handles each typed line as a slash command or as a message."""

    def __init__(
        self,
        engine: Engine,
        system: str | None,
        settings: Mapping[str, object],
        allow_control_tokens: bool = False,
        *,
        markdown: bool = True,
    ) -> None:
        self._engine, self._markdown = engine, markdown
        self._allow_control_tokens = allow_control_tokens
        self._flags = SavedChat(system=system, settings=dict(settings))
        """What the command line asked for. It overrides the values of a resumed chat."""
        self._chat = SavedChat(_public_name(engine._model.name), system, dict(settings))
        """The whole conversation, as it is saved, including turns that the model no longer sees."""
        self._turns: list[Message] = []
        """The messages that the model still sees."""
        self._file: ChatFile | None = None
        self._unsaved = False
        self._pictures: list[Image.Image] = []
        self._usage: Usage | None = None

    def handle(self, line: str) -> None:
        """Handle one line. A `RequestError` is printed, and the chat goes on."""
        try:
            if command := re.fullmatch(r"(/[a-z]+)(?:\s+(.*))?", line.strip(), re.DOTALL):
                self._command(command[1], command[2] or "")
            elif line.strip():
                pictures, self._pictures = self._pictures, []
                self._answer(line, pictures)
        except RequestError as error:
            notice(f"Error: {error}")

    def resume(self, name: str) -> None:
        if self._unsaved:
            raise RequestError("This conversation is not saved. /save it or /reset it first.")
        chat = (file := ChatFile(name)).read()
        if unknown := chat.settings.keys() - set(SETTINGS):
            raise RequestError(f"{name} has the unknown setting {min(unknown)!r:.60}. Remove it.")
        chat.settings |= {n: v for n, v in self._flags.settings.items() if v is not None}
        chat.system = chat.system if self._flags.system is None else self._flags.system
        try:
            self._check(chat.settings)
            turns = [m for turn in chat.turns for m in (self._message_of(turn), turn.reply())]
        except RequestError as error:
            raise RequestError(f"{name} cannot be resumed: {error}") from error
        self._recall(chat, name)
        chat.model = self._chat.model
        self._chat, self._turns, self._file, self._pictures = chat, turns, file, []

    def close(self) -> None:
        """Retry a failed save. If that fails too, save to a new file beside the chat's own."""
        if not (self._file and self._unsaved):
            return
        path = self._file.path
        with contextlib.suppress(RequestError):
            return self._file.write(self._chat)
        names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        copy = ChatFile(next(name for name in names if not os.path.lexists(name)))
        try:
            copy.write(self._chat)
        except RequestError as error:
            raise RequestError(
                f"The last replies are not saved, since {path.parent} is full or read-only. "
                "/save the chat elsewhere, or copy them from the screen."
            ) from error
        notice(f"{self._file.name} could not be replaced, so the chat is saved as {copy.name}.")

    def _command(self, name: str, argument: str) -> None:
        match name:
            case "/help":
                options.print_table(list(COMMANDS.items()))
                click.echo(f"Settings: {', '.join(SETTINGS)}.\nEscape, then Enter, adds a line.")
            case "/image":
                self._add_picture(argument.strip("'\""))
            case "/save":
                self._save_as(argument.strip("'\""))
            case "/resume" if argument:
                self.resume(argument.strip("'\""))
            case "/resume":
                raise RequestError("Name a saved chat, as in /resume trip.json.")
            case "/reset":
                self._reset()
            case "/stats":
                click.echo(self._stats())
            case "/metrics":
                options.print_table(list(self._engine.metrics().items()))
            case "/set":
                self._set(argument)
            case _:
                raise RequestError(f"There is no command {name}. /help lists them.")

    def _reset(self) -> None:
        self.close()
        kept = f" {self._file.name} stays as it is." if self._file else ""
        self._chat = SavedChat(self._chat.model, self._chat.system, self._chat.settings)
        self._turns, self._pictures, self._file, self._unsaved = [], [], None, False
        notice(f"The conversation is forgotten.{kept}")

    def _save_as(self, name: str) -> None:
        file = ChatFile(name) if name else self._file
        if file is None:
            raise RequestError("Name a new file, as in /save trip.json.")
        if self._file and self._file.path == file.path:
            file = self._file
        file.write(self._chat)
        self._file, self._unsaved = file, False
        notice(f"Saved to {file.name}, as each further reply will be.")

    def _autosave(self) -> None:
        self._unsaved = bool(self._chat.turns)
        if self._file:
            self._file.write(self._chat)
            self._unsaved = False

    def _message_of(self, turn: Turn) -> Message:
        if not self._engine._model.takes_pictures:
            return user_message(_UNSEEN_PICTURE * len(turn.pictures) + turn.text, [])
        return user_message(turn.text, [read_picture(p, "A picture", ()) for p in turn.pictures])

    def _recall(self, chat: SavedChat, name: str) -> None:
        """Say what was resumed and, on a terminal, show the last turns."""
        count = "1 turn" if len(chat.turns) == 1 else f"{len(chat.turns)} turns"
        notice(f"Resumed {name}, with {count}. Each further reply is saved there.")
        if chat.model and chat.model != self._chat.model:
            notice(f"The chat was with {printable(chat.model):.200}.")
        if not self._engine._model.takes_pictures and any(turn.pictures for turn in chat.turns):
            notice("This is a text model, so it is not shown the chat's pictures.")
        if sys.stdout.isatty():
            for turn in chat.turns[-_RECALLED_TURNS:]:
                click.echo(f">>> {printable(turn.text)}")
                transcript = Transcript(markdown=self._markdown)
                transcript.add(turn.answer)
                transcript.end()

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
        changed = self._chat.settings | {
            name: (value.split(",") if name == "stop" else options.as_number(value))
            if value
            else None
            for name, value in given.items()
        }
        self._check(changed)
        self._chat.settings = changed
        notice("; ".join(f"{n}={v}" for n, v in changed.items() if v is not None) or "Defaults.")
        self._autosave()

    def _check(self, settings: Mapping[str, object]) -> None:
        fields = Fields(settings)
        self._engine._model.sampling.for_request(fields, 0)
        fields.integer("max_tokens", None, -1)
        fields.integer("thinking_token_budget", None, -1)
        fields.choice("reasoning_effort", EFFORTS, EFFORTS[0])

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

    def _answer(self, text: str, pictures: Sequence[Image.Image]) -> None:
        message = user_message(text, pictures)
        transcript, stream = Transcript(markdown=self._markdown), self._make_room(message)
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
        finally:
            transcript.end()
        if reason == "length" and self._usage:
            generated = self._usage.completion_tokens
            notice(cut_off(self._engine, generated, self._max_tokens))
        turn = Turn(text, [*pictures], "".join(transcript.answer), "".join(transcript.thinking))
        self._chat.turns.append(turn)
        self._turns += [message, turn.reply()]
        self._autosave()

    @property
    def _max_tokens(self) -> int | None:
        return Fields(self._chat.settings).integer("max_tokens", None, -1)

    def _make_room(self, message: Message) -> ReplyStream:
        """Make the request, first dropping the oldest turns if they leave no room for the reply."""
        model = self._engine._model
        context = min(model.longest, prompt_limit(model, "messages").tokens)
        asked = self._max_tokens
        reserve = context // 4 if asked is None or asked == -1 else min(asked, context // 2)

        def fitting(dropped: int, room: float) -> ReplyStream | None:
            try:
                stream = self._request(dropped, message)
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                return None
            return stream if stream._jobs[0].prompt_tokens <= room else None

        if self._turns and (stream := fitting(0, context - reserve)):
            return stream
        # Drop to half the context, so the next few turns share a prefix and hit the prefix cache.
        turns, half = range(len(self._turns) // 2), context // 2
        dropped = bisect.bisect(turns, False, key=lambda n: fitting(n, half) is not None)
        if dropped == len(turns) > 1 and fitting(dropped - 1, context - reserve):
            dropped -= 1  # The last turn is worth more than the cache.
        stream = self._request(dropped, message)  # If this raises, no turn is dropped.
        if dropped:
            del self._turns[: 2 * dropped]
            which = "turn is" if dropped == 1 else f"{dropped} turns are"
            stays = "" if self._chat.system is None else " The system message stays."
            notice(f"The context is full, so the oldest {which} forgotten.{stays}")
        return stream

    def _request(self, dropped: int, message: Message) -> ReplyStream:
        """A stream without the `dropped` oldest turns. It runs only once it is read, so this also
        serves to count a prompt's tokens."""
        system = self._chat.system
        opening = [] if system is None else [{"role": "system", "content": system}]
        return self._engine.chat.completions.create(
            messages=[*opening, *self._turns[2 * dropped :], message],
            stream=True,
            stream_options={"include_usage": True},
            allow_control_tokens=self._allow_control_tokens,
            **self._chat.settings,
        )
