"""Inside a worker: passes requests from the front process to the engine, and replies back.

The main thread reads requests, thread pools prepare them (templates, tokens, pictures), the
engine's thread runs them, and one more thread encodes and sends whatever each step has produced.
"""

import contextlib
import json
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import attrs
import psutil

from modelbay.engine.batching.loop import RequestEvent, Ticket, cancel
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError, WorkerLostError
from modelbay.server.apis import table
from modelbay.server.apis.responder import IncomingRequest, Responder
from modelbay.server.failure import HttpError
from modelbay.server.footprint import Footprint
from modelbay.server.memory import Claim, Quota
from modelbay.server.wire import (
    HEARTBEAT_SECONDS,
    Capabilities,
    Envelope,
    Heartbeat,
    RequestUsage,
    WorkerFrame,
    as_json,
)
from modelbay.system.channel import Channel, frame

MAX_REPLY_MIB = 512
"""The most memory that one reply may take when it is buffered whole."""
SILENCE_SECONDS = 5
"""After this long without output a stream sends a keep-alive, or proxies would drop it."""

# Each kind of slow preparation has its own thread pool, so it delays only requests of that kind.
_THREADS = {"pictures": 8, "large": 2, "grammar": 4, "plain": 4}
_LARGE_BYTES = 128 << 10
_PICTURES = re.compile(rb'"(?:image|image_url|source)"\s*:|"images"\s*:\s*\[\s*"')
_GRAMMAR = re.compile(rb'"(?:grammar|regex|(?:\w+_)?format|tools|functions|guided_\w+)"\s*:')
_CANCELLED = HttpError(499, "The client has gone.")


@attrs.define
class _Request:
    """A request's state in the worker, from its arrival to its USAGE frame."""

    number: int
    payload: bytes
    claim: Claim
    arrived: float = attrs.field(factory=time.perf_counter)
    ended: bool = False
    notice: str = ""
    responder: Responder | None = None
    footprint: Footprint | None = None
    silent_since: float = attrs.field(factory=time.monotonic)
    finish_reasons: set[str] = attrs.field(factory=set)


