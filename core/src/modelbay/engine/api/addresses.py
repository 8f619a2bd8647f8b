"""Handlers for urllib that reach only public addresses, against server-side request forgery.

A server's clients must not make it call its own machine or network. Each redirect is checked again.
"""

import http.client
import ipaddress
import socket
import urllib.parse
import urllib.request
from typing import Any

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class PrivateAddressError(Exception):
    pass


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):  # It may only wrap an IPv4 address.
        if address.is_site_local:
            return False
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not (address.is_multicast or address.is_reserved)


def public_addresses(host: str, port: int | None) -> list[str]:
    found = [str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not all(map(is_public, found)):
        raise PrivateAddressError
    return found


def _connect(target: tuple[str, int], *arguments: Any) -> socket.socket:
    """Connect to the very addresses that were checked: a name may resolve differently next time."""
    *earlier, last = public_addresses(*target)
    for address in earlier:
        try:
            return socket.create_connection((address, target[1]), *arguments)
        except OSError:
            continue
    return socket.create_connection((last, target[1]), *arguments)


class _PublicOnly(urllib.request.AbstractHTTPHandler):
    def do_open(self, kind: Any, request: Any, **options: Any) -> http.client.HTTPResponse:  # type: ignore[override]
        if request.has_proxy() or request._tunnel_host:  # The proxy itself may well be private.
            public_addresses(urllib.parse.urlsplit(request.full_url).hostname or "", None)
            return super().do_open(kind, request, **options)

        def connection(*arguments: Any, **more: Any) -> Any:
            made = kind(*arguments, **more)
            made._create_connection = _connect
            return made

        return super().do_open(connection, request, **options)


class PublicHttp(_PublicOnly, urllib.request.HTTPHandler):
    pass


class PublicHttps(_PublicOnly, urllib.request.HTTPSHandler):
    pass
