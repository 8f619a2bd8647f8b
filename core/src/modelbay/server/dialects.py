"""How each API formats an error. The front process needs this even when no worker answers."""

import re
import time

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Scope

from modelbay.json_types import JsonObject
from modelbay.server.access import AccessRecord
from modelbay.server.failure import HttpError
from modelbay.server.wire import as_event, as_json


class Dialect:
    """An API's format for errors and streams. This base class is OpenAI's."""

    stream_type = b"text/event-stream; charset=utf-8"

    def error(self, failure: HttpError, record: AccessRecord) -> bytes:
        return failure.body()

    def stream_error(self, failure: HttpError, record: AccessRecord, tail: bytes) -> bytes:
        """The events that end a failed stream. `tail` is the last bytes of the last event sent."""
        return as_event(self.error(failure, record))


class _Responses(Dialect):
    def stream_error(self, failure: HttpError, record: AccessRecord, tail: bytes) -> bytes:
        """Two events: OpenAI's SDK raises at `error`, and Codex reads only `response.failed`."""
        sent = re.search(rb'"sequence_number":(\d+)}\Z', tail)
        number, error = int(sent[1]) + 1 if sent else 0, failure.as_dict()
        code = "server_error" if failure.status >= 500 else "invalid_prompt"
        response: JsonObject = {
            "id": record.response_id,
            "object": "response",
            "created_at": int(time.time() - record.seconds),
            "model": record.model,
            "status": "failed",
            "error": {"code": code, "message": error["message"]},
            "output": [],
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }
        events: list[JsonObject] = [
            error | {"type": "error", "error": error, "sequence_number": number},
            {"type": "response.failed", "response": response, "sequence_number": number + 1},
        ]
        return b"".join(
            b"event: %b\n%b" % (e["type"].encode(), as_event(as_json(e))) for e in events
        )


class _Anthropic(Dialect):
    def error(self, failure: HttpError, record: AccessRecord) -> bytes:
        error = failure.as_dict()
        usual = "api_error" if failure.status >= 500 else error["type"]
        kind = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
        message = error["message"]
        if failure.code == "context_length_exceeded":  # At these words, agents compact the chat.
            message = f"prompt is too long. {message}"
        body: JsonObject = {"type": kind.get(failure.status, usual), "message": message}
        return as_json({"type": "error", "error": body, "request_id": record.id})

    def stream_error(self, failure: HttpError, record: AccessRecord, tail: bytes) -> bytes:
        return b"event: error\n" + as_event(self.error(failure, record))


class _Ollama(Dialect):
    stream_type = b"application/x-ndjson"

    def error(self, failure: HttpError, record: AccessRecord) -> bytes:
        return as_json({"error": failure.as_dict()["message"]})

    def stream_error(self, failure: HttpError, record: AccessRecord, tail: bytes) -> bytes:
        return self.error(failure, record) + b"\n"


_BY_PATH = {"/v1/responses": _Responses(), "/v1/messages": _Anthropic(), "/api/": _Ollama()}


def dialect_of(scope: Scope) -> Dialect:
    for start, dialect in _BY_PATH.items():
        if scope["path"].startswith(start):
            return dialect
    return _Anthropic() if is_from_anthropic_client(scope) else Dialect()


def is_from_anthropic_client(scope: Scope) -> bool:
    return "anthropic-version" in Headers(scope=scope)


def error_response(failure: HttpError, scope: Scope) -> Response:
    body = dialect_of(scope).error(failure, AccessRecord.of(scope))
    return Response(body, failure.status, failure.headers, "application/json")
