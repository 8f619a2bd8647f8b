"""Renders a reply in OpenAI's Responses API."""

import itertools
import time
from collections.abc import Iterable, Iterator

from modelbay.engine.api.replies import TokenLogprob, Usage
from modelbay.json_types import JsonObject
from modelbay.server.apis.rendering import Block, Event, ReplyRenderer, reasoning_tokens
from modelbay.server.apis.responder import IncomingRequest
from modelbay.server.apis.responses_request import ResponseRequest, ToolName
from modelbay.server.encoding import encode_reply
from modelbay.server.stored import StoredResponse, item_id

# Each item type maps to the prefix of its id, and the prefix of its events' names.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}


def count_tokens(incoming: IncomingRequest) -> JsonObject:
    tokens = ResponseRequest(incoming).count_tokens()
    return {"object": "response.input_tokens", "input_tokens": tokens}


class ResponsesRenderer(ReplyRenderer):
    def __init__(self, incoming: IncomingRequest) -> None:
        request = ResponseRequest(incoming)
        super().__init__(request, stream=request.fields.flag("stream"))
        self.keeps_reply = True  # A stream's last event holds all of it.
        self._response_id, self._settings = request.id, request.settings
        self._tool_names = request.tool_names
        # Encoded here, so that a long chat does not hold up the thread that sends every stream.
        self._history = encode_reply(request.history) if self._settings["store"] else b""
        self.held_bytes = len(self._history) + len(encode_reply(self._settings))
        self._created, self._numbers = int(time.time()), itertools.count()
        self._output: list[Event] = []
        self._final: Event = {}

    def to_store(self) -> bytes:
        if not self._history:
            return b""
        return StoredResponse(
            encode_reply(self._final), encode_reply(self._output), self._history
        ).pack()

    def _frame(self, event: Event) -> bytes:
        # The sequence number comes last, where the front process finds it if the stream fails.
        numbered = {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)}
        return super()._frame(event | numbered)

    def _begin(self) -> Iterable[Event]:
        response = self._response("in_progress")
        return [{"type": kind, "response": response} for kind in ("created", "in_progress")]

    def _keep_alive_events(self) -> Iterable[Event]:
        """Repeat `in_progress` only before any output. Later, clients would replace the response
        that they have built up with this empty one."""
        if self._opened:
            return []
        return [{"type": "in_progress", "response": self._response("in_progress")}]

    def _open(self, block: Block) -> Iterator[Event]:
        item = self._item(block, "in_progress")
        if block.kind != "call":
            item["content"] = []
        yield {"type": "output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def _extend(self, block: Block, piece: str, logprobs: list[TokenLogprob]) -> Iterable[Event]:
        if (kind := self._type(block)) == "custom_tool_call":  # Sent whole, once its JSON ends.
            return []
        scores = {"logprobs": logprobs} if kind == "message" else {}
        return [self._about(block, f"{_ITEMS[kind][1]}.delta", delta=piece, **scores)]

    def _close(self, block: Block) -> Iterator[Event]:
        cut = block.arguments() is None if block.kind == "call" else self.finish_reason == "length"
        self._output.append(item := self._item(block, "incomplete" if cut else "completed"))
        events = _ITEMS[item["type"]][1]
        if item["type"] == "custom_tool_call":
            yield self._about(block, f"{events}.delta", delta=item["input"])
            yield self._about(block, f"{events}.done", input=item["input"])
        elif item["type"] == "function_call":
            yield self._about(
                block, f"{events}.done", name=item["name"], arguments=item["arguments"]
            )
        else:
            scores = {"logprobs": block.logprobs} if block.kind == "text" else {}
            yield self._about(block, f"{events}.done", text=block.text, **scores)
            yield self._about(block, "content_part.done", part=_part(block))
        yield {"type": "output_item.done", "output_index": block.index, "item": item}

    def _end(self, usage: Usage) -> Iterable[Event]:
        response = self._whole(usage)
        return [{"type": response["status"], "response": response}]

    def _whole(self, usage: Usage) -> Event:
        cut, cached = self.finish_reason == "length", usage.prompt_tokens_details.cached_tokens
        self._final = self._response("incomplete" if cut else "completed") | {
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens(usage)},
                "total_tokens": usage.total_tokens,
            },
        }
        return self._final

    def _response(self, status: str) -> Event:
        return {
            "id": self._response_id,
            "object": "response",
            "created_at": self._created,
            "model": self.call.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **self._settings,
        }

    def _tool(self, block: Block) -> ToolName:
        return self._tool_names.get(block.name, ToolName(block.name))

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._tool(block).custom else "function_call"
        return "reasoning" if block.kind == "thinking" else "message"

    def _id(self, block: Block) -> str:
        return item_id(_ITEMS[self._type(block)][0], self._response_id, block.index)

    def _about(self, block: Block, kind: str, **values: object) -> Event:
        """An event about the item that `block` becomes."""
        place = {} if block.kind == "call" else {"content_index": 0}
        return {
            "type": kind,
            "item_id": self._id(block),
            "output_index": block.index,
            **place,
            **values,
        }

    def _item(self, block: Block, status: str) -> Event:
        item: Event = {"id": self._id(block), "type": self._type(block), "status": status}
        if block.kind == "thinking":
            return item | {"summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"role": "assistant", "content": [_part(block)]}
        tool = self._tool(block)
        item |= {"call_id": block.id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if not tool.custom:
            return item | {"arguments": block.text}
        text = (block.arguments() or {}).get("input")
        return item | {"input": text if isinstance(text, str) else block.text}


def _part(block: Block) -> Event:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {
        "type": "output_text",
        "text": block.text,
        "annotations": [],
        "logprobs": block.logprobs,
    }
