"""Buffers the parser's events, and holds back those that may still turn out to be wrong."""

from modelbay.text.reply.events import Event, EventKind

HELD_ARGUMENTS = 128
"""A call is held back until it is complete or its arguments have this many characters. One that
breaks off before then can still be returned as text."""


class EventBuffer:
    def __init__(self) -> None:
        self._ready: list[tuple[EventKind, list[str]]] = []
        self._blank: list[str] = []
        self._name: str | None = None
        self._held: list[list[str]] = [[]]
        """The arguments so far, in the pieces in which they came."""
        self._count = 0
        self.calling = False
        """Whether a call has been reported and is not yet complete."""
        self.calls = 0

    def take(self) -> list[Event]:
        """Remove and return the events that are ready."""
        ready, self._ready = self._ready, []
        if self._held[-1]:
            self._held.append([])
        return [Event(kind, "".join(texts)) for kind, texts in ready]

    def prose(self, kind: EventKind, text: str) -> None:
        """Add text, but hold back trailing whitespace: before a mark, it is part of the format."""
        if body := text.rstrip():
            self.add(kind, self.take_blank() + body)
        if len(body) < len(text):
            self._blank.append(text[len(body) :])

    def take_blank(self) -> str:
        blank, self._blank = "".join(self._blank), []
        return blank

    def flush(self) -> None:
        self.add("text", self.take_blank())

    def name(self, name: str) -> None:
        self._name = name
        self.arguments("")

    def arguments(self, text: str) -> None:
        if self.calling:
            self.add("arguments", text)
            return
        self._held[-1] += [text] if text else []
        self._count += len(text)
        if self._count >= HELD_ARGUMENTS and self._name is not None:
            self._report()

    def finish_call(self) -> None:
        if not self.calling:
            self._report()
        self.calls += 1
        self.drop_call()

    def drop_call(self) -> None:
        self._name, self._held, self._count, self.calling = None, [[]], 0, False

    def _report(self) -> None:
        assert self._name is not None
        self._ready.append(("call", [self._name]))
        self._ready += (("arguments", texts) for texts in self._held if texts)
        self._held, self.calling = [[]], True

    def add(self, kind: EventKind, text: str) -> None:
        if self._ready and self._ready[-1][0] == kind:
            self._ready[-1][1].append(text)
        elif text:
            self._ready.append((kind, [text]))
