"""`modelbay embed`: reads a file of texts, and writes their embeddings."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

from modelbay import progress
from modelbay.batch.line_file import LineFile
from modelbay.engine.api.embeddings import EmbeddingCall
from modelbay.engine.api.sync import Engine
from modelbay.errors import ModelbayError, RequestError
from modelbay.fields import Fields
from modelbay.json_types import Json, JsonObject

_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 1 << 18


class Text(NamedTuple):
    number: int
    record: JsonObject
    """The line's JSON object. It is written out again with the embedding added."""


class Texts(LineFile):
    key_of_text = "text"
    json_line = re.compile(r'\s*\{\s*"[^"]*"\s*:')

    def read(self, key: str) -> Iterator[Text]:
        self.key_of_text = key
        for number, line in self._texts():
            try:
                if not isinstance((record := self._parse(line)).get(key), str):
                    raise RequestError(f'It has no string as "{key}". --field names another key.')
            except ModelbayError as error:
                raise RequestError(f"{self._name}, line {number}: {error}") from error
            yield Text(number, record)

    def count(self, key: str) -> int:
        """The number of texts. Raises if there is none, or if any line is invalid."""
        if not (count := sum(1 for _ in self.read(key))):
            raise RequestError(f"{self._name} has no text. Give one on each line.")
        return count


def write_vectors(
    engine: Engine, texts: Texts, key: str, count: int, request: Mapping[str, Json], out: IO[bytes]
) -> None:
    _check_lengths(engine, texts, key, request)
    with progress.bar("Embedding", count, unit=" texts") as bar:
        for part in _parts(texts.read(key), key):
            reply = engine.embeddings.create(input=[text.record[key] for text in part], **request)
            for text, each in zip(part, reply.data, strict=True):
                out.write(json.dumps(text.record | {"embedding": each.embedding}).encode() + b"\n")
            bar.update(len(part))


def _check_lengths(engine: Engine, texts: Texts, key: str, request: Mapping[str, Json]) -> None:
    """Check every text first, since a refusal near the end of a large file would waste the work."""
    model = engine._model
    EmbeddingCall(model, Fields({"input": [0], **request}))  # A bad option is no line's fault.
    for text in texts.read(key):
        try:
            EmbeddingCall(model, Fields({"input": text.record[key], **request}))
        except RequestError as error:
            if error.code == "context_length_exceeded" and not request["truncate"]:
                raise RequestError(
                    f"Line {text.number} has more than the {model.longest_text} tokens that this "
                    "model reads. Split it, or add --truncate to leave out its end."
                ) from error
            raise RequestError(f"Line {text.number}: {error}") from error


def _parts(texts: Iterator[Text], key: str) -> Iterator[list[Text]]:
    part, size = list[Text](), 0
    for text in texts:
        part.append(text)
        size += len(text.record[key])
        if len(part) == _TEXTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield part
            part, size = [], 0
    yield part
