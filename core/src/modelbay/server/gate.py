"""Middleware that checks each request's host, origin and API key, and turns errors into JSON."""

import contextlib
import hashlib
import hmac
import ipaddress
import urllib.parse

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from modelbay.server.access import PROBES, AccessRecord
from modelbay.server.dialects import error_response
from modelbay.server.failure import HttpError
from modelbay.server.page_routes import PAGE_FILES
from modelbay.server.settings import ServerSettings

_WITHOUT_KEY = (*PAGE_FILES, *PROBES)


class Gate:
    def __init__(self, app: ASGIApp, settings: ServerSettings, on_loopback: bool) -> None:
        self._app, self._settings = app, settings
        self._hosts = {name.lower() for name in ("localhost", settings.host, *settings.allow_hosts)}
        self._any_host = "*" in self._hosts or not (on_loopback or settings.allow_hosts)
        self._digests = [_digest(key) for key in settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = AccessRecord.of(scope)
        try:
            self._check_host(headers := Headers(scope=scope))
            if scope["path"] not in _WITHOUT_KEY:
                self._check_origin(headers)
                self._check_key(headers, record)
            await self._app(scope, receive, send)
        except Exception as error:
            record.failure = HttpError.of(error).with_traceback(None)
            await error_response(record.failure, scope)(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """Guard against DNS rebinding: a site can point its own name at this machine, which gives
        its pages the server's origin. It cannot do that with a bare IP address."""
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

    def _check_key(self, headers: Headers, record: AccessRecord) -> None:
        if not self._digests:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients use the second header, and some send a placeholder in the other.
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            given = _digest(key.strip())
            matches = [hmac.compare_digest(given, digest) for digest in self._digests]
            if key.strip() and any(matches):
                record.key, record.tenant = matches.index(True) + 1, given
                return
        raise HttpError(
            401,
            "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY' or "
            "'x-api-key: KEY'.",
            "invalid_api_key",
        )

    def _check_origin(self, headers: Headers) -> None:
        """Refuse a request from another site's page. CORS alone would only hide the reply from that
        page, after the work was done."""
        origin, allowed = headers.get("origin"), self._settings.allow_origins
        if not origin or "*" in allowed or origin in allowed:
            return
        site = headers.get("sec-fetch-site")
        if site in ("cross-site", "same-site") or (site is None and self._is_foreign(headers)):
            raise HttpError(
                403, f"Pages from {origin:.200} may not use this server. See --allow-origins."
            )

    def _is_foreign(self, headers: Headers) -> bool:
        """Guess from Origin and Host whether a request is cross-site.

        Browsers send no Sec-Fetch-Site over plain HTTP, except to localhost. With API keys there is
        no need to guess, since another site's page has none.
        """
        scheme, _, place = headers["origin"].lower().partition("://")
        if self._digests or scheme not in ("http", "https", "null"):  # As from a desktop program.
            return False
        proxies = {name.lower() for name in self._settings.allow_hosts}
        return place != headers.get("host", "").lower() and place.partition(":")[0] not in proxies


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
