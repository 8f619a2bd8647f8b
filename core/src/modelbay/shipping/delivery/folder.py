"""A folder as a destination.

New files are first copied into a hidden folder, where a later run finds them if this one is killed.
Then the record names both them and the files that they replace, and they are renamed into place.
"""

import contextlib
import os
import shutil
from pathlib import Path

import attrs

from modelbay import cache
from modelbay.cache.integrity import checksum_of
from modelbay.checkpoint.converted import MANIFEST
from modelbay.checkpoint.files import read_whole
from modelbay.checkpoint.folder import SMALL_FILES
from modelbay.errors import ModelbayError, RequestError
from modelbay.pipeline.output import output_folder
from modelbay.shipping.delivery.destination import Changes, Destination
from modelbay.shipping.delivery.record import RECORD, Checksum, File, is_converted_with_weights
from modelbay.system import native

_STAGING = ".modelbay-delivery"


class FolderDestination(Destination):
    def __init__(self, path: Path, source: Path, mode_mask: int) -> None:
        self.path, self._source, self._mode_mask = path, source, mode_mask
        self._checksums: dict[tuple[str, int, int], str] = {}

    def __str__(self) -> str:
        return str(self.path)

    def _list(self) -> set[str]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise RequestError(
                f"Cannot deliver to {self}: {error.strerror}. Choose another destination."
            ) from error
        return {*names, *(name for name in SMALL_FILES if os.path.lexists(self.path / name))}

    def read(self, name: str) -> bytes:
        return read_whole(self.path / name)

    def holds(self, name: str, checksum: Checksum) -> bool:
        file = self.path / name
        try:
            if not file.is_file() or (status := file.stat()).st_size != checksum.size:
                return False
            if (key := (name, status.st_ino, status.st_ctime_ns)) not in self._checksums:
                self._checksums[key] = checksum_of(file)
        except OSError as error:
            raise ModelbayError(
                f"Cannot read {file}: {error.strerror}. Deliver as a user who can."
            ) from error
        return self._checksums[key] == checksum.sha256

    def publish(self, changes: Changes, message: str) -> None:
        was_killed = any(name.startswith(".modelbay-") for name in self.names)
        if not self.needs(changes) and not was_killed:
            return
        with output_folder(self.path, self._source, overwrite=False):  # For its lock.
            before = self.record
            self.refresh()
            if self.record != before:
                raise ModelbayError(f"Another delivery has changed {self}. Run this one again.")
            if self.needs(changes):
                self._apply(changes)
            shutil.rmtree(self.path / _STAGING, ignore_errors=True)

    def _apply(self, changes: Changes) -> None:
        changed = [*changes.written, *changes.removed]
        for name in changed:
            if "/" in name and (parent := (self.path / name).parent).is_symlink():
                raise RequestError(f"{parent} is a link to another place. Put a folder there.")
        (self.path / _STAGING).mkdir(cache.PRIVATE, exist_ok=True)
        staged = {name: self._stage(name, file) for name, file in changes.written.items()}

        replaced = {name: old for name in changed if (old := self.delivered_as(name))}
        meanwhile = attrs.evolve(changes.record, replaced=replaced)
        self._stage(RECORD, meanwhile.as_file()).replace(self.path / RECORD)
        if any(map(is_converted_with_weights, changed)) and MANIFEST in staged:
            (self.path / MANIFEST).unlink(missing_ok=True)  # So old and new never run together.
        for name in changes.removed:
            (self.path / name).unlink(missing_ok=True)
        for name in sorted(staged, key=lambda name: name == MANIFEST):
            (self.path / name).parent.mkdir(exist_ok=True)
            staged[name].replace(self.path / name)
        for name in (name for name in changes.removed if "/" in name):
            with contextlib.suppress(OSError):  # Fails unless it is empty.
                (self.path / name).parent.rmdir()
        if replaced:
            self._stage(RECORD, changes.record.as_file()).replace(self.path / RECORD)

    def _stage(self, name: str, file: File) -> Path:
        """Copy a file into the staging folder, unless a killed run has left it there."""
        staged = self.path / _STAGING / cache.key_of(name, file.checksum.sha256)
        if staged.exists():
            return staged
        (partial := staged.with_name("partial")).unlink(missing_ok=True)
        if isinstance(file.content, Path):
            shutil.copyfile(file.content, partial)
        else:
            partial.write_bytes(file.content)
        native.flush_to_disk(partial)
        mode = partial.stat().st_mode & self._mode_mask
        with contextlib.suppress(FileNotFoundError):  # No wider than the file that it replaces.
            mode &= (self.path / name).stat().st_mode | 0o700
        with contextlib.suppress(PermissionError):  # FAT and some network drives have no modes.
            partial.chmod(mode)
        return partial.replace(staged)
