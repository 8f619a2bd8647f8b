"""Incremental detokenization, which emits only whole characters and no part of a stop string."""

import codecs
from collections.abc import Collection, Mapping, Sequence

from modelbay.plugin import Vocabulary


def unfinished_match(text: str, candidates: Sequence[str]) -> int:
    """The length of the longest suffix of `text` that is a prefix of one of the candidates."""
    longest = min(len(text), max(map(len, candidates), default=1) - 1)
    for length in range(longest, 0, -1):
        if any(candidate.startswith(text[-length:]) for candidate in candidates):
            return length
    return 0


class TextStream:
    """Turns a reply's tokens into text one at a time, and watches for stop strings."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        reply_prefix: str | None = None,
        shown: Collection[int] = (),
        watched: Mapping[str, int] | None = None,
    ) -> None:
        """With a `reply_prefix` the tokens begin a new text, and that prefix is stripped from it.
        Without one, they continue a prompt.

        Control tokens add no text, unless they are in `shown`. Those in `watched` stay hidden, but
        can complete a stop string.
        """
        self._shown = shown
        self._watched = {
            token: name for name, token in (watched or {}).items() if token not in shown
        }
        self._vocabulary, self._stops = vocabulary, stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start, self._prefix = reply_prefix is not None, reply_prefix or ""
        self._held = ""
        self.released = 0
        """How many characters have been emitted."""
        self.stop: str | None = None
        """The stop string that has been reached."""

    @property
    def length(self) -> int:
        """How many characters have been decoded."""
        return self.released + len(self._held)

    def add(self, token: int) -> str:
        """Take a token, and return the text that can now be emitted."""
        is_hidden = token in self._vocabulary.special_ids and token not in self._shown
        if is_hidden and token not in self._watched:
            return ""
        data = self._vocabulary.token_bytes(token)
        if self._at_start and data:
            self._at_start = False
            if not self._vocabulary.decode([token]).startswith(" "):
                data = data.removeprefix(b" ")  # The space was only a word-start mark.
        return self._release(self._decoder.decode(data), final=False)

    def finish(self) -> str:
        """The text that was held back. A last character that never became whole is dropped."""
        return self._release("", final=True) if self.stop is None else ""

    def pass_stop(self) -> str:
        """Ignore the stop string that was reached, and return the text up to the next one."""
        first, self._held, self.stop = self._held[0], self._held[1:], None
        self.released += 1
        return first + self._release("", final=False)

    def _release(self, text: str, final: bool) -> str:
        self._held += text
        if self._prefix:
            if (
                not final
                and len(self._held) < len(self._prefix)
                and self._prefix.startswith(self._held)
            ):
                return ""
            self._held, self._prefix = self._held.removeprefix(self._prefix), ""
        # The stop string that is complete first wins, however the text was cut into tokens.
        found = [(at + len(s), at, s) for s in self._stops if (at := self._held.find(s)) >= 0]
        if found:
            _, cut, self.stop = min(found)
        else:
            cut = len(self._held) - (0 if final else unfinished_match(self._held, self._stops))
        free, self._held = self._held[:cut], self._held[cut:]
        self.released += cut
        for name in self._watched.values():
            free = free.replace(name, "")
        return free
