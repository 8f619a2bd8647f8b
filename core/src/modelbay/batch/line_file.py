"""Reads a file that has a plain text or a JSON object on each line."""

import contextlib
import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Self

from modelbay.errors import RequestError
from modelbay.json_types import JsonObject
from modelbay.paths import user_path
from modelbay.server.body import MAX_BODY_MIB, parse_body

MAX_LINES = 1_000_000
_LONGEST = MAX_BODY_MIB << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNDECODED = re.compile(r"[\0\udc80-\udcff]")


class LineFile:
    """An input file. Each iteration reads it again, so a file of any size takes little memory."""

    key_of_text: str
    """A line that is only a text becomes an object with this key."""
    json_line: re.Pattern[str]
    """Matches the start of a line that can only be JSON, to detect the file's format."""

    def __init__(self, file: IO[bytes], name: str, form: str | None) -> None:
        self._file, self._name = file, name
        self._is_json = self._looks_like_json() if form is None else form == "jsonl"

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: str, form: str | None) -> Iterator[Self]:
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

    def _parse(self, text: str) -> JsonObject:
        if len(text) > _LONGEST:
            raise RequestError(f"It is longer than {MAX_BODY_MIB} MiB. Shorten it.")
        if _UNDECODED.search(text):
            raise RequestError("It is not UTF-8 text. Save the file as UTF-8.")
        if not self._is_json:
            return {self.key_of_text: text}
        text = text.strip().removeprefix("\ufeff")  # Concatenated files have several BOMs.
        if text.startswith('"') and text.endswith('"'):
            text = f"{{{json.dumps(self.key_of_text)}: {text}}}"
        return parse_body(text.encode())

    def _looks_like_json(self) -> bool:
        """Decided once for the whole file, so that a damaged JSON line is not read as text."""
        by_name, all_quoted = self._name.lower().endswith(_JSON_SUFFIXES), True
        for _, text in self._texts():
            if self.json_line.match(text) or (by_name and text.lstrip().startswith(("{", "["))):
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
