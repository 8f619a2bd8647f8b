"""The checksums in a converted folder's manifest."""

import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import attrs

from modelbay.cache.integrity import checksum_of
from modelbay.checkpoint.tensors import Coding, StoredTensor
from modelbay.errors import CheckpointError

_Rows = TypeVar("_Rows")

VOCABULARIES = ("merges.txt", "tokenizer.model", "vocab.txt")
"""These are checked like the weights, since a truncated one would still parse."""


def small_checksum(data: bytes) -> str:
    """The checksum of a file other than weights. It ignores CRLF, which Git adds on Windows."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


def damaged(file: Path) -> CheckpointError:
    return CheckpointError(
        f"{file} is damaged: its checksum differs from modelbay.json. Copy or convert it again."
    )


class CheckedFile:
    """A weights file whose checksum is verified at its first read.

    A start that finds the packed weights in the cache thus never hashes the file.
    """

    def __init__(self, path: Path, checksum: str) -> None:
        self._path, self._expected = path, checksum
        self._found: str | None = None
        self._lock = threading.Lock()

    def checked(self, tensor: StoredTensor) -> StoredTensor:
        """The tensor, with each read preceded by the check."""
        coding = tensor.coding
        if isinstance(coding, Coding):
            coding = attrs.evolve(coding, read=self._with_check(coding.read))
        return attrs.evolve(tensor, read=self._with_check(tensor.read), coding=coding)

    def _with_check(self, read: Callable[[int, int], _Rows]) -> Callable[[int, int], _Rows]:
        def checked(start: int, stop: int) -> _Rows:
            with self._lock:
                try:
                    self._found = self._found or checksum_of(self._path)
                except OSError as error:
                    raise CheckpointError(f"Cannot read {self._path}: {error.strerror}.") from error
            if self._found != self._expected:
                raise damaged(self._path)
            return read(start, stop)

        return checked
