"""Finding the names of tokens in a text."""

import bisect
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence

_WINDOW = 1 << 16
"""How many characters one regex search covers. A search holds the GIL, so it must be short."""
_BRANCHINGS = 24


class NameMatcher:
    """Searches a text for any of a set of token names, with one regular expression."""

    def __init__(self, names: Iterable[str]) -> None:
        self._sorted = sorted(set(filter(None, names)))
        self._longest = max(map(len, self._sorted), default=0)
        self._pattern = re.compile(_trie(self._sorted, 0) if self._sorted else "(?!)")

    def find(self, text: str, *, overlapping: bool = False) -> Iterator[re.Match[str]]:
        """The matches from left to right, with the longest name at each position."""
        at = 0
        while at < len(text):
            end = at + _WINDOW
            found = self._pattern.search(text, at, end + self._longest)
            if found and found.start() < end:
                yield found
                at = found.start() + 1 if overlapping else found.end()
            else:
                at = end

    def begun(self, text: str) -> Iterator[int]:
        """The offsets from which the rest of `text` is an incomplete name."""
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            after = bisect.bisect_right(self._sorted, text[at:])
            if after < len(self._sorted) and self._sorted[after].startswith(text[at:]):
                yield at


def _trie(names: Sequence[str], depth: int) -> str:
    """A regex for sorted names, shaped as a trie because a tokenizer may have thousands."""
    shared = os.path.commonprefix(names)  # noqa: RUF071
    rests = [name[len(shared) :] for name in names if name != shared]
    if not rests:
        return re.escape(shared)
    if depth < _BRANCHINGS:
        groups = itertools.groupby(rests, lambda rest: rest[0])
        branches = [_trie(list(group), depth + 1) for _, group in groups]
    else:
        branches = [re.escape(rest) for rest in sorted(rests, key=len, reverse=True)]
    return f"{re.escape(shared)}(?:{'|'.join(branches)}){'?' * (len(rests) < len(names))}"
