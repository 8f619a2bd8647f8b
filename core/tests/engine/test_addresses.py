"""Picture URLs that may lead only to public addresses. Names and sockets are all mocks."""

import io
import socket
import types

import pytest
from PIL import Image

import modelbay
from modelbay.engine.api.addresses import is_public
from modelbay.engine.api.pictures import read_picture

PUBLIC = "93.184.215.14"


@pytest.fixture
def network(monkeypatch):
    """Each look-up takes a name's next answer, and each connection the next reply."""
    Image.new("RGB", (3, 2)).save(picture := io.BytesIO(), "PNG")
    fake = types.SimpleNamespace(names={}, replies=[b"200 OK\r\n\r\n" + picture.getvalue()])
    fake.connected = []

    def resolve(host, port, **_):
        return [(0, 0, 0, "", (address, port)) for address in fake.names[host].pop(0)]

    def connect(target, *_):
        fake.connected.append(target[0])
        reply = io.BufferedReader(io.BytesIO(b"HTTP/1.0 " + fake.replies.pop(0)))
        idle = dict.fromkeys(("setsockopt", "sendall", "close"), lambda *_: None)
        return types.SimpleNamespace(makefile=lambda _: reply, **idle)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "create_connection", connect)
    monkeypatch.setattr("urllib.request.getproxies", dict)
    monkeypatch.setattr("urllib.request.proxy_bypass", lambda _: False)
    return fake


def fetch(url="http://site.test/a.png"):
    return read_picture(url, "Picture 1", ["public_url"]).size


def test_private_addresses_are_known_in_every_spelling():
    private = ["127.0.0.1", "10.0.0.1", "192.168.0.1", "169.254.0.1", "100.64.0.1", "0.0.0.0"]
    private += ["::1", "::", "fd00::1", "fe80::1%lo", "224.0.0.1", "ff0e::1", "::10.0.0.1"]
    private += ["::ffff:10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::", "fec0::1"]
    assert list(filter(is_public, private)) == []
    assert all(map(is_public, [PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2606:2800::1"]))


def test_the_address_that_was_checked_is_the_one_used(network):
    network.names["site.test"] = [[PUBLIC], ["10.0.0.1"]]
    assert fetch() == (3, 2)
    assert network.connected == [PUBLIC]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_one_private_answer_is_enough_to_refuse(network, scheme):
    network.names["site.test"] = [[PUBLIC, "10.0.0.1"]]
    with pytest.raises(modelbay.RequestError, match="leads to a private address"):
        fetch(f"{scheme}://site.test/a.png")
    assert network.connected == []


def test_a_redirect_is_checked_too(network):
    network.names |= {"site.test": [[PUBLIC]], "inside.test": [["10.0.0.1"]]}
    network.replies.insert(0, b"302 Found\r\nLocation: http://inside.test/\r\n\r\n")
    with pytest.raises(modelbay.RequestError, match="leads to a private address"):
        fetch()
    assert network.connected == [PUBLIC]


def test_through_a_proxy_the_site_is_what_is_checked(network, monkeypatch):
    monkeypatch.setattr("urllib.request.getproxies", lambda: {"http": "http://proxy.test:3128"})
    network.names["site.test"] = [[PUBLIC], ["10.0.0.1"]]
    assert fetch() == (3, 2)
    with pytest.raises(modelbay.RequestError, match="leads to a private address"):
        fetch()
    assert network.connected == ["proxy.test"]
