"""The front's end of one worker process: its socket, and the requests that it holds."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from modelbay import child
from modelbay.server.failure import HttpError
from modelbay.server.wire import HEADER, Kind, frame

MAX_UNREAD_BYTES = 256 << 20


class Exchange:
    """One request to a worker, and what has come back for it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._kind: int = Kind.EVENTS
        self._unread = bytearray()
        self._failure: HttpError | None = None
        self._arrived = asyncio.Event()

    def put(self, kind: int, payload: bytes) -> None:
        if kind == Kind.FAILURE:
            self.fail(HttpError.unpack(payload))
        elif len(self._unread) > MAX_UNREAD_BYTES:
            self.fail(HttpError(408, "The stream was not read fast enough.", "slow_client"))
        else:
            self._kind = kind
            self._unread += payload
            self._arrived.set()

    def fail(self, failure: HttpError) -> None:
        self._failure = failure
        self._arrived.set()

    @property
    def ended(self) -> bool:
        return self._kind != Kind.EVENTS or self._failure is not None

    async def take(self) -> tuple[int, bytes]:
        """All that is unread, and the kind of its last frame. A failure comes after that."""
        await self._arrived.wait()
        if self._failure is None:
            self._arrived.clear()
        elif not self._unread:
            raise self._failure
        payload = bytes(self._unread)
        self._unread.clear()
        return self._kind, payload


class Link:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._numbers = itertools.count(1)
        self.exchanges: dict[int, Exchange] = {}

    @classmethod
    async def spawn(cls, name: str, options: Mapping[str, Any], debug: bool) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_connection(sock=ours)
            arguments = (theirs.fileno(), name, json.dumps(options), debug)
            process = await asyncio.create_subprocess_exec(
                *child.command("modelbay.server.worker", *arguments),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=sys.stderr,
                env=child.environment(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the front alone, which drains first.
            )
        return cls(process, *streams)

    def open(self, call: str, body: bytes) -> Exchange:
        exchange = Exchange(next(self._numbers))
        self.exchanges[exchange.number] = exchange
        self._write(frame(Kind.REQUEST, exchange.number, b"%b %b" % (call.encode(), body)))
        return exchange

    def cancel(self, exchange: Exchange) -> None:
        if self.exchanges.pop(exchange.number, None):
            self._write(frame(Kind.CANCEL, exchange.number))

    async def reports(self) -> AsyncIterator[tuple[int, bytes]]:
        """What the worker says about itself, until it is gone. Replies go to their exchanges."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                kind, number, size = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                payload = await self._reader.readexactly(size)
                if number == 0:
                    yield kind, payload
                elif exchange := self.exchanges.get(number):
                    exchange.put(kind, payload)
                    if exchange.ended:
                        self.cancel(exchange)

    def kill(self) -> None:
        """End the worker and its children, and with that `reports`."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._writer.transport.abort()

    async def exit_status(self) -> int:
        return await self._process.wait()

    def fail_all(self, failure: HttpError) -> None:
        while self.exchanges:
            self.exchanges.popitem()[1].fail(failure)

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)