class Dispatcher:
    def __init__(self, model: RunningModel, write: Callable[[bytes], None]) -> None:
        self._model, self._write = model, write
        self._requests: dict[int, _Request] = {}
        self._preparing: dict[int, float] = {}
        """When each running preparation began. A cancelled request can hang there too."""
        self._quota, self._ending = Quota(0), threading.Lock()
        self._outbox: queue.SimpleQueue[tuple[_Request, RequestEvent | Exception | bytes]] = (
            queue.SimpleQueue()
        )
        self._pools = {
            kind: ThreadPoolExecutor(threads, f"modelbay-prepare-{kind}")
            for kind, threads in _THREADS.items()
        }
        self._done, self._progress_at = 0, time.monotonic()

    def serve(self, channel: Channel) -> None:
        """Handle requests until the front process closes the channel."""
        self._write(frame(WorkerFrame.READY, 0, as_json(_capabilities(self._model))))
        threading.Thread(target=self._send, name="modelbay-send", daemon=True).start()
        with contextlib.suppress(EOFError):
            while True:
                self._receive(*channel.receive())

    def _receive(self, kind: int, number: int, payload: bytes) -> None:
        if kind == WorkerFrame.REQUEST:
            self._requests[number] = _Request(number, payload, Claim(self._quota))
            self._pools[_kind_of_work(payload)].submit(self._prepare, number)
        elif request := self._requests.get(number):
            self._outbox.put((request, _CANCELLED))

    def _prepare(self, number: int) -> None:
        if (request := self._requests.get(number)) is None:
            return
        self._preparing[number] = time.monotonic()
        try:
            envelope, body, stored = Envelope.unwrap(request.payload)
            request.payload, self._quota.limit = b"", envelope.memory_limit
            model = self._model.adapted(envelope.model)
            self._start(request, IncomingRequest(model, envelope, json.loads(body), stored))
        except Exception as error:
            lost = isinstance(error, WorkerLostError)
            self._outbox.put((request, error if lost else HttpError.of(error)))
        finally:
            del self._preparing[number]

    def _start(self, request: _Request, incoming: IncomingRequest) -> None:
        try:
            responder = table.handle(incoming)
        except RequestError as error:
            detail = incoming.field_at_fault(error)
            raise HttpError(400, str(error), error.code, error.param, detail) from None
        request.notice = " ".join(incoming.notices)
        if isinstance(responder, dict):
            self._outbox.put((request, as_json(responder)))
            return
        call = responder.call
        footprint = Footprint(
            call.jobs, responder.keeps_reply, responder.asked, responder.held_bytes
        )
        with self._ending:
            if not request.ended:
                request.claim.resize(footprint.prompts)
                request.responder, request.footprint = responder, footprint
                self._model.loop.submit(
                    Ticket(call.jobs, lambda event: self._outbox.put((request, event)), call.stream)
                )

    def _end(self, request: _Request) -> bytes:
        """Cancel a request's jobs, release its memory, and return its last frame, USAGE."""
        with self._ending:
            request.ended = True
        usage = _usage(request)
        if request.responder is not None:
            cancel(request.responder.call.jobs)
        request.claim.release()
        del self._requests[request.number]
        return frame(WorkerFrame.USAGE, request.number, as_json(usage))

    def _send(self) -> None:
        """The sending thread: writes replies, keep-alives and heartbeats until the worker exits."""
        next_heartbeat = 0.0
        try:
            while True:
                self._write(b"".join(self._take_frames()))
                if time.monotonic() >= next_heartbeat:
                    self._count_replies()
                    self._write(b"".join(self._keep_streams_alive()))
                    self._write(frame(WorkerFrame.HEARTBEAT, 0, as_json(self._heartbeat())))
                    next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        except WorkerLostError as loss:  # The front fails every request and restarts this worker.
            self._write(frame(WorkerFrame.FAILURE, 0, HttpError(503, loss.cause).pack()))
        finally:  # The link is broken, or the engine's thread has died.
            os._exit(1)

    def _take_frames(self) -> list[bytes]:
        """Drain the outbox, so that a step costs one write however many streams it serves."""
        frames = []
        with contextlib.suppress(queue.Empty):
            request, event = self._outbox.get(timeout=HEARTBEAT_SECONDS)
            frames.append(self._frames(request, event))
            frames += [self._frames(*self._outbox.get()) for _ in range(self._outbox.qsize())]
        return frames

    def _frames(self, request: _Request, event: RequestEvent | Exception | bytes) -> bytes:
        if isinstance(event, WorkerLostError):
            raise event
        if request.ended:
            return b""
        try:
            parts = self._encode(request, event)
        except Exception as error:
            parts = {WorkerFrame.FAILURE: HttpError.of(error).pack()}
        frames = _framed(request, parts)
        return frames if WorkerFrame.EVENTS in parts else frames + self._end(request)

    def _encode(
        self, request: _Request, event: RequestEvent | Exception | bytes
    ) -> dict[WorkerFrame, bytes]:
        """The frames for one outbox item: an error, a finished reply, or the engine's updates. An
        `event` of `None` means that the engine has finished the request."""
        if isinstance(event, Exception):
            return {WorkerFrame.FAILURE: HttpError.of(event).pack()}
        if isinstance(event, bytes):
            return {WorkerFrame.REPLY: event}
        responder = request.responder
        assert responder is not None
        if event is None:
            last = responder.finish()
            kind = WorkerFrame.LAST_EVENTS if responder.stream else WorkerFrame.REPLY
            # Stored first, since the client may refer to it as soon as the reply has ended.
            return {WorkerFrame.STORE: responder.to_store(), kind: last}
        request.finish_reasons.update(u.finish_reason for u in event if u.finish_reason)
        return {WorkerFrame.EVENTS: responder.add(event)}

    def _keep_streams_alive(self) -> Iterator[bytes]:
        """Keep-alive frames for silent streams. A request that is still being prepared gets none,
        so that it can still be refused with an error status."""
        due = time.monotonic() - SILENCE_SECONDS
        for request in list(self._requests.values()):
            if (responder := request.responder) and responder.stream and request.silent_since < due:
                yield _framed(request, {WorkerFrame.KEEP_ALIVE: responder.keep_alive()})

    def _count_replies(self) -> None:
        """Charge buffered replies to the quota. A growing reply can keep new requests out, but is
        itself aborted only when it exceeds `MAX_REPLY_MIB`."""
        for request in list(self._requests.values()):
            if (footprint := request.footprint) and (reply := footprint.reply()):
                request.claim.resize(footprint.prompts + reply, force=True)
                if reply > MAX_REPLY_MIB << 20:
                    message = (
                        f"The reply would take over {MAX_REPLY_MIB} MiB of memory. Stream it, or "
                        "ask for fewer tokens or logprobs."
                    )
                    self._outbox.put((request, HttpError(400, message, "reply_too_large")))

    def _heartbeat(self) -> Heartbeat:
        self._model.loop.check_workers()
        metrics, now = self._model.loop.metrics(), time.monotonic()
        idle = not (metrics["sequences_running"] or metrics["sequences_waiting"])
        # A prompt's first step waits for all of its pictures.
        if (done := metrics["steps_total"] + metrics["pictures_total"]) != self._done or idle:
            self._done, self._progress_at = done, now
        metrics["worker_memory_bytes"] = psutil.Process().memory_info().rss
        metrics["queued_bytes"] = self._quota.used
        oldest = min([self._progress_at, *list(self._preparing.values())])
        return {"metrics": metrics, "stuck_seconds": max(now - oldest, 0)}


