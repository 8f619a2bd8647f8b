"""Which replica takes a request: the least busy, unless another has seen how its prompt begins."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from modelbay.server.wire import as_json

AFFINITY = 3
"""How many more requests than another a replica may hold, for having seen the whole prompt."""
_BLOCK_BYTES, _MOST_BLOCKS, _REMEMBERED_BLOCKS = 128, 4096, 1 << 15
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "prompt", "input")

Replica = TypeVar("Replica")


def prefix_keys(request: Mapping[str, Any], tenant: str = "") -> list[int]:
    """A hash of the prompt up to the end of each block. The front has no tokenizer, but requests
    that begin with the same text begin with the same tokens.

    The hashes are kept apart as the prefix cache is. Else the replica that a request goes to would
    tell what another client has sent.
    """
    owner = hash(as_json([tenant, *map(request.get, ("user", "safety_identifier", "cache_salt"))]))
    text = as_json([request.get(name) for name in _PROMPT_FIELDS])
    ends = range(_BLOCK_BYTES, min(len(text), _BLOCK_BYTES * _MOST_BLOCKS) + 1, _BLOCK_BYTES)
    blocks = (text[end - _BLOCK_BYTES : end] for end in ends)
    keys = itertools.accumulate(blocks, lambda key, block: hash((key, block)), initial=owner)
    return list(keys)[1:]


class Router(Generic[Replica]):
    def __init__(self) -> None:
        self._seen: dict[Replica, dict[int, None]] = {}  # Both with the oldest first.

    def choose(self, loads: Mapping[Replica, int], keys: list[int]) -> Replica:
        """`loads` has the replicas that can take a request. Equals take turns."""

        def cost(replica: Replica) -> float:
            seen = self._seen.get(replica, {})
            shared = sum(1 for _ in itertools.takewhile(seen.__contains__, keys))
            return loads[replica] - AFFINITY * shared / max(len(keys), 1)

        in_turn = [r for r in loads if r not in self._seen] + [r for r in self._seen if r in loads]
        chosen = min(in_turn, key=cost)
        self._remember(chosen, reversed(keys))  # A prefix's end is the first to be forgotten.
        return chosen

    def forget(self, replica: Replica) -> None:
        """It has lost its cache."""
        self._seen.pop(replica, None)

    def _remember(self, replica: Replica, keys: Iterable[int]) -> None:
        self._seen[replica] = seen = self._seen.pop(replica, {})
        for key in keys:
            seen[key] = seen.pop(key, None)
        for key in list(itertools.islice(seen, max(len(seen) - _REMEMBERED_BLOCKS, 0))):
            del seen[key]
