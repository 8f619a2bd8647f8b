"""One HTTP request to a model: sending it to a worker, and copying the reply to the client."""

import asyncio
import contextlib
from typing import Any

from fastapi import Request
from starlette.types import Receive, Scope, Send

from modelbay.server.access import Record
from modelbay.server.body import parse_body, read_body
from modelbay.server.catalog import Catalog
from modelbay.server.failure import HttpError
from modelbay.server.link import Exchange, Link
from modelbay.server.memory import Claim
from modelbay.server.metrics import Metrics
from modelbay.server.names import hide_paths
from modelbay.server.settings import ServedModel
from modelbay.server.wire import Envelope, Kind, as_event

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]
_PIECE_BYTES = 64 << 10
"""A reply is handed on in pieces, so that what the client has not read stays in the quota."""


class Relay:
    """The ASGI application behind a route that a worker answers; `call` is its name there."""

    def __init__(self, call: str, catalog: Catalog, metrics: Metrics) -> None:
        self._call, self._catalog, self._metrics = call, catalog, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = Record.of(scope)
        model, link, exchange = await self._submit(Request(scope, receive), record)
        submitted, streaming = record.seconds, False
        watcher = asyncio.create_task(_notice_disconnect(receive, exchange))
        try:
            # Nothing is sent before the first output, so an early error keeps its status.
            kind, payload = await exchange.take()
            streaming = kind != Kind.REPLY
            if streaming:
                self._metrics.first_chunk.labels(model.name).observe(record.seconds)
            headers = _STREAM_HEADERS if streaming else _json_headers(len(payload))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while kind == Kind.EVENTS:
                await _send_body(send, payload, more=True)
                del payload
                kind, payload = await exchange.take()
            await _send_body(send, payload, more=False)
            record.failure = exchange.failure  # The client may have left during that.
        except HttpError as failure:
            record.failure = failure.reworded(hide_paths(str(failure), model))
            if not streaming:
                raise record.failure from None
            link.cancel(exchange)
            await _send_body(send, as_event(record.failure.body()), more=False)
        finally:
            watcher.cancel()
            exchange.close()
            link.cancel(exchange)
            await _record_usage(exchange, record, submitted)

    async def _submit(self, http: Request, record: Record) -> tuple[ServedModel, Link, Exchange]:
        """The body lives only in here: it may be large, and the wait for the reply long."""
        claim = Claim(self._catalog.quota)
        try:
            body = await read_body(http, claim)
            request, embedding = parse_body(body), self._call == "embeddings"
            served = self._catalog.choose(request.get("model"), for_embeddings=embedding)
            record.model = served.model.name
            if embedding and not self._catalog.settings.allow_embedding_ids:
                _refuse_ids(request.get("input"))
            link = served.admit(self._call, request, record.tenant)
            envelope = Envelope(self._call, record.model, record.tenant, claim.quota.limit)
            return served.model, link, link.open(envelope, body, claim)
        except BaseException:
            claim.release()
            raise


def _refuse_ids(given: Any) -> None:
    """LangChain sends the ids of OpenAI's tokenizer, whatever the model. Nothing tells them from
    the model's own, and their vectors would be noise."""
    if isinstance(given, list) and any(type(item) in (int, list) for item in given):
        raise HttpError(
            400,
            "input holds token ids, which may come from another model's tokenizer. Send text: in "
            "LangChain, set check_embedding_ctx_length=False. If the ids are this model's own, "
            "start the server with --allow-embedding-ids.",
            param="input",
            detail="input",
        )


def _json_headers(length: int) -> list[tuple[bytes, bytes]]:
    return [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]


async def _send_body(send: Send, payload: bytes | bytearray, *, more: bool) -> None:
    for start in range(0, len(payload), _PIECE_BYTES):
        piece = bytes(payload[start : start + _PIECE_BYTES])
        follows = more or start + _PIECE_BYTES < len(payload)
        await send({"type": "http.response.body", "body": piece, "more_body": follows})


async def _record_usage(exchange: Exchange, record: Record, submitted: float) -> None:
    with contextlib.suppress(TimeoutError):  # After a cancellation, the worker has yet to answer.
        async with asyncio.timeout(1):
            await exchange.settled.wait()
    record.usage = exchange.usage
    if (seconds := exchange.usage.first_token_seconds) is not None:
        record.first_token_seconds = submitted + seconds


async def _notice_disconnect(receive: Receive, exchange: Exchange) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    exchange.abandon(HttpError(499, "The client has gone."))
