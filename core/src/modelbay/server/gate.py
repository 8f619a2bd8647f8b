"""What every request passes through: the host, the origin, the key, and errors as JSON."""

import contextlib
import hmac
import ipaddress
import urllib.parse

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from modelbay.progress import notice
from modelbay.server.failure import HttpError
from modelbay.server.settings import Settings

_WITHOUT_KEY = ("/", "/chat.css", "/chat.js", "/health", "/metrics")


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, on_loopback: bool) -> None:
        self._app, self._settings = app, settings
        self._hosts = {name.lower() for name in ("localhost", settings.host, *settings.allow_hosts)}
        self._any_host = "*" in self._hosts or not (on_loopback or settings.allow_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_host(headers := Headers(scope=scope))
            if scope["path"] not in _WITHOUT_KEY:
                self._check_origin(headers)
                self._check_key(headers)
            await self._app(scope, receive, send)
        except Exception as error:
            failure = HttpError.of(error, self._settings.debug)
            if failure is not error:
                notice(f"A request failed. {failure}")
            await error_response(failure)(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """A site can point its own name at this machine, and its pages are then of one origin
        with the server. It cannot do that with a bare address."""
        if self._any_host or (host := headers.get("host")) is None:
            return
        with contextlib.suppress(ValueError):
            name = (urllib.parse.urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name in self._hosts or name.endswith(".localhost") or ipaddress.ip_address(name):
                return
        raise HttpError(
            403,
            f"This server does not answer to the name {host!r:.200}. Behind a proxy, list that "
            "name in --allow-hosts.",
            "foreign_host",
        )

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