def _kind_of_work(payload: bytes) -> str:
    """Choose the thread pool that prepares a request, without parsing its JSON."""
    if _PICTURES.search(payload):
        return "pictures"
    if len(payload) > _LARGE_BYTES:
        return "large"
    return "grammar" if _GRAMMAR.search(payload) else "plain"


def _framed(request: _Request, parts: dict[WorkerFrame, bytes]) -> bytes:
    """Frame the non-empty parts, after the request's notice if that has not been sent yet."""
    if not any(parts.values()):
        return b""
    parts = {WorkerFrame.REQUEST_NOTICE: request.notice.encode(), **parts}
    request.notice, request.silent_since = "", time.monotonic()
    return b"".join([frame(kind, request.number, part) for kind, part in parts.items() if part])


def _usage(request: _Request) -> RequestUsage:
    if (responder := request.responder) is None:
        return RequestUsage()
    call = responder.call
    prompts = call.jobs[:: responder.asked["n"] or 1]
    first = min((job.first_token_at for job in call.jobs if job.first_token_at), default=None)
    return RequestUsage(
        prompt_tokens=sum(job.prompt_tokens for job in prompts),
        cached_tokens=sum(job.cached_tokens or 0 for job in prompts),
        completion_tokens=sum(job.generated for job in call.jobs),
        first_token_seconds=first and first - request.arrived,
        finish_reason="+".join(sorted(request.finish_reasons)) or None,
    )


def _capabilities(model: RunningModel) -> Capabilities:
    return {
        "plugin": model.manifest.plugin,
        "purpose": model.purpose,
        "max_model_len": model.budget.context if model.generates else model.longest_text,
        "has_chat_template": model.tokenizer.has_chat_template,
        "takes_pictures": model.takes_pictures,
        "thinks": model.tokenizer.thinks,
        "fills_in_the_middle": model.tokenizer.fills_in_the_middle,
    }
