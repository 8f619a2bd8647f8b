"""`modelbay.AsyncEngine`, the Python API for asyncio."""

import asyncio
import contextlib
import types
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Self, Unpack

from modelbay.engine.api.call import ApiCall
from modelbay.engine.api.sync import BaseEndpoint, Engine, Submission
from modelbay.engine.batching.loop import RequestEvent, cancel
from modelbay.loading.model import ModelName
from modelbay.loading.options import EngineOptions


class AsyncEngine:
    """`Engine` for asyncio: `create` is awaited, and cancelling its task cancels the request.

    The constructor blocks while the model loads. The engine belongs to no one event loop.
    """

    def __init__(self, model: ModelName, **options: Unpack[EngineOptions]) -> None:
        self._engine = Engine(model, **options)
        self.tokenizer = self._engine.tokenizer
        self.chat = types.SimpleNamespace(completions=self._endpoint("chat"))
        self.completions = self._endpoint("completions")
        self.embeddings = self._endpoint("embeddings")
        self.rerank = self._endpoint("rerank")

    def metrics(self) -> dict[str, int]:
        """Counters since the start, and the present state of the queue and the KV cache."""
        return self._engine.metrics()

    async def abort(self, request_id: str) -> None:
        """End the request with this id, if it is in flight."""
        self._engine.abort(request_id)

    async def close(self) -> None:
        """Stop the threads and free the memory. Requests in flight get an error."""
        await asyncio.to_thread(self._engine.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _endpoint(self, name: str) -> "AsyncEndpoint":
        return AsyncEndpoint(self._engine, name)


class AsyncEndpoint(BaseEndpoint):
    async def create(self, *, extra_body: dict[str, Any] | None = None, **fields: Any) -> Any:
        """The reply; with `stream=True`, its chunks. Closing a stream cancels the request."""
        # Tokenizing, or fetching a picture, would hold up the event loop.
        call = await asyncio.to_thread(self._read, fields, extra_body)
        if call.stream:
            return AsyncReplyStream(call)
        return [reply async for reply in _results(call)].pop()


class AsyncReplyStream(AsyncIterator[Any]):
    def __init__(self, call: ApiCall) -> None:
        self._jobs, self._chunks = call.jobs, _results(call)

    async def __anext__(self) -> Any:
        return await anext(self._chunks)

    async def close(self) -> None:
        """Cancel the request. A reader that is waiting in another task gets an error."""
        cancel(self._jobs)
        with contextlib.suppress(RuntimeError):
            await self._chunks.aclose()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _results(call: ApiCall) -> AsyncGenerator[Any]:
    events: asyncio.Queue[RequestEvent] = asyncio.Queue()
    event_loop = asyncio.get_running_loop()

    def deliver(event: RequestEvent) -> None:
        # An event loop that has closed must not crash the engine's thread.
        with contextlib.suppress(RuntimeError):
            event_loop.call_soon_threadsafe(events.put_nowait, event)

    with Submission(call, deliver) as submission:
        while not submission.ended:
            for result in submission.results(await events.get()):
                yield result
