"""Turns one reply's tokens into events: detokenizes, applies stop strings, and parses."""

from collections.abc import Collection

from modelbay.text.reply.events import Event
from modelbay.text.reply.parser import Place, ReplyParser
from modelbay.text.stream import TextStream


class ReplyState:
    def __init__(
        self,
        text: TextStream,
        parser: ReplyParser | None = None,
        stops_anywhere: Collection[str] = (),
        min_tokens: int = 0,
    ) -> None:
        """A stop string applies only in the answer's text, unless it is in `stops_anywhere`."""
        self.text, self._parser = text, parser
        self._anywhere, self._tokens_to_go = stops_anywhere, min_tokens
        self.thinking_tokens = 0

    @property
    def place(self) -> Place:
        return self._parser.place if self._parser else "text"

    @property
    def called(self) -> bool:
        return self._parser is not None and self._parser.called

    def add(self, token: int) -> list[Event]:
        before = self.place
        self._tokens_to_go -= 1
        events = self._parsed(self.text.add(token))
        while (stop := self.text.stop) is not None and not self._applies(stop):
            events += self._parsed(self.text.pass_stop())
        self.thinking_tokens += "thinking" in (before, self.place)
        return events

    def finish(self) -> list[Event]:
        return self._parsed(self.text.finish(), final=True)

    def stop_parsing(self) -> None:
        """Treat all that follows as the answer's text, even if it looks like markup."""
        self._parser = None

    def _applies(self, stop: str) -> bool:
        if self._tokens_to_go >= 0:
            return False
        between = self.place == "thought" and stop.isspace()
        return stop in self._anywhere or not (between or self.place in ("thinking", "call"))

    def _parsed(self, text: str, final: bool = False) -> list[Event]:
        if self._parser:
            return self._parser.feed(text, final)
        return [Event("text", text)] if text else []
