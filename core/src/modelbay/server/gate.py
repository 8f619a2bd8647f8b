"""What every request passes through: the API key, the origin, and errors turned into JSON."""

import hmac

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from modelbay.progress import notice
from modelbay.server.failure import HttpError
from modelbay.server.settings import Settings

_WITHOUT_KEY = ("/", "/chat.css", "/chat.js", "/health", "/metrics")


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in _WITHOUT_KEY:
                self._check_origin(headers := Headers(scope=scope))
                self._check_key(headers)
            await self._app(scope, receive, send)
        except Exception as error:
            failure = HttpError.of(error, self._settings.debug)
            if failure is not error:
                notice(f"A request failed. {failure}")
            await error_response(failure)(scope, receive, send)

    def _check_key(self, headers: Headers) -> None:
        if (key := self._settings.api_key) is None:
            return
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        if scheme.lower() != "bearer" or not matches:
            raise HttpError(
                401,
                "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.",
                "invalid_api_key",
            )

    def _check_origin(self, headers: Headers) -> None:
        """CORS only hides the reply from another site's page; this keeps the work from starting."""
        origin, allowed = headers.get("origin"), self._settings.allow_origins
        foreign = origin and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign and "*" not in allowed and origin not in allowed:
            raise HttpError(
                403, f"Pages from {origin} may not use this server. See --allow-origins."
            )


def error_response(failure: HttpError) -> Response:
    return Response(failure.body(), failure.status, failure.headers, "application/json")
