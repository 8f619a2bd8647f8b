"""Inside a worker: requests from the front process to the engine, and replies back.

The main thread reads requests, pools prepare them (templates, tokens, pictures), the engine's
thread runs them, and one more thread encodes and sends whatever each step has produced.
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
from typing import Any

import attrs
import psutil

from modelbay.engine.batching.loop import Event, Ticket, cancel
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError, WorkerLostError
from modelbay.server.apis import table
from modelbay.server.apis.answer import Answer, Question
from modelbay.server.failure import HttpError
from modelbay.server.footprint import Footprint
from modelbay.server.memory import Claim, Quota
from modelbay.server.wire import PULSE_SECONDS, Envelope, RequestUsage, WorkerFrame, as_json
from modelbay.system.channel import Channel, frame

MAX_REPLY_MIB = 512
"""The memory that one reply may take while it is kept whole."""
SILENCE_SECONDS = 5
"""After this long without output a stream shows that it is alive, or proxies would drop it."""

# Each kind of slow preparation has threads of its own, so that it holds up only its like.
_THREADS = {"pictures": 8, "large": 2, "grammar": 4, "plain": 4}
_LARGE_BYTES = 128 << 10
_PICTURES = re.compile(rb'"(?:image|image_url|source)"\s*:|"images"\s*:\s*\[\s*"')
_GRAMMAR = re.compile(rb'"(?:grammar|regex|(?:\w+_)?format|tools|functions|guided_\w+)"\s*:')
_CANCELLED = HttpError(499, "The client has gone.")


@attrs.define
class _Request:
    number: int
    payload: bytes
    claim: Claim
    arrived: float = attrs.field(factory=time.perf_counter)
    ended: bool = False
    notice: str = ""
    answer: Answer | None = None
    footprint: Footprint | None = None
    silent_since: float = attrs.field(factory=time.monotonic)
    finish_reasons: set[str] = attrs.field(factory=set)


class Dispatcher:
    def __init__(self, model: RunningModel, write: Callable[[bytes], None]) -> None:
        self._model, self._write = model, write
        self._requests: dict[int, _Request] = {}
        self._preparing: dict[int, float] = {}
        """When each request's preparation began. A cancelled one may hang there too."""
        self._quota, self._ending = Quota(0), threading.Lock()
        self._outbox: queue.SimpleQueue[tuple[_Request, Event | Exception | bytes]] = (
            queue.SimpleQueue()
        )
        self._pools = {
            kind: ThreadPoolExecutor(threads, f"modelbay-prepare-{kind}")
            for kind, threads in _THREADS.items()
        }
        self._done, self._progress_at = 0, time.monotonic()

    def serve(self, channel: Channel) -> None:
        """Returns when the front process has gone."""
        self._write(frame(WorkerFrame.READY, 0, as_json(_abilities(self._model))))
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
            self._start(request, Question(model, envelope, json.loads(body), stored))
        except Exception as error:
            lost = isinstance(error, WorkerLostError)
            self._outbox.put((request, error if lost else HttpError.of(error)))
        finally:
            del self._preparing[number]

    def _start(self, request: _Request, question: Question) -> None:
        try:
            answer = table.answer(question)
        except RequestError as error:
            detail = question.field_at_fault(error)
            raise HttpError(400, str(error), error.code, error.param, detail) from None
        request.notice = " ".join(question.notices)
        if isinstance(answer, dict):
            self._outbox.put((request, as_json(answer)))
            return
        call = answer.call
        footprint = Footprint(call.jobs, answer.keeps_reply, answer.asked, answer.held_bytes)
        with self._ending:
            if not request.ended:
                request.claim.resize(footprint.prompts)
                request.answer, request.footprint = answer, footprint
                self._model.loop.submit(
                    Ticket(call.jobs, lambda event: self._outbox.put((request, event)), call.stream)
                )

    def _end(self, request: _Request) -> bytes:
        """Let go of a request, and return its last frame."""
        with self._ending:
            request.ended = True
        usage = _usage(request)
        if request.answer is not None:
            cancel(request.answer.call.jobs)
        request.claim.release()
        del self._requests[request.number]
        return frame(WorkerFrame.USAGE, request.number, as_json(usage))

    def _send(self) -> None:
        next_pulse = 0.0
        try:
            while True:
                self._write(b"".join(self._take_frames()))
                if time.monotonic() >= next_pulse:
                    self._count_replies()
                    self._write(b"".join(self._keep_streams_alive()))
                    self._write(frame(WorkerFrame.PULSE, 0, as_json(self._pulse())))
                    next_pulse = time.monotonic() + PULSE_SECONDS
        except WorkerLostError as loss:  # The front tells every request, and starts another.
            self._write(frame(WorkerFrame.FAILURE, 0, HttpError(503, loss.cause).pack()))
        finally:  # The link is broken, or the engine's thread has died.
            os._exit(1)

    def _take_frames(self) -> list[bytes]:
        """All that is ready, so that a step costs one write however many streams it serves."""
        frames = []
        with contextlib.suppress(queue.Empty):
            request, event = self._outbox.get(timeout=PULSE_SECONDS)
            frames.append(self._frames(request, event))
            frames += [self._frames(*self._outbox.get()) for _ in range(self._outbox.qsize())]
        return frames

    def _frames(self, request: _Request, event: Event | Exception | bytes) -> bytes:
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
        self, request: _Request, event: Event | Exception | bytes
    ) -> dict[WorkerFrame, bytes]:
        if isinstance(event, Exception):
            return {WorkerFrame.FAILURE: HttpError.of(event).pack()}
        if isinstance(event, bytes):
            return {WorkerFrame.REPLY: event}
        answer = request.answer
        assert answer is not None
        if event is None:
            last, kind = (
                answer.finish(),
                WorkerFrame.LAST_EVENTS if answer.stream else WorkerFrame.REPLY,
            )
            # Stored first, since the client may refer to it as soon as the reply has ended.
            return {WorkerFrame.STORE: answer.to_store(), kind: last}
        request.finish_reasons.update(u.finish_reason for u in event if u.finish_reason)
        return {WorkerFrame.EVENTS: answer.add(event)}

    def _keep_streams_alive(self) -> Iterator[bytes]:
        """Only once a request has been accepted, so that a refusal keeps its status."""
        due = time.monotonic() - SILENCE_SECONDS
        for request in list(self._requests.values()):
            if (answer := request.answer) and answer.stream and request.silent_since < due:
                yield _framed(request, {WorkerFrame.KEEP_ALIVE: answer.keep_alive()})

    def _count_replies(self) -> None:
        """A growing reply keeps new requests out, but is itself ended only by its own size."""
        for request in list(self._requests.values()):
            if (footprint := request.footprint) and (reply := footprint.reply()):
                request.claim.resize(footprint.prompts + reply, force=True)
                if reply > MAX_REPLY_MIB << 20:
                    message = (
                        f"The reply would take over {MAX_REPLY_MIB} MiB of memory. Stream it, or "
                        "ask for fewer tokens or logprobs."
                    )
                    self._outbox.put((request, HttpError(400, message, "reply_too_large")))

    def _pulse(self) -> dict[str, Any]:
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
    if _PICTURES.search(payload):
        return "pictures"
    if len(payload) > _LARGE_BYTES:
        return "large"
    return "grammar" if _GRAMMAR.search(payload) else "plain"


