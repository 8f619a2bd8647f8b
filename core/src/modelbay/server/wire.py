"""The frames that the front process and a worker exchange over `system.channel`."""

import enum
import json
from typing import Any, NamedTuple, Self

PULSE_SECONDS = 0.25


class WorkerFrame(enum.IntEnum):
    # To the worker.
    REQUEST = enum.auto()
    """An `Envelope`, the stored responses that it needs, and its body, with line breaks between."""
    CANCEL = enum.auto()
    # From the worker about itself, with the number 0.
    NOTICE = enum.auto()
    STAGE = enum.auto()
    """While it loads: the stage's title, and the part of it that is done."""
    ROOM = enum.auto()
    """While it loads: the memory that its weights need. The answer, a ROOM too, says whether to ask
    again."""
    HOLDS = enum.auto()
    """Its device, and the memory that it takes there."""
    READY = enum.auto()
    """What the model can do."""
    PULSE = enum.auto()
    """The engine's metrics, and for how long work has been stuck."""
    # From the worker about a request. It encodes replies itself, so the front only copies bytes.
    LEFT_OUT = enum.auto()
    """Before the reply: a notice of what was not served as it was asked for."""
    KEEP_ALIVE = enum.auto()
    """Part of a stream that only shows that it is alive."""
    EVENTS = enum.auto()
    """Part of a stream."""
    STORE = enum.auto()
    """Before the reply's end: a response to keep."""
    LAST_EVENTS = enum.auto()
    REPLY = enum.auto()
    FAILURE = enum.auto()
    """Ends a request or, with the number 0, the worker itself."""
    USAGE = enum.auto()
    """The last frame of every request, a cancelled one too: the worker has let go of it."""


class Envelope(NamedTuple):
    call: str
    model: str
    """The id that the reply carries."""
    tenant: str
    """Stands for the request's API key; empty on a server without keys."""
    memory_limit: int
    """The bytes that the worker's waiting requests may hold together."""

    def wrap(self, body: bytes | bytearray, stored: bytes = b"") -> bytes:
        return b"\n".join([as_json(self), stored, body])

    @classmethod
    def unwrap(cls, payload: bytes) -> tuple[Self, bytes, bytes]:
        head, stored, body = payload.split(b"\n", 2)
        return cls(*json.loads(head)), body, stored


class RequestUsage(NamedTuple):
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    first_token_seconds: float | None = None
    """From the request's arrival at the worker."""
    finish_reason: str | None = None


def as_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def as_event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
