"""Reads untrusted files as bytes, text or JSON, within limits and with helpful errors."""

import contextlib
import io
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from modelbay.checkpoint import limits
from modelbay.errors import CheckpointError
from modelbay.json_types import Json, JsonObject

_ESCAPED_SURROGATE, _SURROGATE = re.compile(r"\\u[dD][89a-fA-F]"), re.compile(r"[\ud800-\udfff]")


def read_start(file: Path, count: int) -> bytes:
    """The first `count` bytes of a file. Missing files and Git LFS pointers are explained."""
    try:
        if not stat.S_ISREG(file.stat().st_mode):  # A pipe or a device might never end.
            raise CheckpointError(f"{file} is not a regular file. Download it again.")
        with file.open("rb") as opened:
            data = opened.read(count)
    except FileNotFoundError as error:
        if os.path.islink(file):
            raise CheckpointError(
                f"{file} is a link to {os.readlink(file)}, which is missing. Copy the folder with "
                "the files that its links lead to (cp -rL), or download it again."
            ) from error
        raise CheckpointError(f"{file} is missing. Download it again.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from error
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
        )
    return data


def read_whole(file: Path, limit: int = limits.FILE_BYTES) -> bytes:
    read_start(file, 64)
    if (size := file.stat().st_size) > limit:
        raise limits.exceeded(file, limit, "bytes")
    return read_start(file, size)


def decode_text(data: bytes, source: object) -> str:
    with _as_text(io.BytesIO(data), source) as stream:
        if "\0" in (text := stream.read()):
            raise UnicodeError("it has NUL bytes")
        return text


def text_lines(stream: BinaryIO, source: object) -> Iterator[str]:
    """Yield each line as it arrives: the writer may wait for a reply before it sends the next."""
    with _as_text(stream, source) as lines:
        yield from (line.removesuffix("\n") for line in lines)


@contextlib.contextmanager
def _as_text(stream: Any, source: object) -> Iterator[io.TextIOWrapper]:
    """Decode UTF-8, UTF-16 or UTF-32, detected as `json.loads` does, with any line ends."""
    buffered = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    text = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)))
    try:
        yield text
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise CheckpointError(f"{source} is not UTF-8 text ({cause}). Save it as UTF-8.") from error
    finally:
        text.detach()  # Otherwise the wrapper would close the stream.


def parse_object(text: str, source: object) -> JsonObject:
    """Parse a JSON object, refusing too many containers, deep nesting and lone surrogates."""
    if text.count("[") + text.count("{") > limits.JSON_CONTAINERS:
        raise limits.exceeded(source, limits.JSON_CONTAINERS, "lists and objects")
    try:
        values = json.loads(text)
    except RecursionError as error:
        raise limits.exceeded(source, limits.JSON_DEPTH, "levels of nesting") from error
    except ValueError as error:
        raise CheckpointError(
            f"{source} is not valid JSON ({error}). Correct it, or download it again."
        ) from error
    if not isinstance(values, dict):
        raise CheckpointError(f"{source} must hold a JSON object.")
    level: list[Json] = [values]
    for _ in range(limits.JSON_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in members for inner in each if isinstance(inner, dict | list)]
    if level:
        raise limits.exceeded(source, limits.JSON_DEPTH, "levels of nesting")
    if _ESCAPED_SURROGATE.search(text) and _SURROGATE.search(
        json.dumps(values, ensure_ascii=False)
    ):
        raise CheckpointError(
            f"{source} escapes half a character, which is no Unicode. Restore the publisher's file."
        )
    return values


def inside(name: object, listing: str) -> str:
    """Return a file name that came from `listing`, or refuse it if it leads out of the folder."""
    if isinstance(name, str) and name.isprintable() and not set(name) & set("\\:"):
        parts = PurePosixPath(name).parts
        if parts and len(name) <= 255 and not name.startswith("/") and ".." not in parts:
            return name
    raise CheckpointError(f"{listing} names {name!r:.200}, which is no file in its folder.")
