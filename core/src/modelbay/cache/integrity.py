"""Checks that a cached file is still what was written."""

import contextlib
import hashlib
import os
from pathlib import Path

from modelbay.json_types import Json
from modelbay.system import native

ALWAYS_READ = 16 << 20
"""A file above this size is hashed only if its mtime has changed, to keep start-up fast."""


def fingerprint_of(file: Path) -> tuple[int, int, str]:
    """Flush a file to the disk, and return its size, mtime and checksum."""
    native.flush_to_disk(file)
    return file.stat().st_size, file.stat().st_mtime_ns, checksum_of(file)


def is_intact(file: Path, fingerprint: Json, *, thorough: bool = False) -> bool:
    """Whether a file matches its recorded fingerprint. `thorough` hashes a file of any size."""
    try:
        (size, written, checksum), status = fingerprint, file.stat()
        untouched = (status.st_size, status.st_mtime_ns) == (size, written)
        if untouched and size > ALWAYS_READ and not thorough:
            return True
        if status.st_size != size or checksum_of(file) != checksum:
            return False
    except (OSError, TypeError, ValueError):
        return False
    if status.st_mtime_ns != written:  # Copied. Restore the mtime, to hash the file only once.
        with contextlib.suppress(OSError, TypeError, OverflowError):
            os.utime(file, ns=(status.st_atime_ns, written))
    return True


def checksum_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
