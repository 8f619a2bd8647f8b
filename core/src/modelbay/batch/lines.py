"""A batch's input: a request or a prompt on each line."""

import hashlib
import json
import re
from collections.abc import Iterator

import attrs

from modelbay.batch.line_file import LineFile
from modelbay.errors import ModelbayError, RequestError
from modelbay.fields import Fields
from modelbay.json_types import Json, JsonObject

MAX_ID_CHARACTERS = 1024
CALLS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/embeddings": "embeddings",
    "/v1/rerank": "rerank",
}


@attrs.frozen(kw_only=True)
class Line:
    number: int
    custom_id: str
    key: str
    """A hash of the `custom_id` and the request, which does not depend on their JSON's spacing."""
    size: int
    call: str | None = None
    """The engine call. `None` for a bare prompt, which becomes a message if the model can chat."""
    body: JsonObject = attrs.field(factory=dict)
    fault: str | None = None
    """The error message, if the line is not a valid request."""


class Lines(LineFile):
    key_of_text, json_line = (
        "prompt",
        re.compile(r'\s*\{.*?"(?:custom_id|body|messages|prompt)"\s*:'),
    )

    def __iter__(self) -> Iterator[Line]:
        first_uses: dict[str, int] = {}
        for number, text in self._texts():
            custom_id, call, body, fault = f"line-{number}", None, JsonObject(), None
            try:
                values = self._parse(text)
                if (given := values.pop("custom_id", None)) is not None:
                    custom_id = _custom_id(given)
                if (first := first_uses.setdefault(custom_id, number)) != number:
                    raise RequestError(f"Line {first} has this custom_id too. Give each its own.")
                call, body = _request(values)
            except ModelbayError as error:
                fault = f"Line {number}: {error}"
            key = hashlib.sha256(json.dumps([custom_id, call, body, fault]).encode()).hexdigest()
            yield Line(
                number=number,
                custom_id=custom_id,
                key=key[:24],
                size=len(text),
                call=call,
                body=body,
                fault=fault,
            )


def _custom_id(given: Json) -> str:
    if type(given) not in (str, int) or len(str(given)) > MAX_ID_CHARACTERS:
        raise RequestError(f"custom_id must be a string of up to {MAX_ID_CHARACTERS:,} characters.")
    return str(given)


def _request(values: JsonObject) -> tuple[str | None, JsonObject]:
    if "body" not in values and "url" not in values:
        if "messages" in values:
            return "chat", values
        if not isinstance(values.get("prompt"), str):
            raise RequestError("It needs a url and a body, or messages, or a prompt as a string.")
        return None, values
    fields = Fields(values)
    fields.choice("method", ["POST"], "POST")
    call = CALLS[fields.choice("url", CALLS, "")]
    if not isinstance(body := fields.get("body"), dict):
        raise fields.error("body", "must be an object")
    fields.finish()
    return call, body
