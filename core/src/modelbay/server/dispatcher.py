"""Inside a worker: requests from the front process to the engine, and replies back.

The main thread reads requests, a pool prepares them (templates, tokens, pictures), the engine's
thread runs them, and one more thread encodes and sends whatever each step has produced.
"""

import contextlib
import json
import os
import queue
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import psutil

from modelbay.cluster.errors import WorkerLostError
from modelbay.engine.api.call import Call
from modelbay.engine.api.sync import CALLS
from modelbay.engine.batching.job import Update
from modelbay.engine.batching.loop import Event, Ticket, cancel
from modelbay.engine.fields import Fields
from modelbay.engine.mlc_names import request_fields
from modelbay.engine.model import LoadedModel
from modelbay.server.encoding import DONE, encode_chunks, encode_reply
from modelbay.server.failure import HttpError
from modelbay.server.tokens import detokenize, tokenize
from modelbay.server.wire import HEADER, PULSE_SECONDS, Kind, as_json, frame

_ANSWERED_AT_ONCE = {"tokenize": tokenize, "detokenize": detokenize}
_PREPARING_THREADS = 8


@attrs.define
class _Request:
    number: int
    cancelled: bool = False
    preparing_since: float | None = None
    call: Call | None = None
    ticket: Ticket | None = None
    updates: list[Update] = attrs.field(factory=list)


class Dispatcher:
    def __init__(self, link: socket.socket, model: LoadedModel, debug: bool) -> None:
        self._link, self._model, self._debug = link, model, debug
        self._requests: dict[int, _Request] = {}
        self._outbox: queue.SimpleQueue[tuple[_Request, Event | Exception | bytes]] = (
            queue.SimpleQueue()
        )
        self._pool = ThreadPoolExecutor(_PREPARING_THREADS, "modelbay-prepare")
        self._steps, self._progress_at = 0, time.monotonic()

    def serve(self) -> None:
        """Returns when the front process has gone."""
        self._link.sendall(frame(Kind.READY, 0, as_json(_abilities(self._model))))
        threading.Thread(target=self._send, name="modelbay-send", daemon=True).start()
        with self._link.makefile("rb") as incoming:
            while len(header := incoming.read(HEADER.size)) == HEADER.size:
                kind, number, size = HEADER.unpack(header)
                if kind == Kind.REQUEST:
                    self._requests[number] = _Request(number)
                    self._pool.submit(self._prepare, self._requests[number], incoming.read(size))
                elif request := self._requests.get(number):
                    self._drop(request)

    def _prepare(self, request: _Request, payload: bytes) -> None:
        request.preparing_since = time.monotonic()
        try:
            if not request.cancelled:
                name, _, body = payload.partition(b" ")
                self._start(request, name.decode(), json.loads(body))
        except Exception as error:
            self._outbox.put((request, error))
        finally:
            request.preparing_since = None
            if request.cancelled:  # Perhaps before it had a ticket.
                self._drop(request)

    def _start(self, request: _Request, name: str, values: dict[str, Any]) -> None:
        # A client may name any model; the reply names the one that ran.
        fields = Fields(request_fields(values) | {"model": self._model.name})
        if name in _ANSWERED_AT_ONCE:
            self._outbox.put((request, as_json(_ANSWERED_AT_ONCE[name](self._model, fields))))
            return
        request.call = call = CALLS[name](self._model, fields)
        request.ticket = Ticket(
            call.jobs, lambda event: self._outbox.put((request, event)), call.stream
        )
        self._model.loop.submit(request.ticket)

    def _drop(self, request: _Request) -> None:
        request.cancelled = True
        if ticket := request.ticket:
            cancel(ticket.jobs)
            request.ticket = None  # It refers back to the request, which would delay freeing both.
        if request.preparing_since is None:  # Else it is still watched for a hang.
            self._requests.pop(request.number, None)

    def _send(self) -> None:
        next_pulse = 0.0
        try:
            while True:
                self._link.sendall(b"".join(self._take_frames()))
                if time.monotonic() >= next_pulse:
                    self._link.sendall(frame(Kind.PULSE, 0, as_json(self._pulse())))
                    next_pulse = time.monotonic() + PULSE_SECONDS
        except WorkerLostError as loss:  # The front tells every request, and starts another.
            self._link.sendall(frame(Kind.FAILURE, 0, HttpError(503, loss.cause).pack()))
        finally:  # The link is broken, or the engine's thread has died.
            os._exit(1)

    def _take_frames(self) -> list[bytes]:
        """All that is ready, so that a step costs one write however many streams it serves."""
        frames = []
        with contextlib.suppress(queue.Empty):
            request, event = self._outbox.get(timeout=PULSE_SECONDS)
            frames.append(self._frame(request, event))
            frames += [self._frame(*self._outbox.get()) for _ in range(self._outbox.qsize())]
        return frames

    def _frame(self, request: _Request, event: Event | Exception | bytes) -> bytes:
        if isinstance(event, WorkerLostError):
            raise event
        if request.cancelled:
            return b""
        try:
            kind, payload = self._encode(request, event)
        except Exception as error:
            kind, payload = Kind.FAILURE, HttpError.of(error, self._debug).pack()
        if kind != Kind.EVENTS:
            self._drop(request)
        return frame(kind, request.number, payload) if payload else b""

    def _encode(self, request: _Request, event: Event | Exception | bytes) -> tuple[Kind, bytes]:
        if isinstance(event, Exception):
            return Kind.FAILURE, HttpError.of(event, self._debug).pack()
        if isinstance(event, bytes):
            return Kind.REPLY, event
        call = request.call
        assert call is not None
        if event is None and call.stream:
            return Kind.LAST_EVENTS, encode_chunks(call.last_chunks()) + DONE
        if event is None:
            return Kind.REPLY, encode_reply(call.reply(request.updates))
        if call.stream:
            return Kind.EVENTS, encode_chunks(call.chunks(event))
        request.updates += event
        return Kind.EVENTS, b""

    def _pulse(self) -> dict[str, Any]:
        metrics, now = self._model.loop.metrics(), time.monotonic()
        idle = not (metrics["sequences_running"] or metrics["sequences_waiting"])
        if idle or metrics["steps_total"] != self._steps:
            self._steps, self._progress_at = metrics["steps_total"], now
        starts = [request.preparing_since or now for request in list(self._requests.values())]
        metrics["worker_memory_bytes"] = psutil.Process().memory_info().rss
        return {"metrics": metrics, "stuck_seconds": now - min([self._progress_at, *starts])}


def _abilities(model: LoadedModel) -> dict[str, Any]:
    return {
        "plugin": model.manifest.plugin,
        "max_model_len": model.budget.context,
        "has_chat_template": model.tokenizer.has_chat_template,
        "takes_pictures": model.takes_pictures,
    }
