"""Prefix-aware routing: a request goes to the least busy replica, unless another one is likely to
have the start of its prompt in the prefix cache."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from modelbay.json_types import Json
from modelbay.server.wire import as_json

AFFINITY = 3
"""How many more requests than another a replica may hold and still be chosen, if it has seen the
whole prompt. A partial match counts in proportion."""
_BLOCK_BYTES, _MOST_BLOCKS, _REMEMBERED_BLOCKS = 128, 4096, 1 << 15
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "prompt", "input")

Replica = TypeVar("Replica")


def prefix_keys(request: Mapping[str, Json], tenant: str = "") -> list[int]:
    """A hash of the prompt up to the end of each block of bytes.

    The front process has no tokenizer, but requests that begin with the same text begin with the
    same tokens. The hashes are salted by tenant and user, like the prefix cache. Otherwise the
    choice of replica would reveal what another client has sent.
    """
    owner = hash(as_json([tenant, *map(request.get, ("user", "safety_identifier", "cache_salt"))]))
    text = as_json([request.get(name) for name in _PROMPT_FIELDS])
    ends = range(_BLOCK_BYTES, min(len(text), _BLOCK_BYTES * _MOST_BLOCKS) + 1, _BLOCK_BYTES)
    blocks = (text[end - _BLOCK_BYTES : end] for end in ends)
    keys = itertools.accumulate(blocks, lambda key, block: hash((key, block)), initial=owner)
    return list(keys)[1:]


class Router(Generic[Replica]):
    """Chooses among one model's replicas, and remembers which prefixes each has seen."""

    def __init__(self) -> None:
        self._seen: dict[Replica, dict[int, None]] = {}  # Both dicts are in LRU order.

    def choose(self, loads: Mapping[Replica, int], keys: list[int]) -> Replica:
        """`loads` maps each ready replica to its requests in flight. Ties go round robin."""

        def cost(replica: Replica) -> float:
            seen = self._seen.get(replica, {})
            shared = sum(1 for _ in itertools.takewhile(seen.__contains__, keys))
            return loads[replica] - AFFINITY * shared / max(len(keys), 1)

        in_turn = [r for r in loads if r not in self._seen] + [r for r in self._seen if r in loads]
        chosen = min(in_turn, key=cost)
        self._remember(chosen, reversed(keys))  # A prefix's end is the first to be forgotten.
        return chosen

    def forget(self, replica: Replica) -> None:
        """Drop a replica's prefixes, because its worker has ended and its cache is lost."""
        self._seen.pop(replica, None)

    def _remember(self, replica: Replica, keys: Iterable[int]) -> None:
        self._seen[replica] = seen = self._seen.pop(replica, {})
        for key in keys:
            seen[key] = seen.pop(key, None)
        for key in list(itertools.islice(seen, max(len(seen) - _REMEMBERED_BLOCKS, 0))):
            del seen[key]
