"""What the front process and a worker say to each other over their socket."""

import enum
import json
import struct
from typing import Any

HEADER = struct.Struct("<BQI")
"""A frame's kind, its request's number (0 for none), and the length of the payload."""

PULSE_SECONDS = 0.25


class Kind(enum.IntEnum):
    # To the worker.
    REQUEST = enum.auto()
    """The name of a call, a space, and the request's body."""
    CANCEL = enum.auto()
    # From the worker, which encodes replies itself, so that the front only copies bytes.
    READY = enum.auto()
    """What the model can do."""
    PULSE = enum.auto()
    """The engine's metrics, and for how long work has been stuck."""
    EVENTS = enum.auto()
    """Part of a stream."""
    LAST_EVENTS = enum.auto()
    REPLY = enum.auto()
    FAILURE = enum.auto()
    """Ends a request or, with the number 0, the worker itself."""


def frame(kind: Kind, number: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, number, len(payload)) + payload


def as_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def as_event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
