"""Gives each request an id and, when it has ended, a line in the log and a count in the metrics."""

import logging
import re
import time
import uuid
from collections.abc import Awaitable, Collection

import attrs
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelbay.server.failure import HttpError
from modelbay.server.logs import log
from modelbay.server.metrics import Metrics
from modelbay.server.wire import RequestUsage

PROBES = ("/health", "/live", "/ready", "/metrics")
"""Monitoring polls these routes all day, so successful requests are logged only under `--debug`."""

ID_HEADERS = ("x-request-id", "request-id")
"""The headers in which OpenAI's and Anthropic's clients look for the request id."""

_USABLE_ID = re.compile(r"[!-~]{1,200}")


@attrs.define
class AccessRecord:
    """What is known about a request. Each stage that handles it adds its part."""

    id: str
    began: float = attrs.field(factory=time.perf_counter)
    key: int | None = None
    """The position of the request's API key among the server's, counted from 1."""
    tenant: str = ""
    """The hash of the API key; empty on a server without keys."""
    model: str | None = None
    response_id: str | None = None
    notice: str | None = None
    status: int = 500
    failure: HttpError | None = None
    """A stream can fail after the status 200 was sent, so this may differ from `status`."""
    usage: RequestUsage = attrs.field(factory=RequestUsage)
    first_token_seconds: float | None = None

    @staticmethod
    def of(scope: Scope) -> "AccessRecord":
        return scope["state"]["record"]

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began


class AccessLog:
    """The outermost ASGI middleware. It creates each request's `AccessRecord` and logs it."""

    def __init__(self, app: ASGIApp, metrics: Metrics, counted_routes: Collection[str]) -> None:
        self._app, self._metrics, self._counted_routes = app, metrics, counted_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        record = AccessRecord(given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex)
        scope["state"]["record"] = record

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                ids = [(name.encode(), record.id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._report(scope, record)

    def _report(self, scope: Scope, record: AccessRecord) -> None:
        path, failure, usage = scope["path"], record.failure, record.usage
        if scope["state"]["connection"].stalled:
            failure = HttpError(408, "The reply was not read.")
        status = failure.status if failure else record.status
        if path in self._counted_routes:
            self._metrics.count(record.model or "", path, status, record.seconds)
        if status == 401:
            self._metrics.refused_keys.inc()
        level = logging.ERROR if status == 500 else logging.INFO
        first = record.first_token_seconds
        fields = {
            "id": record.id,
            "client": scope["client"] and scope["client"][0],
            "key": record.key,
            "method": scope["method"][:16],
            "path": path[:200],
            "model": record.model,
            "status": status,
            "reason": failure.reason if failure else usage.finish_reason,
            "detail": failure and failure.detail,
            "notice": record.notice,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "ttft_s": first and round(first, 4),
            "duration_s": round(record.seconds, 4),
            "trace": failure and failure.trace,
        }
        # The chat page loads many files, and has a growing reply rendered several times a second.
        routine = path in PROBES or path == "/markdown" or path.startswith("/page/")
        quiet = routine and failure is None
        log.log(logging.DEBUG if quiet else level, "request", extra={"fields": fields})
