"""Reading a stranger's file as bytes, text or JSON."""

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

_HALF, _LONE_HALF = re.compile(r"\\u[dD][89a-fA-F]"), re.compile(r"[\ud800-\udfff]")


def read_start(file: Path, count: int) -> bytes:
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
    """Each as it arrives, since a program may wait for one reply before it writes on."""
    with _as_text(stream, source) as lines:
        yield from (line.removesuffix("\n") for line in lines)


@contextlib.contextmanager
def _as_text(stream: Any, source: object) -> Iterator[io.TextIOWrapper]:
    """In any of Unicode's encodings, as `json.loads` reads bytes, and with any line ends."""
    buffered = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    text = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)))
    try:
        yield text
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise CheckpointError(f"{source} is not UTF-8 text ({cause}). Save it as UTF-8.") from error
    finally:
        text.detach()  # Or it would close the stream.


def parse_object(text: str, source: object) -> dict[str, Any]:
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
    level: list[Any] = [values]
    for _ in range(limits.JSON_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in members for inner in each if isinstance(inner, dict | list)]
    if level:
        raise limits.exceeded(source, limits.JSON_DEPTH, "levels of nesting")
    if _HALF.search(text) and _LONE_HALF.search(json.dumps(values, ensure_ascii=False)):
        raise CheckpointError(
            f"{source} escapes half a character, which is no Unicode. Restore the publisher's file."
        )
    return values


def inside(name: object, listing: str) -> str:
    """A file's name that `listing` gives, unless it leads out of the folder."""
    if isinstance(name, str) and name.isprintable() and not set(name) & set("\\:"):
        parts = PurePosixPath(name).parts
        if parts and len(name) <= 255 and not name.startswith("/") and ".." not in parts:
            return name
    raise CheckpointError(f"{listing} names {name!r:.200}, which is no file in its folder.")
