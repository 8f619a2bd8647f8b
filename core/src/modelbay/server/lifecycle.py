"""A server's life: open the port, load the models, reload them, drain, and stop the workers."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import Callable, Iterator

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from modelbay import progress
from modelbay.errors import ModelbayError, describe
from modelbay.server import logs
from modelbay.server.app import create_app
from modelbay.server.catalog import Catalog
from modelbay.server.connections import KEEP_ALIVE_SECONDS, Connections, connection_limit
from modelbay.server.doctor import Doctor
from modelbay.server.logs import log
from modelbay.server.metrics import Metrics
from modelbay.server.settings import ServerSettings
from modelbay.server.stored import ResponseStore
from modelbay.system import native

_BACKLOG = 2048


class _Uvicorn(uvicorn.Server):
    """uvicorn without its listener and signal handlers. `Connections` accepts the clients."""

    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        config.load()
        super().__init__(config)

    def protocol(self, state: dict[str, object]) -> asyncio.Protocol:
        kind: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        return kind(config=self.config, server_state=self.server_state, app_state=state)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class _Server:
    """The front process: owns the listener, the catalog and the current application."""

    def __init__(
        self,
        settings: ServerSettings,
        read_settings: Callable[[], ServerSettings],
        listener: socket.socket,
    ) -> None:
        self._read_settings, self._listener = read_settings, listener
        host, port = listener.getsockname()[:2]
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self._on_loopback = ipaddress.ip_address(host).is_loopback
        self._on_terminal = progress.on_terminal()
        self._catalog, self._doctor = Catalog(settings), Doctor()
        self._metrics, self._store = Metrics(self._catalog), ResponseStore()
        self._connections = Connections(
            connection_limit(settings), self._metrics.refused_connections.inc
        )
        self._app = self._create_app()
        self._http = _Uvicorn(Connections.watched(self._answer))
        self._stop_asked, self._reload_asked = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        native.on_signals(asyncio.get_running_loop(), self._stop_asked.set, self._on_hangup)
        serving = asyncio.create_task(self._http.serve(sockets=[]))
        sweeping = asyncio.create_task(self._connections.sweep())
        running = [
            asyncio.create_task(self._connections.accept(self._listener, self._http.protocol)),
            asyncio.create_task(self._load_and_reload()),
            asyncio.create_task(self._catalog.unload_idle_models()),
        ]
        log.info("Listening at %s while the models load.", self._url)
        try:
            await self._wait_for(serving, *running)
        finally:
            for task in running:
                task.cancel()
            await asyncio.wait(running)
            self._listener.close()
            try:
                await self._drain(serving)
            finally:
                sweeping.cancel()
                await self._catalog.stop()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request to the current application, which a reload replaces."""
        await self._app(scope, receive, send)

    def _create_app(self) -> ASGIApp:
        return create_app(
            self._catalog, self._metrics, self._doctor, self._store, self._on_loopback
        )

    def _on_hangup(self) -> None:
        """SIGHUP means reload, but one from a closing terminal must stop the server."""
        closed = self._on_terminal and not progress.on_terminal()
        (self._stop_asked if closed else self._reload_asked).set()

    async def _load_and_reload(self) -> None:
        await self._catalog.start()
        await self._announce()
        while await self._reload_asked.wait():
            self._reload_asked.clear()
            log.info("Reading the settings and the models again.")
            try:
                await self._reload()
            except Exception as error:
                expected = isinstance(error, ModelbayError)
                log.error(
                    "The reload failed, so the old settings and models stay. %s",
                    error if expected else describe(error),
                    exc_info=not expected,
                )
                self._metrics.reloads.labels("failed").inc()
            else:
                self._metrics.reloads.labels("done").inc()

    async def _reload(self) -> None:
        old, new = self._catalog.settings, await asyncio.to_thread(self._read_settings)
        if (new.host, new.port) != (old.host, old.port):
            raise ModelbayError("Another host or port needs a restart.")
        if old.api_keys and not new.api_keys:  # As from a file that was only half written.
            raise ModelbayError("No API key is left. To serve without one, restart the server.")
        limit = connection_limit(new)
        loaded = await self._catalog.replace(new)
        self._connections.limit, self._app = limit, self._create_app()
        self._doctor.forget()
        logs.configure(new.log_format, new.debug)
        log.info("Reloaded. Models with new files or options: %s.", ", ".join(loaded) or "none")
        await self._announce()

    async def _drain(self, serving: asyncio.Task[None]) -> None:
        """Let the requests in flight finish within the grace period, then fail the rest."""
        self._http.should_exit, grace = True, self._catalog.settings.grace_period
        if waiting := self._catalog.in_flight:
            log.info(
                "Finishing the requests in flight (%d), for up to %g seconds (--grace-period). "
                "Another signal stops at once.",
                *(waiting, grace),
            )
        await self._doctor.stop()
        await self._wait_for(serving, timeout=grace)
        if not serving.done():
            await self._catalog.stop()  # Each request gets an error.
            await asyncio.wait([serving], timeout=1)
            self._connections.abort_all()
            await serving

    async def _wait_for(self, *tasks: asyncio.Task[None], timeout: float | None = None) -> None:
        """Wait until one of the tasks ends, a signal asks to stop, or the timeout passes."""
        asked = asyncio.create_task(self._stop_asked.wait())
        await asyncio.wait([asked, *tasks], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        asked.cancel()
        self._stop_asked.clear()
        for task in tasks:
            if task.done():
                task.result()

    async def _announce(self) -> None:
        settings = self._catalog.settings
        if not (settings.api_keys or self._on_loopback):
            log.warning("Anyone who can reach this machine can use the server. Set --api-key.")
        names = [model.name for model in settings.models]
        if settings.on_demand:
            cached = sum(offer.model.on_demand for offer in await self._catalog.offers())
            names.append(f"the cache's models on demand ({cached} now; `modelbay pull` adds one)")
        log.info("Serving %s at %s", ", ".join(names), self._url)


def run_server(settings: ServerSettings, read_settings: Callable[[], ServerSettings]) -> None:
    """Serve until SIGTERM or SIGINT. SIGHUP calls `read_settings` and applies the result."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # With the protocol named, asyncio turns off Nagle's algorithm, which would delay tokens.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        native.claim_port(listener)
        listener.setblocking(False)
        try:
            listener.bind((settings.host, settings.port))
            listener.listen(_BACKLOG)
        except OSError as error:
            raise ModelbayError(
                f"Cannot listen on port {settings.port} of {settings.host}: {error.strerror}. "
                "Choose another --port or --host."
            ) from error
        asyncio.run(_Server(settings, read_settings, listener).run())
