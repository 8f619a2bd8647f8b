"""A batch's input: a request or a prompt on each line."""

import contextlib
import hashlib
import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import attrs

from modelbay.errors import ModelbayError, RequestError
from modelbay.fields import Fields
from modelbay.paths import user_path
from modelbay.server.body import MAX_BODY_MIB, parse_body

MAX_LINES, MAX_ID_CHARACTERS = 1_000_000, 1024
CALLS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/embeddings": "embeddings",
}
_LONGEST = MAX_BODY_MIB << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_REQUEST = re.compile(r'\s*\{.*?"(?:custom_id|body|messages|prompt)"\s*:')
_UNDECODED = re.compile(r"[\0\udc80-\udcff]")


@attrs.frozen(kw_only=True)
class Line:
    number: int
    custom_id: str
    key: str
    """Stands for the `custom_id` and the request, however their JSON is spaced."""
    size: int
    call: str | None = None
    """`None` for a bare prompt, which is a message if the model can chat."""
    body: dict[str, Any] = attrs.field(factory=dict)
    fault: str | None = None
    """Why it is no request."""


class Lines:
    """They are read again at each iteration, so a file of any size takes little memory."""

    def __init__(self, file: IO[bytes], name: str, form: str | None) -> None:
        self._file, self._name = file, name
        self._is_json = self._looks_like_json() if form is None else form == "jsonl"

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: str, form: str | None) -> Iterator["Lines"]:
        with contextlib.ExitStack() as stack:
            try:
                file = sys.stdin.buffer if path == "-" else user_path(path).open("rb")
            except OSError as error:
                raise RequestError(f"Cannot read {path}: {error.strerror}.") from error
            stack.enter_context(file)
            if not file.seekable():
                shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))
                file = copy
            yield cls(file, "Standard input" if path == "-" else path, form)

    def __iter__(self) -> Iterator[Line]:
        first_uses: dict[str, int] = {}
        for number, text in self._texts():
            custom_id, call, body, fault = f"line-{number}", None, dict[str, Any](), None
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

    def _parse(self, text: str) -> dict[str, Any]:
        if len(text) > _LONGEST:
            raise RequestError(f"It is longer than {MAX_BODY_MIB} MiB. Shorten it.")
        if _UNDECODED.search(text):
            raise RequestError("It is not UTF-8 text. Save the file as UTF-8.")
        if not self._is_json:
            return {"prompt": text}
        text = text.strip().removeprefix("\ufeff")  # Files that were joined have several.
        if text.startswith('"') and text.endswith('"'):
            text = f'{{"prompt": {text}}}'
        return parse_body(text.encode())

    def _looks_like_json(self) -> bool:
        """Decided for the whole file, so that a damaged request is never taken as a prompt."""
        by_name, all_quoted = self._name.lower().endswith(_JSON_SUFFIXES), True
        for _, text in self._texts():
            if _REQUEST.match(text) or (by_name and text.lstrip().startswith(("{", "["))):
                return True
            all_quoted &= text.lstrip().startswith('"')
        return by_name and all_quoted

    def _texts(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank, each with its number. One that is too long is cut."""
        self._file.seek(0)
        encoding = json.detect_encoding(self._file.read(4))
        self._file.seek(0)
        stream, number = io.TextIOWrapper(self._file, encoding, "surrogateescape"), 0
        try:
            while text := stream.readline(_LONGEST + 1):
                rest, number = text, number + 1
                while rest and not rest.endswith("\n"):
                    rest = stream.readline(_LONGEST)
                if number > MAX_LINES:
                    raise RequestError(f"{self._name} has over {MAX_LINES:,} lines. Split it.")
                if text.strip():
                    yield number, text.removesuffix("\n")
        except UnicodeError as error:
            raise RequestError(f"{self._name} is not UTF-8 text. Save it as UTF-8.") from error
        finally:
            if not self._file.closed:
                stream.detach()  # Or it would close the file.


def _custom_id(given: Any) -> str:
    if type(given) not in (str, int) or len(str(given)) > MAX_ID_CHARACTERS:
        raise RequestError(f"custom_id must be a string of up to {MAX_ID_CHARACTERS:,} characters.")
    return str(given)


def _request(values: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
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
