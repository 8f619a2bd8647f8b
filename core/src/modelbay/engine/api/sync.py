"""`modelbay.Engine`, the blocking Python API."""

import contextlib
import queue
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Self, Unpack

from modelbay.engine.api.call import ApiCall
from modelbay.engine.api.chat import ChatCall
from modelbay.engine.api.completions import TextCall
from modelbay.engine.api.embeddings import EmbeddingCall
from modelbay.engine.api.in_flight import InFlight
from modelbay.engine.api.rerank import RerankCall
from modelbay.engine.batching.job import Update
from modelbay.engine.batching.loop import RequestEvent, Ticket, cancel
from modelbay.engine.model import RunningModel
from modelbay.fields import Fields
from modelbay.json_types import JsonObject
from modelbay.loading.model import ModelName, load_model
from modelbay.loading.options import EngineOptions

CALLS: dict[str, Callable[[RunningModel, Fields], ApiCall]] = {
    "chat": ChatCall,
    "completions": TextCall,
    "embeddings": EmbeddingCall,
    "rerank": RerankCall,
}


class Engine:
    """A running model. Whatever is missing is downloaded, compiled and converted first.

    `model` is a hub id or a folder; the options are listed in docs/python.md. Any number of
    threads may call one engine, and their requests run as one batch.
    """

    def __init__(self, model: ModelName, **options: Unpack[EngineOptions]) -> None:
        self._model = RunningModel(load_model(model, options))
        self.tokenizer = self._model.tokenizer
        self._in_flight = InFlight()
        self.chat = types.SimpleNamespace(completions=Endpoint(self, "chat"))
        self.completions = Endpoint(self, "completions")
        self.embeddings = Endpoint(self, "embeddings")
        self.rerank = Endpoint(self, "rerank")

    def abort(self, request_id: str) -> None:
        """End the request that was given this `request_id`; its caller gets an error."""
        self._model.loop.check_process()
        self._in_flight.abort(request_id)

    def metrics(self) -> dict[str, int]:
        """Counters since the start, and the present state of the queue and the KV cache."""
        return self._model.loop.metrics()

    def close(self) -> None:
        """Stop the threads and free the memory. Requests in flight get an error."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BaseEndpoint:
    def __init__(self, engine: Engine, name: str) -> None:
        self._model, self._in_flight, self._kind = engine._model, engine._in_flight, CALLS[name]

    def _read(self, fields: JsonObject, extra_body: JsonObject | None) -> ApiCall:
        """Check a request and build its jobs, without submitting them yet."""
        self._model.loop.check_process()
        given = Fields(fields | (extra_body or {}))
        call = self._kind(self._model.named(given.text("model")), given)
        self._in_flight.add(call)
        return call


class Endpoint(BaseEndpoint):
    def create(self, *, extra_body: dict[str, Any] | None = None, **fields: Any) -> Any:
        """The reply; with `stream=True`, its chunks. Closing a stream cancels the request."""
        call = self._read(fields, extra_body)
        return ReplyStream(call) if call.stream else list(_results(call)).pop()


class ReplyStream(Iterator[Any]):
    def __init__(self, call: ApiCall) -> None:
        self._jobs, self._chunks = call.jobs, _results(call)

    def __next__(self) -> Any:
        return next(self._chunks)

    def close(self) -> None:
        """Cancel the request. A reader that is waiting in another thread gets an error."""
        cancel(self._jobs)
        with contextlib.suppress(ValueError):
            self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Submission:
    """Submits a call to the engine's loop on entry, and cancels its unfinished jobs on exit."""

    def __init__(self, call: ApiCall, deliver: Callable[[RequestEvent], object]) -> None:
        self._call, self._deliver = call, deliver
        self._updates: list[Update] = []
        self.ended = False

    def __enter__(self) -> Self:
        self._call.model.loop.submit(Ticket(self._call.jobs, self._deliver, self._call.stream))
        return self

    def __exit__(self, *_: object) -> None:
        cancel(self._call.jobs)

    def results(self, event: RequestEvent) -> Iterable[Any]:
        """What an event yields to the caller: a stream's chunks, or the whole reply at the end."""
        if isinstance(event, Exception):
            raise event
        if event is None:
            self.ended = True
            return (
                self._call.last_chunks() if self._call.stream else [self._call.reply(self._updates)]
            )
        if self._call.stream:
            return self._call.chunks(event)
        self._updates += event
        return ()


def _results(call: ApiCall) -> Generator[Any]:
    events: queue.SimpleQueue[RequestEvent] = queue.SimpleQueue()
    with Submission(call, events.put) as submission:
        while not submission.ended:
            yield from submission.results(events.get())
