"""Renders a reply in Ollama's API."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from modelbay.engine.api.replies import TextChoice, TextLogprobs, TokenLogprob, TopLogprob, Usage
from modelbay.engine.batching.job import Update
from modelbay.server.apis.ollama_request import read_chat, read_embed, read_generate
from modelbay.server.apis.rendering import Block, Event, ReplyRenderer
from modelbay.server.apis.responder import IncomingRequest, Responder
from modelbay.server.apis.rewriting import RewrittenRequest
from modelbay.server.encoding import encode_reply, timestamp


def chat(incoming: IncomingRequest) -> Responder:
    return _Lines(read_chat(incoming), _as_message)


def generate(incoming: IncomingRequest) -> Responder:
    request = read_generate(incoming)
    return (_Lines if request.kind == "chat" else _TextLines)(request, _as_response)


def embed(incoming: IncomingRequest) -> Responder:
    return _Vectors(read_embed(incoming, "input"), several=True)


def embed_one(incoming: IncomingRequest) -> Responder:
    """`/api/embeddings`, the older route for a single text, which many programs still call."""
    request = read_embed(incoming, "prompt")
    request.fields.text("prompt")  # Refuses a list.
    return _Vectors(request, several=False)


def _as_message(content: str = "", **others: object) -> Event:
    given = {name: value for name, value in others.items() if value}
    return {"message": {"role": "assistant", "content": content, **given}}


def _as_response(content: str = "", **others: object) -> Event:
    return {"response": content} | {name: value for name, value in others.items() if value}


class _Lines(ReplyRenderer):
    """Renders a chat as NDJSON, an object on each line. A tool call is sent whole, since its
    arguments are an object here and not text."""

    def __init__(self, request: RewrittenRequest, shape: Callable[..., Event]) -> None:
        super().__init__(request, stream=request.fields.flag("stream", True))
        self._shape = shape
        self._calls = 0

    def keep_alive(self) -> bytes:
        return self._send(self._keep_alive_events())  # JSON has no comments.

    def _frame(self, event: Event) -> bytes:
        return encode_reply(event) + b"\n"

    def _keep_alive_events(self) -> Iterable[Event]:
        return [self._line()]

    def _extend(self, block: Block, piece: str, logprobs: list[TokenLogprob]) -> Iterable[Event]:
        if block.kind == "call" or not self.stream:
            return []
        return [self._line(logprobs, **{"content" if block.kind == "text" else "thinking": piece})]

    def _close(self, block: Block) -> Iterable[Event]:
        if block.kind != "call" or not self.stream:
            return []
        call = self._call(block)
        return [self._line(tool_calls=[call]) if call else self._line(content=block.call_as_text())]

    def _end(self, usage: Usage) -> Iterable[Event]:
        return [self._line() | self._totals(usage)]

    def _whole(self, usage: Usage) -> Event:
        texts, thoughts, calls = [], [], []
        for block in self.blocks:
            if block.kind == "thinking":
                thoughts.append(block.text)
            elif block.kind == "text":
                texts.append(block.text)
            elif call := self._call(block):
                calls.append(call)
            else:
                texts.append(block.call_as_text())
        logprobs = [score for block in self.blocks for score in block.logprobs]
        parts = {"content": "".join(texts), "thinking": "".join(thoughts), "tool_calls": calls}
        return self._line(logprobs, **parts) | self._totals(usage)

    def _call(self, block: Block) -> Event | None:
        if (arguments := block.arguments()) is None:
            return None
        self._calls += 1
        function = {"index": self._calls - 1, "name": block.name, "arguments": arguments}
        return {"id": block.id, "function": function}

    def _line(self, logprobs: list[TokenLogprob] | None = None, **parts: object) -> Event:
        head = {"model": self.call.name, "created_at": timestamp(time.time())}
        scores = {"logprobs": logprobs} if logprobs else {}
        return head | self._shape(**parts) | scores | {"done": False}

    def _totals(self, usage: Usage) -> Event:
        first, total = usage.extra["ttft_s"], usage.extra["end_to_end_latency_s"]
        return {
            "done": True,
            "done_reason": "length" if self.finish_reason == "length" else "stop",
            "total_duration": _nanoseconds(total),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(first),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(total - first),
        }


class _TextLines(_Lines):
    """Renders a text completion, for a prompt that goes to the model without a template."""

    def _read(self, choice: TextChoice) -> Iterator[Event]:
        logprobs = _as_in_chats(choice.logprobs) if choice.logprobs else []
        if choice.text or logprobs:
            yield from self._write("text", choice.text, logprobs)


def _as_in_chats(scores: TextLogprobs) -> list[TokenLogprob]:
    """Convert a text completion's logprobs to the form that chats have."""

    def described(token: str, logprob: Any) -> tuple[str, float, list[int]]:
        return token, logprob, list(token.encode())

    return [
        TokenLogprob(
            *described(token, logprob), [TopLogprob(*described(*t)) for t in (top or {}).items()]
        )
        for token, logprob, top in zip(
            scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True
        )
    ]


class _Vectors(Responder):
    """The reply of `/api/embed`, or without `several` that of `/api/embeddings`."""

    def __init__(self, request: RewrittenRequest, *, several: bool) -> None:
        super().__init__(request.start(), request.values, stream=False)
        self._several, self._began = several, time.perf_counter()

    def add(self, updates: list[Update]) -> bytes:
        return b""

    def finish(self) -> bytes:
        reply = self.call.reply([])
        vectors = [each.embedding for each in reply.data]
        if not self._several:
            return encode_reply({"embedding": vectors[0]})
        totals = {
            "total_duration": _nanoseconds(time.perf_counter() - self._began),
            "load_duration": 0,
            "prompt_eval_count": reply.usage.prompt_tokens,
        }
        return encode_reply({"model": reply.model, "embeddings": vectors, **totals})


def _nanoseconds(seconds: float) -> int:
    """A duration in nanoseconds. It is never 0, since clients divide by it."""
    return max(round(seconds * 1e9), 1)
