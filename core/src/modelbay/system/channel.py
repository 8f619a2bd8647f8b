"""The one protocol between a process and its children: frames over a socket.

Payloads are JSON or plain bytes, never pickles, since a child may have run a stranger's code.
"""

import enum
import socket
import struct
import time
from typing import NamedTuple

HEADER = struct.Struct("<BQI")
"""A frame's kind, the number of its request (0 for none), and the length of its payload."""


class Kind(enum.IntEnum):
    """The frames of a call. A child that serves many requests at once defines its own kinds."""

    CALL = enum.auto()
    """To the child: the arguments, and the call's limits."""
    STEP = enum.auto()
    """What the child begins now, and the seconds that it may take. The first accepts the call."""
    RESULT = enum.auto()
    FAILURE = enum.auto()
    """The exception that ended the call."""
    EXIT = enum.auto()
    """The exit status of the process that was forked for the call, which gave no answer."""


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

    def send(self, kind: int, payload: bytes = b"", number: int = 0) -> None:
        self.socket.settimeout(None)
        self.socket.sendall(frame(kind, number, payload))

    def receive(self, timeout: float | None = None) -> Frame:
        """Raises `EOFError` once the other side is gone, and `TimeoutError`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        kind, number, size = HEADER.unpack(self._read(HEADER.size, deadline))
        return Frame(kind, number, self._read(size, deadline))

    def _read(self, size: int, deadline: float | None) -> bytes:
        pieces = []
        while size:
            left = None if deadline is None else max(deadline - time.monotonic(), 1e-3)
            self.socket.settimeout(left)
            try:
                piece = self.socket.recv(min(size, 1 << 20))
            except ConnectionError:
                piece = b""
            if not piece:
                raise EOFError
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)
