"""The limit on open files, and clients that hold a connection without using it."""

import asyncio
import contextlib
import os
import resource
import socket
import subprocess
import sys

import httpx
import pytest
from served import Served, wait_for

from modelbay.server import connections


def limited(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_low_limit_on_open_files_is_raised_explained_and_heeded(tiny_llama):
    with Served(tiny_llama, "-q", "q8", preexec_fn=limited(40, 64)) as server:
        assert "only 64 open files, so it takes 16 connections at once" in server.log
        assert "ulimit -n" in server.log
        address = ("127.0.0.1", httpx.URL(server.url).port)
        with contextlib.ExitStack() as stack:
            for number in range(100):
                client = stack.enter_context(socket.create_connection(address, 60))
                client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n")
                client.sendall(b"Content-Length: 9\r\n\r\n")
                if number >= 16:
                    answer = client.recv(999)
                    assert answer.startswith(b"HTTP/1.1 503") and b"retry-after" in answer
                    client.close()
            refusal = httpx.get(f"{server.url}/live").json()["error"]
            assert refusal["code"] == "too_many_connections"
        wait_for(lambda: httpx.get(f"{server.url}/live").status_code == 200)
        with contextlib.ExitStack() as stack:  # Silent connections give way to a client that asks.
            for _ in range(16):
                stack.enter_context(socket.create_connection(address))
            wait_for(lambda: httpx.get(f"{server.url}/live").status_code == 200)
        assert "Too many open files" not in server.log


def test_too_few_open_files_for_any_server_are_explained():
    command = [sys.executable, "-m", "modelbay", "serve", "model", "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limited(20, 20))
    assert done.returncode == 1
    assert "only 20 open files, which is too few" in done.stderr


@pytest.mark.parametrize("waits_for", ["a request", "the client to read"])
def test_a_connection_that_waits_too_long_is_dropped(monkeypatch, waits_for):
    limit = "KEEP_ALIVE_SECONDS" if waits_for == "a request" else "PATIENCE_SECONDS"
    monkeypatch.setattr(connections, limit, -1)

    async def is_dropped():
        pool, states = connections.Connections(1, lambda: None), asyncio.Queue()

        def protocol(state):
            states.put_nowait(state)
            return asyncio.Protocol()

        async def app(scope, receive, send):
            await send({})

        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setblocking(False)
            jobs = [asyncio.create_task(j) for j in (pool.accept(listener, protocol), pool.sweep())]
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            scope = {"state": await states.get()}
            if waits_for == "the client to read":
                never = pool.watched(app)(scope, None, lambda _: asyncio.Event().wait())
                jobs.append(asyncio.create_task(never))
            assert await asyncio.wait_for(reader.read(), 30) == b""
            writer.close()
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)

    asyncio.run(is_dropped())


def test_a_log_that_nobody_reads_does_not_stop_the_server():
    code = (
        "from modelbay.server import logs\n"
        "with logs.to_stderr('text', False):\n"
        "    for _ in range(12_000): logs.log.info('x' * 100)"
    )
    unread, pipe = os.pipe()
    with open(unread), open(pipe, "w") as stderr:
        assert (
            subprocess.run([sys.executable, "-c", code], stderr=stderr, timeout=60).returncode == 0
        )
