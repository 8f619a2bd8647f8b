"""Accepts connections within a limit, and drops those whose clients hold them without using them.

uvicorn's own listener accepts until the process is out of files, and never times out a client that
sends no request or reads no reply.
"""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelbay.errors import ModelbayError
from modelbay.server.failure import HttpError
from modelbay.server.logs import log
from modelbay.server.settings import ServerSettings
from modelbay.system import native

PATIENCE_SECONDS = 60
"""How long a client may pause in sending its request or in reading its reply."""
KEEP_ALIVE_SECONDS = 75
"""How long an idle connection stays open. It is longer than clients keep theirs, or their next
request could race with the close."""

MakeProtocol = Callable[[dict[str, object]], asyncio.Protocol]
"""Makes a connection's protocol. The argument becomes `scope["state"]` of each of its requests."""

_MOST_REFUSALS = 8
_FILES_OF_THE_FRONT, _FILES_PER_WORKER = 24, 8


def connection_limit(settings: ServerSettings) -> int:
    """`--max-connections`, or fewer if the limit on open files cannot be raised that far."""
    workers = 2 * sum(model.replicas for model in settings.models)  # Old and new, in a reload.
    reserved = _FILES_OF_THE_FRONT + _MOST_REFUSALS + _FILES_PER_WORKER * workers
    wanted = settings.max_connections + reserved
    if (files := native.raise_open_files_limit()) is None or files >= wanted:
        return settings.max_connections
    cause = f"This process may have only {files} open files"
    advice = f"Raise the limit to {wanted} with `ulimit -n`, or with LimitNOFILE under systemd."
    if files <= reserved:
        raise ModelbayError(f"{cause}, which is too few for a server. {advice}")
    log.warning("%s, so it takes %d connections at once. %s", cause, files - reserved, advice)
    return files - reserved


class Connection:
    """One client's socket, with the times that tell whether it is idle or has stopped reading."""

    def __init__(self, client: socket.socket) -> None:
        self.socket = client
        self.transport: asyncio.Transport | None = None
        self.requests = 0
        self.idle_since = time.monotonic()
        self.sending_since = math.inf
        self.stalled = False

    @property
    def is_open(self) -> bool:
        return self.socket.fileno() != -1

    def abort(self) -> None:
        if self.transport is not None:
            self.transport.abort()


class Connections:
    """All open connections of the server."""

    def __init__(self, limit: int, on_refusal: Callable[[], object]) -> None:
        self.limit, self._on_refusal = limit, on_refusal
        self._all: set[Connection] = set()
        self._refusals: set[asyncio.Task[None]] = set()
        self._quiet_until = 0.0

    @staticmethod
    def watched(app: ASGIApp) -> ASGIApp:
        """Wrap `app` to record when each connection is idle, and when a send blocks."""

        async def watching(scope: Scope, receive: Receive, send: Send) -> None:
            connection: Connection = scope["state"]["connection"]

            async def timed_send(message: Message) -> None:
                connection.sending_since = time.monotonic()
                await send(message)
                connection.sending_since = math.inf

            connection.requests += 1
            try:
                await app(scope, receive, timed_send)
            finally:
                connection.requests -= 1
                connection.idle_since, connection.sending_since = time.monotonic(), math.inf

        return watching

    async def accept(self, listener: socket.socket, protocol: MakeProtocol) -> None:
        """Accept clients until cancelled. Those past the limit get 503."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except ConnectionError:
                continue
            except OSError as error:
                self._warn(f"A connection cannot be accepted: {error.strerror}.")
                await asyncio.sleep(0.1)
                continue
            if self._make_room():
                await self._adopt(client, protocol)
            else:
                await self._refuse(client)

    async def sweep(self) -> None:
        """Until cancelled, drop the connections that have waited too long for their clients."""
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            self._all = {connection for connection in self._all if connection.is_open}
            for connection in self._all:
                connection.stalled |= now - connection.sending_since > PATIENCE_SECONDS
                idle = 0 if connection.requests else now - connection.idle_since
                if connection.stalled or idle > KEEP_ALIVE_SECONDS + 1:
                    connection.abort()

    def abort_all(self) -> None:
        for connection in self._all:
            connection.abort()

    async def _adopt(self, client: socket.socket, protocol: MakeProtocol) -> None:
        self._all.add(connection := Connection(client))
        try:
            connection.transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol({"connection": connection}), client
            )
        except OSError:
            client.close()

    def _make_room(self) -> bool:
        """Whether another connection fits. At the limit, the one idle for longest is closed."""
        if len(self._all) >= self.limit:
            self._all = {connection for connection in self._all if connection.is_open}
        if len(self._all) < self.limit:
            return True
        # A connection that has been idle for under 2 seconds may have a request on its way.
        idle = (c for c in self._all if not c.requests and c.idle_since < time.monotonic() - 2)
        if oldest := min(idle, key=lambda connection: connection.idle_since, default=None):
            oldest.abort()
            self._all.remove(oldest)
        return oldest is not None

    async def _refuse(self, client: socket.socket) -> None:
        reason = (
            f"The server has {self.limit} connections, which is all that --max-connections and "
            "its limit on open files allow."
        )
        self._on_refusal()
        self._warn(f"{reason} Further ones get 503.")
        failure = HttpError(503, f"{reason} Try again soon.", "too_many_connections")
        self._refusals.add(task := asyncio.create_task(_answer_and_close(client, failure)))
        task.add_done_callback(self._refusals.discard)
        if len(self._refusals) >= _MOST_REFUSALS:  # Others wait in the backlog, and take no file.
            await asyncio.wait(self._refusals, return_when=asyncio.FIRST_COMPLETED)

    def _warn(self, text: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 60
            log.warning(text)


async def _answer_and_close(client: socket.socket, failure: HttpError) -> None:
    loop, body = asyncio.get_running_loop(), failure.body()
    headers = {"content-type": "application/json", "content-length": len(body)} | failure.headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n{lines}\r\n"
    with client, contextlib.suppress(OSError):
        async with asyncio.timeout(0.5):
            await loop.sock_sendall(client, head.encode() + body)
            # To close with the request unread would reset the connection, and lose the answer.
            while await loop.sock_recv(client, 1 << 16):
                await asyncio.sleep(0)