def _framed(request: _Request, parts: dict[WorkerFrame, bytes]) -> bytes:
    if not any(parts.values()):
        return b""
    parts = {WorkerFrame.LEFT_OUT: request.notice.encode(), **parts}
    request.notice, request.silent_since = "", time.monotonic()
    return b"".join([frame(kind, request.number, part) for kind, part in parts.items() if part])


def _usage(request: _Request) -> RequestUsage:
    if (answer := request.answer) is None:
        return RequestUsage()
    call = answer.call
    prompts = call.jobs[:: answer.asked["n"] or 1]
    first = min((job.first_token_at for job in call.jobs if job.first_token_at), default=None)
    return RequestUsage(
        prompt_tokens=sum(job.prompt_tokens for job in prompts),
        cached_tokens=sum(job.cached_tokens or 0 for job in prompts),
        completion_tokens=sum(job.generated for job in call.jobs),
        first_token_seconds=first and first - request.arrived,
        finish_reason="+".join(sorted(request.finish_reasons)) or None,
    )


def _abilities(model: RunningModel) -> dict[str, Any]:
    return {
        "plugin": model.manifest.plugin,
        "purpose": model.purpose,
        "max_model_len": model.budget.context if model.generates else model.longest_text,
        "has_chat_template": model.tokenizer.has_chat_template,
        "takes_pictures": model.takes_pictures,
        "thinks": model.tokenizer.thinks,
        "fills_in_the_middle": model.tokenizer.fills_in_the_middle,
    }
