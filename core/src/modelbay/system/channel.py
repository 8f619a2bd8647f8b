"""The one protocol between a process and its children: frames over a socket.

Payloads are JSON or plain bytes, never pickles, since a child may have run a stranger's code.
"""

import collections
import enum
import socket
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from modelbay.system import native

HEADER = struct.Struct("<BQI")
"""A frame's kind, the number of its request (0 for none), and the length of its payload."""


class CallFrame(enum.IntEnum):
    """The frames of a call. A child that serves many requests at once defines its own kinds."""

    CALL = enum.auto()
    """To the child: the arguments, and the call's limits."""
    STEP = enum.auto()
    """The step that the child begins, and its timeout. An unnamed step accepts the call."""
    QUESTION = enum.auto()
    """The child needs something from its parent, and waits for the `ANSWER`."""
    ANSWER = enum.auto()
    RESULT = enum.auto()
    FAILURE = enum.auto()
    """The exception that ended the call."""
    FORK = enum.auto()
    """To the child: fork, and let the fork answer on the socket that is passed with this frame."""
    EXIT = enum.auto()
    """The exit status of a fork, from the child that made it."""


class Frame(NamedTuple):
    kind: int
    number: int
    payload: bytes


def frame(kind: int, number: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, number, len(payload)) + payload


class Channel:
    """One end of the socket, for blocking use."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.descriptors: collections.deque[int] = collections.deque()
        """The file descriptors that have arrived with the frames so far."""
        self._unread = bytearray()

    def send(self, kind: int, payload: bytes = b"", descriptors: Sequence[int] = ()) -> None:
        self.socket.settimeout(None)
        native.send(self.socket, frame(kind, 0, payload), descriptors)

    def receive(self, timeout: float | None = None) -> Frame:
        """The next frame. Raises `EOFError` once the other side is gone.

        After a `TimeoutError`, a partly received frame is kept for the next call.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        self._fill(HEADER.size, deadline)
        kind, number, size = HEADER.unpack_from(self._unread)
        self._fill(end := HEADER.size + size, deadline)
        payload = bytes(self._unread[HEADER.size : end])
        del self._unread[:end]
        return Frame(kind, number, payload)

    def _fill(self, size: int, deadline: float | None) -> None:
        while len(self._unread) < size:
            self.socket.settimeout(deadline and max(deadline - time.monotonic(), 0))
            try:
                data, descriptors = native.receive(self.socket)
            except BlockingIOError:
                raise TimeoutError from None
            except ConnectionError:
                raise EOFError from None
            if not data:
                raise EOFError
            self._unread += data
            self.descriptors += descriptors
