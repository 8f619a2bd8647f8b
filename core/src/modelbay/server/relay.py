"""Relays one HTTP request to a model's worker, and copies the reply back to the client."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import attrs
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from modelbay.json_types import Json, JsonObject
from modelbay.server.access import AccessRecord
from modelbay.server.body import check_size, check_text_size, parse_body, read_body
from modelbay.server.catalog import Catalog
from modelbay.server.dialects import dialect_of
from modelbay.server.failure import HttpError
from modelbay.server.link import Exchange, Link
from modelbay.server.memory import Claim
from modelbay.server.metrics import Metrics
from modelbay.server.names import hide_paths
from modelbay.server.settings import ServedModel, purpose_of
from modelbay.server.wire import Envelope, WorkerFrame

NOTICE_HEADER = "x-modelbay-notice"
PIECE_BYTES = 64 << 10
"""A reply is sent in pieces of this size, so that backpressure keeps what the client has not read
in the quota rather than in the transport's buffer."""
_TAIL_BYTES = 64


@attrs.frozen
class RelayPlan:
    """What the front process reads from a request's body to relay it."""

    model: Json
    """The `model` field as the client sent it, not yet checked."""
    keep_alive: float | None = None
    stored: bytes = b""
    """For the worker: the stored responses that the request refers to."""
    store: Callable[[bytes], None] | None = None
    """Takes the response that the worker returns for storing."""
    answer_locally: Callable[[], Awaitable[Response]] | None = None
    """If set, this answers the request in the front process, and no worker gets it."""


class Relay:
    """The ASGI application behind a route that a worker answers.

    `call` names the handler in the worker, and `engine_call` the engine call that serves it.
    """

    def __init__(self, call: str, engine_call: str, catalog: Catalog, metrics: Metrics) -> None:
        self._call, self._engine_call, self._catalog, self._metrics = (
            call,
            engine_call,
            catalog,
            metrics,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        submitted = await self._submit(Request(scope, receive), AccessRecord.of(scope))
        if isinstance(submitted, Response):
            await submitted(scope, receive, send)
        else:
            await self._copy_reply(*submitted, scope, receive, send)

    def _read(self, request: JsonObject, record: AccessRecord) -> RelayPlan:
        if self._engine_call == "embeddings" and not self._catalog.settings.allow_embedding_ids:
            _refuse_ids(request.get("input"))
        return RelayPlan(request.get("model"))

    async def _submit(
        self, http: Request, record: AccessRecord
    ) -> tuple[ServedModel, Link, Exchange] | Response:
        """Read the request and send it to a worker. The body is local to this method, so that a
        large one is freed before the long wait for the reply."""
        with contextlib.ExitStack() as unless_sent:
            unless_sent.callback((claim := Claim(self._catalog.quota)).release)
            body = await read_body(http, claim)
            plan = self._read(parse_body(body), record)
            if plan.stored:
                check_size(size := len(body) + len(plan.stored))
                check_text_size(body, plan.stored)
                claim.resize(size)
            async with _while_connected(http.receive):  # A model may have to be loaded.
                if plan.answer_locally:
                    return await plan.answer_locally()
                async with self._catalog.use(
                    plan.model,
                    purpose=purpose_of(self._engine_call),
                    keep_alive=plan.keep_alive,
                ) as (served, record.model):
                    # Parsed again: while a request waits, the quota counts only its bytes.
                    request = parse_body(body) if len(served.supervisors) > 1 else {}
                    link = served.admit(self._engine_call, request, record.tenant)
                    envelope = Envelope(self._call, record.model, record.tenant, claim.quota.limit)
                    exchange = link.open(envelope.wrap(body, plan.stored), claim, plan.store)
            unless_sent.pop_all()
            return served.model, link, exchange

    async def _copy_reply(
        self,
        model: ServedModel,
        link: Link,
        exchange: Exchange,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        record = AccessRecord.of(scope)
        submitted, streaming, tail = record.seconds, False, b""
        watcher = asyncio.create_task(_notice_disconnect(receive, exchange))
        try:
            # Nothing is sent before the first output, so an early error keeps its status.
            kind, payload = await exchange.take()
            streaming, record.notice = kind != WorkerFrame.REPLY, exchange.notice
            headers = _stream_headers(scope) if streaming else _json_headers(len(payload))
            if record.notice:
                headers.append((NOTICE_HEADER.encode(), record.notice.encode()))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while kind == WorkerFrame.EVENTS:
                await _send_body(send, payload, more=True)
                tail = _last_event(payload) or tail
                del payload
                kind, payload = await exchange.take()
            await _send_body(send, payload, more=False)
            record.failure = exchange.failure  # The client may have left during that.
        except HttpError as failure:
            record.failure = failure.reworded(hide_paths(str(failure), model))
            if not streaming:
                raise record.failure from None
            link.cancel(exchange)
            ending = dialect_of(scope).stream_error(record.failure, record, tail)
            await _send_body(send, ending, more=False)
        finally:
            watcher.cancel()
            exchange.close()
            link.cancel(exchange)
            if exchange.first_chunk_at is not None:
                waited = exchange.first_chunk_at - record.began
                self._metrics.first_chunk.labels(model.name).observe(waited)
            await _record_usage(exchange, record, submitted)


def _refuse_ids(given: Json) -> None:
    """Refuse token ids as the input of embeddings.

    LangChain sends the ids of OpenAI's tokenizer, whatever the model. They cannot be told from the
    model's own, and their vectors would be noise.
    """
    if isinstance(given, list) and any(type(item) in (int, list) for item in given):
        raise HttpError(
            400,
            "input holds token ids, which may come from another model's tokenizer. Send text: in "
            "LangChain, set check_embedding_ctx_length=False. If the ids are this model's own, "
            "start the server with --allow-embedding-ids.",
            param="input",
            detail="input",
        )


def _stream_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    return [
        (b"content-type", dialect_of(scope).stream_type),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
    ]


def _json_headers(length: int) -> list[tuple[bytes, bytes]]:
    return [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]


def _last_event(payload: bytearray) -> bytes:
    """The last bytes of the payload's last JSON event. SSE comments are skipped."""
    end = payload.rfind(b"}\n") + 1
    return bytes(payload[max(end - _TAIL_BYTES, 0) : end])


async def _send_body(send: Send, payload: bytes | bytearray, *, more: bool) -> None:
    for start in range(0, len(payload), PIECE_BYTES):
        piece = bytes(payload[start : start + PIECE_BYTES])
        follows = more or start + PIECE_BYTES < len(payload)
        await send({"type": "http.response.body", "body": piece, "more_body": follows})


async def _record_usage(exchange: Exchange, record: AccessRecord, submitted: float) -> None:
    with contextlib.suppress(TimeoutError):  # After a cancellation, the worker has yet to answer.
        async with asyncio.timeout(1):
            await exchange.settled.wait()
    record.usage = exchange.usage
    if (seconds := exchange.usage.first_token_seconds) is not None:
        # The worker may have started its clock before this process noted the submission.
        record.first_token_seconds = min(submitted + seconds, record.seconds)


async def _disconnect(receive: Receive) -> HttpError:
    """Wait until the client hangs up, and return the error for that."""
    while (await receive())["type"] != "http.disconnect":
        pass
    return HttpError(499, "The client has gone.")


async def _notice_disconnect(receive: Receive, exchange: Exchange) -> None:
    exchange.abandon(await _disconnect(receive))


@contextlib.asynccontextmanager
async def _while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block when the client hangs up."""

    async def watch() -> HttpError:
        gone = await _disconnect(receive)
        deadline.reschedule(0)
        return gone

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        raise watcher.result() from None
