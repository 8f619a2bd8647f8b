"""`modelbay.Engine`."""

import contextlib
import queue
import types
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

from modelbay.engine.call import Call
from modelbay.engine.chat import ChatCall
from modelbay.engine.completions import TextCall
from modelbay.engine.embeddings import EmbeddingCall
from modelbay.engine.fields import Fields
from modelbay.engine.job import Update
from modelbay.engine.loop import Event, Ticket, cancel
from modelbay.engine.model import LoadedModel
from modelbay.pipeline.source import ModelName

CALLS: dict[str, Callable[[LoadedModel, Fields], Call]] = {
    "chat": ChatCall,
    "completions": TextCall,
    "embeddings": EmbeddingCall,
}


class Engine:
    """A running model. Whatever is missing is downloaded, compiled and converted first.

    `model` is a hub id or a folder; the options are listed in docs/python.md. Any number of
    threads may call one engine, and their requests run as one batch.
    """

    def __init__(self, model: ModelName, **options: Any) -> None:
        self._model = LoadedModel(model, options)
        self.tokenizer = self._model.tokenizer
        self.chat = types.SimpleNamespace(completions=Endpoint(self._model, ChatCall))
        self.completions = Endpoint(self._model, TextCall)
        self.embeddings = Endpoint(self._model, EmbeddingCall)

    def abort(self, request_id: str) -> None:
        """End the request that was given this `request_id`; its caller gets an error."""
        self._model.abort(request_id)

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


class Endpoint:
    def __init__(self, model: LoadedModel, kind: Callable[[LoadedModel, Fields], Call]) -> None:
        self._model, self._kind = model, kind

    def create(self, *, extra_body: dict[str, Any] | None = None, **fields: Any) -> Any:
        """The reply; with `stream=True`, its chunks. Closing a stream cancels the request."""
        call = self._kind(self._model, Fields(fields | (extra_body or {})))
        if call.stream:
            return Stream(call)
        return call.reply([update for updates in _run(call) for update in updates])


class Stream(Iterator[Any]):
    def __init__(self, call: Call) -> None:
        self._jobs, self._chunks = call.jobs, _chunks(call)

    def __next__(self) -> Any:
        return next(self._chunks)

    def close(self) -> None:
        """A reader that is waiting in another thread gets an error."""
        cancel(self._jobs)
        with contextlib.suppress(ValueError):
            self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _chunks(call: Call) -> Generator[Any]:
    for updates in _run(call):
        yield from call.chunks(updates)
    yield from call.last_chunks()


def _run(call: Call) -> Iterator[list[Update]]:
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    ticket = Ticket(call.jobs, events.put, call.stream)
    try:
        call.model.loop.submit(ticket)
        while (event := events.get()) is not None:
            if isinstance(event, Exception):
                raise event
            yield event
    finally:
        cancel(call.jobs)
