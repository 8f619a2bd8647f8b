"""Whether a cached file is still what was written."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from modelbay.system import native

ALWAYS_READ = 16 << 20
"""A larger file is read only if its time has changed, to keep a start quick."""


def marks_of(file: Path) -> tuple[int, int, str]:
    """Its size, its time and its checksum, once it is on the disk."""
    native.flush_to_disk(file)
    return file.stat().st_size, file.stat().st_mtime_ns, checksum_of(file)


def is_intact(file: Path, marks: Any, *, thorough: bool = False) -> bool:
    """With `thorough`, a file of any size is read."""
    try:
        (size, written, checksum), status = marks, file.stat()
        untouched = (status.st_size, status.st_mtime_ns) == (size, written)
        if untouched and size > ALWAYS_READ and not thorough:
            return True
        if status.st_size != size or checksum_of(file) != checksum:
            return False
    except (OSError, TypeError, ValueError):
        return False
    if status.st_mtime_ns != written:  # The cache was copied. Read this file only once.
        with contextlib.suppress(OSError, TypeError, OverflowError):
            os.utime(file, ns=(status.st_atime_ns, written))
    return True


def checksum_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
