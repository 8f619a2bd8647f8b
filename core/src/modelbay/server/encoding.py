"""Encodes the engine's replies as JSON. This is a hot path: it runs for each streamed token."""

import datetime
import functools
import json
from collections.abc import Iterable
from typing import Any

import attrs

from modelbay.server.wire import as_event

DONE = as_event(b"[DONE]")

# OpenAI leaves out an absent field, except for these. Strict clients mind the difference.
_NULLABLE = frozenset({"content", "finish_reason", "logprobs"})


@functools.cache
def _names(kind: type) -> list[str]:
    return [field.name for field in attrs.fields(kind)]


def _as_dict(reply: Any) -> dict[str, object]:
    return {
        name: value
        for name in _names(reply.__class__)
        if (value := getattr(reply, name)) is not None or name in _NULLABLE
    }


_ENCODER = json.JSONEncoder(
    default=_as_dict, separators=(",", ":"), allow_nan=False, check_circular=False
)


def encode_reply(reply: object) -> bytes:
    return _ENCODER.encode(reply).encode()


def encode_chunks(chunks: Iterable[object]) -> bytes:
    return b"".join([as_event(encode_reply(chunk)) for chunk in chunks])


def timestamp(seconds: float) -> str:
    """RFC 3339, as Ollama and Anthropic write a time."""
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat().replace("+00:00", "Z")
