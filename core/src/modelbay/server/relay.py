"""One HTTP request to a model: choosing the worker, and copying its reply to the client."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from modelbay.progress import notice
from modelbay.server.body import parse_body, read_body
from modelbay.server.failure import HttpError
from modelbay.server.link import Exchange
from modelbay.server.metrics import Metrics
from modelbay.server.replicas import Replicas
from modelbay.server.wire import Kind, as_event

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Relay:
    """The ASGI application behind a route that a worker answers; `call` is its name there."""

    def __init__(self, call: str, models: Sequence[Replicas], metrics: Metrics) -> None:
        self._call, self._models, self._metrics = call, models, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, name, status, streaming = time.perf_counter(), "", 200, False
        watcher = None
        try:
            body = await read_body(Request(scope, receive))
            request = parse_body(body)
            model = self._choose(request.get("model"))
            name = model.model.name
            with model.exchange(self._call, body, request) as exchange:
                del body, request  # They may be large, and the wait long.
                watcher = asyncio.create_task(_notice_disconnect(receive, exchange))
                # Nothing is sent before the first output, so an early error keeps its status.
                kind, payload = await exchange.take()
                if kind == Kind.REPLY:
                    await Response(payload, media_type="application/json")(scope, receive, send)
                    return
                self._metrics.first_chunk.labels(name).observe(time.perf_counter() - began)
                streaming = True
                await _stream(exchange, kind, payload, send)
        except HttpError as failure:
            status = failure.status
            if status == 500:
                notice(f"A request to {name} failed. {failure}")
            if not streaming:
                raise
            await send({"type": "http.response.body", "body": as_event(failure.body())})
        finally:
            if watcher is not None:
                watcher.cancel()
            self._metrics.count(name, scope["path"], status, time.perf_counter() - began)

    def _choose(self, name: Any) -> Replicas:
        if name is not None and not isinstance(name, str):
            raise HttpError(400, "model must be a string.", param="model")
        if named := [model for model in self._models if model.model.name == name]:
            return named[0]
        embedding = self._call == "embeddings"
        meant = [model for model in self._models if model.model.for_embeddings == embedding]
        meant = meant or list(self._models)
        if name and len(meant) > 1:
            raise unknown_model(name, self._models)
        return meant[0]


def unknown_model(name: str, models: Sequence[Replicas]) -> HttpError:
    names = ", ".join(model.model.name for model in models)
    message = f"The model {name!r:.200} is not served here. Choose from: {names}."
    return HttpError(404, message, "model_not_found", "model")


async def _stream(exchange: Exchange, kind: int, payload: bytes, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    while kind == Kind.EVENTS:
        await send({"type": "http.response.body", "body": payload, "more_body": True})
        kind, payload = await exchange.take()
    await send({"type": "http.response.body", "body": payload})


async def _notice_disconnect(receive: Receive, exchange: Exchange) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    exchange.fail(HttpError(499, "The client has gone."))
