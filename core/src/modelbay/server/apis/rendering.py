"""Regroups a chat's deltas into blocks of thinking, text and tool calls, for the other APIs."""

import abc
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import attrs

from modelbay.engine.api.replies import Completion, TokenLogprob, Usage
from modelbay.engine.batching.job import Update
from modelbay.json_types import JsonObject
from modelbay.server.apis.responder import Responder
from modelbay.server.apis.rewriting import RewrittenRequest
from modelbay.server.encoding import encode_reply

Event = JsonObject
"""A stream event or a whole reply, in the API's JSON."""
BlockKind = Literal["thinking", "text", "call"]


@attrs.define
class Block:
    """A contiguous part of a reply: thinking, text, or one tool call."""

    kind: BlockKind
    index: int
    id: str = ""
    name: str = ""
    """`id` and `name` are set only for a tool call."""
    pieces: list[str] = attrs.field(factory=list)
    logprobs: list[TokenLogprob] = attrs.field(factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> JsonObject | None:
        """A tool call's parsed arguments; `None` if they are cut off or malformed."""
        try:
            value = json.loads(self.text or "{}", parse_float=_finite, parse_constant=_finite)
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    def call_as_text(self) -> str:
        """A malformed call as plain text, for an API whose arguments must be an object."""
        return f"{self.name}({self.text}"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


class ReplyRenderer(Responder):
    """Splits a reply into blocks, and lets a subclass render them in its API.

    A stream calls `_begin`, then `_open`, `_extend` and `_close` for each block, then `_end`. A
    reply that is not streamed runs the same block hooks, drops their events, and calls `_whole`.
    """

    def __init__(self, request: RewrittenRequest, *, stream: bool) -> None:
        super().__init__(request.start(), request.values, stream=stream)
        self.blocks: list[Block] = []
        """The finished blocks, if the reply is kept."""
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self._block: Block | None = None
        self._opened, self._begun = 0, False

    def _begin(self) -> Iterable[Event]:
        return ()

    def _open(self, block: Block) -> Iterable[Event]:
        return ()

    @abc.abstractmethod
    def _extend(
        self, block: Block, piece: str, logprobs: list[TokenLogprob]
    ) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _close(self, block: Block) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _end(self, usage: Usage) -> Iterable[Event]: ...

    @abc.abstractmethod
    def _whole(self, usage: Usage) -> Event: ...

    @abc.abstractmethod
    def _keep_alive_events(self) -> Iterable[Event]:
        """Events without content, for clients that do not count an SSE comment as a keep-alive."""

    def _frame(self, event: Event) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode_reply(event))

    def add(self, updates: list[Update]) -> bytes:
        return self._send(self._events(self.call.chunks(updates)))

    def finish(self) -> bytes:
        chunks = list(self.call.last_chunks())
        events = self._send(self._events(chunks)) + self._send(self._close_block())
        usage = chunks[-1].usage
        assert usage is not None  # `RewrittenRequest.start` asks for it.
        if self.stream:
            return events + self._send(self._end(usage))
        return encode_reply(self._whole(usage))

    def keep_alive(self) -> bytes:
        return super().keep_alive() + self._send(self._keep_alive_events())

    def _send(self, events: Iterable[Event]) -> bytes:
        """Encode each event as it is produced, since it may refer to a block that keeps growing."""
        if not self.stream:
            for _ in events:
                pass
            return b""
        opening = [] if self._begun else [self._frame(event) for event in self._begin()]
        self._begun = True
        return b"".join([*opening, *map(self._frame, events)])

    def _events(self, chunks: Iterable[Completion]) -> Iterator[Event]:
        for choice in (choice for chunk in chunks for choice in chunk.choices):
            if choice.finish_reason:
                self.finish_reason = choice.finish_reason
                stop = getattr(choice, "stop_reason", None)
                self.stop_string = stop if isinstance(stop, str) else None
            yield from self._read(choice)

    def _read(self, choice: Any) -> Iterator[Event]:
        """Add a `ChatChunkChoice` to the blocks. A subclass may read `TextChoice` instead."""
        delta, logprobs = choice.delta, choice.logprobs.content if choice.logprobs else []
        if thinking := getattr(delta, "reasoning_content", None):
            yield from self._write("thinking", thinking, logprobs)
        # The first bytes of a character have a logprob, but no text yet.
        elif delta.content or (logprobs and self._block and self._block.kind == "text"):
            yield from self._write("text", delta.content or "", logprobs)
        for call in delta.tool_calls or ():
            if call.id:
                yield from self._open_block("call", call.id, call.function.name)
            if call.function.arguments:
                yield from self._write("call", call.function.arguments, [])

    def _write(self, kind: BlockKind, piece: str, logprobs: list[TokenLogprob]) -> Iterator[Event]:
        if self._block is None or self._block.kind != kind:
            yield from self._open_block(kind)
        block = self._block
        assert block is not None
        if self.keeps_reply or kind == "call":
            block.pieces.append(piece)
            block.logprobs += logprobs
        yield from self._extend(block, piece, logprobs)

    def _open_block(self, kind: BlockKind, id: str = "", name: str = "") -> Iterator[Event]:
        yield from self._close_block()
        self._block = Block(kind, self._opened, id, name)
        self._opened += 1
        yield from self._open(self._block)

    def _close_block(self) -> Iterator[Event]:
        if (block := self._block) is not None:
            self._block = None
            if self.keeps_reply:
                self.blocks.append(block)
            yield from self._close(block)


def reasoning_tokens(usage: Usage) -> int:
    details = getattr(usage, "completion_tokens_details", None)
    return details.reasoning_tokens if details else 0
