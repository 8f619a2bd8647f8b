"""Splits a reply, as it arrives, into thinking, text and tool calls."""

import functools
import math
import re
from collections.abc import Collection
from typing import Literal

from modelbay.plugin import Channels, Thinking
from modelbay.text.reply.calls import CallReader, Schemas
from modelbay.text.reply.events import Event
from modelbay.text.reply.format import ReplyFormat, words
from modelbay.text.reply.output import EventBuffer
from modelbay.text.reply.scanner import Reading, Scanner

Place = Literal["start", "thinking", "thought", "text", "call"]
"""The part of the reply that the parser is in. `thought` is just after the thinking has ended.
There and at `start`, what follows is not yet known."""


class ReplyParser:
    """An incremental parser: `feed` takes the next piece of a reply, and returns its events.

    How the text is cut into pieces changes only how the events are cut. What turns out to be no
    tool call stays text, and a call inside the thinking is only thinking.
    """

    def __init__(
        self,
        format: ReplyFormat,
        schemas: Schemas | None = None,
        *,
        place: Place = "start",
        controls: Collection[str] = (),
        most_calls: float = math.inf,
        lenient: bool = True,
    ) -> None:
        """`place` is the state in which the prompt leaves the reply, and `controls` names the
        control tokens among the marks. If `lenient`, a call may lack its outer mark."""
        self.place: Place = place
        self._scanner, self._output = Scanner(), EventBuffer()
        self._thinking, self._controls = format.thinking, controls
        self._calls = CallReader(
            self._scanner, self._output, format.calls, schemas or {}, most_calls
        )
        self._entries = self._calls.entries(lenient) if schemas else {}
        self._bare_calls = bool(schemas) and not self._entries
        self._text = functools.partial(self._output.prose if schemas else self._output.add, "text")
        self._reader = self._messages(format.channels) if format.channels else self._reply()

    @property
    def called(self) -> bool:
        """Whether the reply has tool calls, and all of them are complete."""
        return self._output.calls > 0 and not self._calls.broken

    def feed(self, text: str, final: bool = False) -> list[Event]:
        self._scanner.add(text, final)
        next(self._reader, None)
        return self._output.take()

    def _reply(self) -> Reading[None]:
        """Read a reply whose thinking and calls are set off by marks."""
        scanner, output = self._scanner, self._output
        if self.place != "text":
            yield from self._before_the_answer()
            if self._bare_calls:
                yield from self._try_calls("")
        # Prose may mention a tag, but a control token is always a mark.
        marks = (self._thinking.start, self._thinking.end) if self._thinking else ()
        certain = {words(mark)[0]: mark for mark in marks if words(mark)[0] in self._controls}
        while True:
            self.place = "text"
            mark = yield from scanner.until([*self._entries, *certain], self._text)
            if mark is None:
                break
            if mark in self._entries:
                yield from self._try_calls(self._entries[mark])
            elif self._thinking and certain[mark] == self._thinking.start:
                yield from scanner.accept_words(certain[mark])
                yield from self._think(self._thinking)
            else:
                scanner.take(len(mark))
        if not output.calls:
            output.flush()

    def _before_the_answer(self) -> Reading[None]:
        scanner, marks = self._scanner, self._thinking
        if marks is None:
            return
        start, end = marks.start.strip(), marks.end.strip()
        while True:
            if self.place == "thinking":
                yield from self._think(marks)
            blank = yield from scanner.blank()
            if (mark := (yield from scanner.accept(start, end))) is None:
                break
            self.place = "thinking" if mark == start else "thought"
        # Newlines after the thinking belong to the format, but indentation belongs to the answer.
        _, newline, indentation = blank.rpartition("\n")
        self._text(blank if self.place == "start" else indentation if newline else "")

    def _think(self, marks: Thinking) -> Reading[None]:
        self.place = "thinking"
        yield from self._scanner.blank()
        yield from self._scanner.accept(marks.start.strip())  # The prompt had opened it already.
        yield from self._thoughts([marks.end.strip()])
        yield from self._scanner.accept(marks.end.strip())
        self.place = "thought"

    def _thoughts(self, ends: list[str]) -> Reading[None]:
        output = self._output
        before = output.take_blank()
        yield from self._scanner.blank()
        yield from self._scanner.until(ends, functools.partial(output.prose, "thinking"))
        output.take_blank()
        self._text(before)

    def _try_calls(self, entry: str) -> Reading[None]:
        self.place = "call" if entry else "text"
        self._text((yield from self._calls.attempt(lambda: self._calls.run(entry))))

    def _messages(self, marks: Channels) -> Reading[None]:
        """Read a reply that is a run of messages with channel headers, as in Harmony."""
        scanner, output = self._scanner, self._output
        opens = [words(marks.start)[0], marks.channel]
        ends, addressed = [marks.end, *opens], marks.recipient.partition("=")[0] + "="
        if self.place == "text":
            yield from scanner.until(ends, self._text)
        while True:
            if self.place == "thinking":
                yield from self._thoughts(ends)
                self.place = "thought"
            yield from scanner.accept(marks.end)
            blank = yield from scanner.blank()
            if not (yield from scanner.peek()):
                break
            if (yield from scanner.sees(*opens, addressed)):
                self.place = "thought" if self.place != "start" else "start"
                written: list[str] = []
                yield from scanner.until([marks.message], written.append)
                yield from scanner.accept(marks.message)
                header = "".join(written)
                if name := re.search(rf"{re.escape(addressed)}([^\s<]+)", header):
                    self.place = "call"
                    tool = name[0].removeprefix(marks.recipient).removeprefix(addressed)
                    reader = functools.partial(self._calls.named, tool)
                    self._text((yield from self._calls.attempt(reader)))
                elif header.partition(marks.channel)[2].lstrip().startswith(marks.thinking):
                    self.place = "thinking"
                    continue
            else:
                self._text(blank)
            self.place = "text"
            yield from scanner.until(ends, self._text)
        if not output.calls:
            output.flush()
