"""The front process's connection to one worker: its channel, and the requests in flight on it."""

import asyncio
import contextlib
import itertools
import json
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Self

from modelbay.server.failure import HttpError
from modelbay.server.memory import Claim
from modelbay.server.wire import RequestUsage, WorkerFrame
from modelbay.system import native
from modelbay.system.channel import HEADER, frame
from modelbay.system.child import Child

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
StoreResponse = Callable[[bytes], None]
"""Takes the payload of a STORE frame: a response to keep for later requests."""


class Exchange:
    """One request to a worker, and a buffer of the reply that the client has not been sent yet."""

    def __init__(self, number: int, body_claim: Claim, store: StoreResponse | None = None) -> None:
        self.number, self._store = number, store
        self.notice: str | None = None
        self.first_chunk_at: float | None = None
        self.usage = RequestUsage()
        self.settled = asyncio.Event()
        """Set when the worker has released the request."""
        self._body_claim, self._reply_claim = body_claim, Claim(body_claim.quota)
        self._kind: int = WorkerFrame.EVENTS
        self._unread = bytearray()
        self._taken = 0
        """The size of the piece that is being sent to the client. It still counts in the quota."""
        self.failure: HttpError | None = None
        self._arrived = asyncio.Event()

    def put(self, kind: int, payload: bytes) -> None:
        """Take in a frame from the worker."""
        if self.failure is not None:
            return
        if kind == WorkerFrame.FAILURE:
            self.fail(HttpError.unpack(payload))
            return
        if kind == WorkerFrame.REQUEST_NOTICE:
            self.notice = payload.decode()
            return
        if kind == WorkerFrame.STORE:
            assert self._store is not None
            self._store(payload)
            return
        if kind in (WorkerFrame.EVENTS, WorkerFrame.LAST_EVENTS):
            self.first_chunk_at = self.first_chunk_at or time.perf_counter()
        try:
            self._make_room(len(payload))
        except HttpError as failure:
            self.abandon(failure)
            return
        self._kind = WorkerFrame.EVENTS if kind == WorkerFrame.KEEP_ALIVE else kind
        self._unread += payload
        self._arrived.set()

    def fail(self, failure: HttpError) -> None:
        """Fail the request after the buffered output, unless the reply is already complete."""
        if self.failure is None and self._kind == WorkerFrame.EVENTS:
            self.failure = failure
            self._arrived.set()

    def abandon(self, failure: HttpError) -> None:
        """Fail the request at once, and discard the buffered output."""
        self.failure, self._unread = self.failure or failure, bytearray()
        self._reply_claim.resize(self._taken)
        self._arrived.set()

    def close(self) -> None:
        self._taken = 0
        self.abandon(HttpError(499, "The client has gone."))

    def settle(self, usage: RequestUsage) -> None:
        self.usage = usage
        self._body_claim.release()
        self.settled.set()

    async def take(self) -> tuple[int, bytearray]:
        """Wait for output. Return the kind of its last frame, and all that is buffered."""
        self._taken = 0
        self._reply_claim.resize(len(self._unread))
        await self._arrived.wait()
        if self.failure is None:
            self._arrived.clear()
        elif not self._unread:
            raise self.failure.reworded(str(self.failure))  # A copy, to keep no traceback here.
        payload, self._unread = self._unread, bytearray()
        self._taken = len(payload)
        return self._kind, payload

    def _make_room(self, size: int) -> None:
        """Claim memory for `size` more bytes of output, or fail a client that reads too slowly."""
        claim, behind = self._reply_claim, self._taken + len(self._unread)
        if not behind:
            claim.resize(size)
            return
        with contextlib.suppress(HttpError):
            if behind <= claim.quota.limit // 2:  # One client may not take all of it.
                claim.resize(behind + size)
                return
        raise HttpError(408, "The stream was not read fast enough.", "slow_client")


class Link:
    """A worker process, with the channel over which its requests are multiplexed by number."""

    def __init__(self, child: Child, channel: _Streams, output: _Streams) -> None:
        self._child, self._channel, self._output = child, channel, output
        self._numbers = itertools.count(1)
        self.exchanges: dict[int, Exchange] = {}
        """A cancelled request stays here until the worker confirms, since it still holds memory."""
        self._cancelled: set[int] = set()

    @classmethod
    async def spawn(cls, source: str, options: Mapping[str, Any], *, to_terminal: bool) -> Self:
        """Start a worker. With `to_terminal` it draws its own progress bars on stderr, and
        `printed` yields nothing."""
        ours, theirs = native.socket_pair()
        with contextlib.ExitStack() as on_failure, theirs, native.output_to(theirs) as printed:
            output = await asyncio.open_connection(sock=ours)
            on_failure.callback(output[1].close)
            child = Child(
                "modelbay.server.worker",
                source,
                json.dumps(options),
                output=sys.stderr if to_terminal else printed,
            )
            on_failure.callback(child.stop)
            channel = await asyncio.open_connection(sock=child.channel.socket.dup())
            on_failure.pop_all()
        return cls(child, channel, output)

    def open(self, request: bytes, claim: Claim, store: StoreResponse | None = None) -> Exchange:
        """Send a request to the worker. The exchange takes over the request's `claim`."""
        exchange = Exchange(next(self._numbers), claim, store)
        self.exchanges[exchange.number] = exchange
        self._write(frame(WorkerFrame.REQUEST, exchange.number, request))
        return exchange

    def cancel(self, exchange: Exchange) -> None:
        if exchange.number in self.exchanges and exchange.number not in self._cancelled:
            self._cancelled.add(exchange.number)
            self._write(frame(WorkerFrame.CANCEL, exchange.number))

    def answer(self, kind: int, payload: bytes) -> None:
        """Reply to one of the worker's `reports`."""
        self._write(frame(kind, 0, payload))

    async def reports(self) -> AsyncIterator[tuple[int, bytes]]:
        """Read the channel until the worker is gone, and yield the frames about the worker itself.
        Frames about a request go to its exchange."""
        reader, _ = self._channel
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                kind, number, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                payload = await reader.readexactly(size)
                if number == 0:
                    yield kind, payload
                elif kind == WorkerFrame.USAGE:
                    self._cancelled.discard(number)
                    self.exchanges.pop(number).settle(RequestUsage(*json.loads(payload)))
                elif exchange := self.exchanges.get(number):
                    exchange.put(kind, payload)
                    if exchange.failure is not None:
                        self.cancel(exchange)

    async def printed(self) -> AsyncIterator[str]:
        """The lines that the worker and its libraries write to stdout and stderr."""
        reader, _ = self._output
        while not reader.at_eof():
            with contextlib.suppress(ValueError):  # A line over 64 KiB is dropped.
                if line := (await reader.readline()).decode(errors="replace").strip():
                    yield line

    def kill(self) -> None:
        """Kill the worker and its children, which also ends `reports`."""
        self._child.kill()
        self._channel[1].transport.abort()

    async def close(self) -> int:
        """Kill the worker, and return its exit status."""
        self.kill()
        try:
            return await asyncio.to_thread(self._child.stop)
        finally:
            self._output[1].close()

    def fail_all(self, failure: HttpError) -> None:
        while self.exchanges:
            _, exchange = self.exchanges.popitem()
            exchange.fail(failure)
            exchange.settle(RequestUsage())

    def _write(self, data: bytes) -> None:
        if not (writer := self._channel[1]).is_closing():
            writer.write(data)
