"""Replies, shaped like those of the `openai` package."""

import json
from typing import Any

import attrs

from modelbay.json_types import JsonObject


class Reply:
    """The base of all replies. It has Pydantic's two methods for dumping them."""

    def model_dump(self, *, exclude_none: bool = False) -> JsonObject:
        def keep(_: object, value: object) -> bool:
            return value is not None or not exclude_none

        return attrs.asdict(self, filter=keep)  # type: ignore[arg-type]

    def model_dump_json(self, *, exclude_none: bool = False, indent: int | None = None) -> str:
        values = self.model_dump(exclude_none=exclude_none)
        return json.dumps(values, indent=indent, ensure_ascii=False)


@attrs.define
class PromptTokensDetails(Reply):
    cached_tokens: int


@attrs.define
class CompletionTokensDetails(Reply):
    reasoning_tokens: int = 0


@attrs.define
class Usage(Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    extra: dict[str, float]
    """`ttft_s`, `end_to_end_latency_s`, `prefill_tokens_per_s` and `decode_tokens_per_s`."""
    completion_tokens_details: CompletionTokensDetails = attrs.field(
        factory=CompletionTokensDetails
    )


@attrs.define
class TopLogprob(Reply):
    token: str
    logprob: float
    bytes: list[int]


@attrs.define
class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


@attrs.define
class ChatLogprobs(Reply):
    content: list[TokenLogprob]


@attrs.define
class FunctionCall(Reply):
    name: str | None
    arguments: str


@attrs.define
class ToolCall(Reply):
    """In a stream, only a call's first piece has an `id`, a `type` and a name."""

    index: int
    id: str | None
    function: FunctionCall
    type: str | None = "function"


@attrs.define
class ChatMessage(Reply):
    role: str | None
    content: str | None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """The same text again, as clients know it by either name."""
    function_call: FunctionCall | None = None
    """In place of `tool_calls`, for a request with `functions`."""


@attrs.define
class ChatChoice(Reply):
    index: int
    message: ChatMessage
    finish_reason: str | None
    logprobs: ChatLogprobs | None
    token_ids: list[int] | None
    stop_reason: str | int | None = None


@attrs.define
class ChatChunkChoice(Reply):
    index: int
    delta: ChatMessage
    finish_reason: str | None
    logprobs: ChatLogprobs | None
    token_ids: list[int] | None
    stop_reason: str | int | None = None


@attrs.define
class TextLogprobs(Reply):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


@attrs.define
class TextChoice(Reply):
    index: int
    text: str
    finish_reason: str | None
    logprobs: TextLogprobs | None
    token_ids: list[int] | None
    stop_reason: str | int | None = None


@attrs.define
class Completion(Reply):
    """A whole reply or a chunk of a stream, to a chat or to a text; `object` says which."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Any]
    usage: Usage | None = None


@attrs.define
class EmbeddingData(Reply):
    index: int
    embedding: list[float] | str
    object: str = "embedding"


@attrs.define
class EmbeddingUsage(Reply):
    prompt_tokens: int
    total_tokens: int


@attrs.define
class Embeddings(Reply):
    model: str
    data: list[EmbeddingData]
    usage: EmbeddingUsage
    object: str = "list"


@attrs.define
class Document(Reply):
    text: str


@attrs.define
class RerankResult(Reply):
    index: int
    relevance_score: float
    document: Document | None


@attrs.define
class Reranking(Reply):
    """Shaped like Cohere's and Jina's replies."""

    id: str
    model: str
    results: list[RerankResult]
    usage: EmbeddingUsage
