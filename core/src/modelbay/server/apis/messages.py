"""Renders a reply in Anthropic's Messages API."""

import os
from collections.abc import Iterable, Iterator

from modelbay.engine.api.replies import TokenLogprob, Usage
from modelbay.json_types import JsonObject
from modelbay.server.apis.messages_request import read_request
from modelbay.server.apis.rendering import Block, Event, ReplyRenderer, reasoning_tokens
from modelbay.server.apis.responder import IncomingRequest

_SIGNATURE = "unsigned"
"""Clients send thinking back only if it has a signature. Nothing here checks it."""
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(incoming: IncomingRequest) -> JsonObject:
    return {"input_tokens": read_request(incoming).count_tokens()}


class MessagesRenderer(ReplyRenderer):
    def __init__(self, incoming: IncomingRequest) -> None:
        request = read_request(incoming)
        super().__init__(request, stream=request.fields.flag("stream"))
        self._id, self._max_tokens = f"msg_{os.urandom(12).hex()}", request.values.get("max_tokens")

    def _begin(self) -> Iterable[Event]:
        stop = {"stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": self._message([], stop, None)}]

    def _keep_alive_events(self) -> Iterable[Event]:
        return [{"type": "ping"}]

    def _open(self, block: Block) -> Iterable[Event]:
        empty = _content(block) | ({"signature": ""} if block.kind == "thinking" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def _extend(self, block: Block, piece: str, logprobs: list[TokenLogprob]) -> Iterable[Event]:
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: piece})]

    def _close(self, block: Block) -> Iterator[Event]:
        if block.kind == "thinking":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, usage: Usage) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop(usage), "usage": self._usage(usage)}
        yield {"type": "message_stop"}

    def _whole(self, usage: Usage) -> Event:
        return self._message(list(map(_content, self.blocks)), self._stop(usage), usage)

    def _message(self, content: list[Event], stop: Event, usage: Usage | None) -> Event:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.call.name}
        return head | {"content": content, **stop, "usage": self._usage(usage)}

    def _stop(self, usage: Usage) -> Event:
        if self.finish_reason == "length":
            reached = usage.completion_tokens == self._max_tokens or self._max_tokens is None
            reason = "max_tokens" if reached else "model_context_window_exceeded"
        elif self.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if self.stop_string else "end_turn"
        sequence = self.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, usage: Usage | None) -> Event:
        """In this API, `input_tokens` leaves out the tokens that came from the prefix cache."""
        (job,) = self.call.jobs
        cached = job.cached_tokens or 0
        return {
            "input_tokens": job.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens if usage else 0,
            "output_tokens_details": {"thinking_tokens": reasoning_tokens(usage) if usage else 0},
        }


def _delta(block: Block, delta: Event) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Event:
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if (arguments := block.arguments()) is None:
        return {"type": "text", "text": block.call_as_text()}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
