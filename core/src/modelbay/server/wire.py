"""The frames that the front process and a worker exchange over `system.channel`."""

import enum
import json
from typing import NamedTuple, Self, TypedDict

HEARTBEAT_SECONDS = 0.25


class WorkerFrame(enum.IntEnum):
    """The kinds of frame. A frame also carries its request's number, or 0."""

    # To the worker.
    REQUEST = enum.auto()
    """An `Envelope`, the stored responses that it refers to, and the body, joined by newlines."""
    CANCEL = enum.auto()
    # From the worker about itself, with the number 0.
    NOTICE = enum.auto()
    STAGE = enum.auto()
    """While loading: the current stage's title, and the fraction that is done."""
    MAKE_ROOM = enum.auto()
    """While loading: a `MemoryNeed`. The front answers with a frame of the same kind, which says
    whether it unloaded a model, so that the worker should ask again."""
    MEMORY_USE = enum.auto()
    """A `MemoryUse`: the model's device, and the memory that it takes there."""
    READY = enum.auto()
    """The model is loaded. The payload is its `Capabilities`."""
    HEARTBEAT = enum.auto()
    """A `Heartbeat`, sent every `HEARTBEAT_SECONDS`."""
    # From the worker about a request. It encodes replies itself, so the front only copies bytes.
    REQUEST_NOTICE = enum.auto()
    """Before the reply: a notice of what in the request was dropped or served differently."""
    KEEP_ALIVE = enum.auto()
    """Stream bytes that carry no output, and only keep the connection alive."""
    EVENTS = enum.auto()
    """Part of a stream."""
    STORE = enum.auto()
    """Before the reply's end: a response for the front process to store."""
    LAST_EVENTS = enum.auto()
    """The end of a stream."""
    REPLY = enum.auto()
    """A whole reply that is not streamed."""
    FAILURE = enum.auto()
    """Ends a request or, with the number 0, the worker itself."""
    USAGE = enum.auto()
    """The last frame of every request, even a cancelled one: the worker has released it."""


class Capabilities(TypedDict, total=False):
    """What a loaded model can do. It is empty until a worker is ready. `/v1/models` shows it."""

    plugin: str
    purpose: str
    max_model_len: int
    has_chat_template: bool
    takes_pictures: bool
    thinks: bool
    fills_in_the_middle: bool


class Heartbeat(TypedDict):
    metrics: dict[str, int]
    stuck_seconds: float
    """How long the engine, or the oldest preparation of a request, has made no progress."""


class Envelope(NamedTuple):
    """What the front process tells the worker about a request, beside its body."""

    call: str
    """The name of the handler in `apis.table`."""
    model: str
    """The id of the model or adapter, which the reply carries."""
    tenant: str
    """The hash of the request's API key; empty on a server without keys."""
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
    """Measured from the request's arrival at the worker."""
    finish_reason: str | None = None


def as_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def as_event(data: bytes) -> bytes:
    """Wrap `data` as a server-sent event (SSE)."""
    return b"data: %b\n\n" % data
