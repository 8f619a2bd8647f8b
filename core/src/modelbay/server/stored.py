"""The stored responses of the Responses API, which `previous_response_id` can name.

They are kept in the front process, which outlives workers and is shared by replicas. It never
parses them.
"""

import collections
import os
import re
from typing import NamedTuple, Self

from modelbay.server.failure import HttpError

MAX_STORED_MIB = 256
_ENTRY_BYTES = 512
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


class StoredResponse(NamedTuple):
    """A response, its output items, and the chat that led to it, each as one line of JSON."""

    response: bytes
    output: bytes
    messages: bytes
    """The whole chat before `output`, so that evicting one response never breaks another."""

    @classmethod
    def unpack(cls, payload: bytes) -> Self:
        return cls(*payload.split(b"\n"))

    def pack(self) -> bytes:
        return b"\n".join(self)

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + sum(map(len, self))


def new_response_id() -> str:
    return f"resp_{os.urandom(16).hex()}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item_id: str) -> str:
    """The id of the response that an item belongs to; empty if `item_id` is not one of ours."""
    return f"resp_{match[1]}" if (match := _ITEM_ID.fullmatch(item_id)) else ""


class ResponseStore:
    """An LRU store in which each API key sees only its own responses. Eviction takes from the key
    that holds the most, so one client cannot push out everyone else's."""

    def __init__(self, limit: int = MAX_STORED_MIB << 20) -> None:
        self._limit = limit
        self._kept: dict[str, collections.OrderedDict[str, StoredResponse]] = {}
        self._sizes: collections.Counter[str] = collections.Counter()

    def put(self, tenant: str, id: str, payload: bytes) -> None:
        if (stored := StoredResponse.unpack(payload)).size > self._limit:
            return
        self._kept.setdefault(tenant, collections.OrderedDict())[id] = stored
        self._sizes[tenant] += stored.size
        while self._sizes.total() > self._limit:
            ((largest, _),) = self._sizes.most_common(1)
            self.remove(largest, next(iter(self._kept[largest])))

    def find(self, tenant: str, id: str) -> StoredResponse | None:
        if id not in self._kept.get(tenant, ()):
            return None
        self._kept[tenant].move_to_end(id)
        return self._kept[tenant][id]

    def get(self, tenant: str, id: str) -> StoredResponse:
        if stored := self.find(tenant, id):
            return stored
        raise HttpError(404, not_stored(id), "response_not_found")

    def remove(self, tenant: str, id: str) -> None:
        self._sizes[tenant] -= self.get(tenant, id).size
        del self._kept[tenant][id]


def not_stored(id: str) -> str:
    return (
        f"The response {id!r:.100} is not stored. Responses are kept for their API key until the "
        f"server stops or newer ones fill {MAX_STORED_MIB} MiB. Send the whole conversation as "
        "input."
    )
