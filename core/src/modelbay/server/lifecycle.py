"""A server's life: take the port, load the models, serve, drain, and stop the workers."""

import asyncio
import contextlib
import ipaddress
import signal
import socket
from collections.abc import Iterator

import uvicorn

from modelbay.errors import ModelbayError
from modelbay.progress import notice
from modelbay.server.app import create_app
from modelbay.server.doctor import Doctor
from modelbay.server.replicas import Replicas
from modelbay.server.settings import Settings


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_Server` handles them, from before the models load until the workers are gone.


class _Server:
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._settings, self._listener = settings, listener
        self._models = [Replicas(model, settings) for model in settings.models]
        self._doctor = Doctor()
        self._on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        config = uvicorn.Config(
            create_app(settings, self._models, self._doctor, self._on_loopback),
            lifespan="off",
            ws="none",
            log_level="info" if settings.debug else "error",
            access_log=settings.debug,
            # Longer than clients keep an idle connection, or they would race with its closing.
            timeout_keep_alive=75,
        )
        self._http = _Uvicorn(config)
        self._signals: asyncio.Queue[int] = asyncio.Queue()

    async def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, number)
        loading = asyncio.create_task(self._load())
        try:
            if await self._ends_before_a_signal(loading):
                await self._serve()
        finally:
            loading.cancel()
            await self._stop_children()

    async def _load(self) -> None:
        for model in self._models:  # In turn, so that each sees the memory that is really left.
            await model.start()

    async def _serve(self) -> None:
        with _explaining(self._settings):
            self._listener.listen()
        self._announce()
        serving = asyncio.create_task(self._http.serve([self._listener]))
        if await self._ends_before_a_signal(serving):
            return
        self._http.should_exit = True
        if waiting := sum(model.in_flight for model in self._models):
            notice(f"Finishing the requests in flight ({waiting}). Another signal stops at once.")
        await self._doctor.stop()
        if not await self._ends_before_a_signal(serving):
            await self._stop_children()  # Each request gets an error.
            await asyncio.wait([serving], timeout=1)
            for connection in list(self._http.server_state.connections):
                connection.transport.abort()
            await serving

    async def _ends_before_a_signal(self, task: asyncio.Task[None]) -> bool:
        signalled = asyncio.create_task(self._signals.get())
        await asyncio.wait([task, signalled], return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        if task.done():
            task.result()
        return task.done()

    async def _stop_children(self) -> None:
        await asyncio.gather(self._doctor.stop(), *(model.stop() for model in self._models))

    def _announce(self) -> None:
        host, port = self._listener.getsockname()[:2]
        if self._settings.api_key is None and not self._on_loopback:
            notice("Anyone who can reach this machine can use the server. Consider --api-key.")
        names = ", ".join(model.name for model in self._settings.models)
        notice(f"Serving {names} at http://{f'[{host}]' if ':' in host else host}:{port}")


def run_server(settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT, once the requests in flight have finished."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # With the protocol named, asyncio turns off Nagle's algorithm, which would delay tokens.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _explaining(settings):  # Before the models load, which may take minutes.
            listener.bind((settings.host, settings.port))
        asyncio.run(_Server(settings, listener).run())


@contextlib.contextmanager
def _explaining(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelbayError(
            f"Cannot listen on port {settings.port} of {settings.host}: {error.strerror}. "
            "Choose another --port or --host."
        ) from error
