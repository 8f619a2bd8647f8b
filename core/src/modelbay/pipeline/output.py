"""Writes a converted model into the user's folder, without replacing files there unasked."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from modelbay import cache
from modelbay.cache.integrity import checksum_of
from modelbay.checkpoint.checksums import VOCABULARIES, small_checksum
from modelbay.checkpoint.converted import MANIFEST, SHAPES, TEMPLATE, WEIGHT_FILE
from modelbay.checkpoint.folder import CHAT_CONFIG, SMALL_FILES, Folder
from modelbay.errors import CheckpointError, ModelbayError, RequestError
from modelbay.json_types import Json, JsonObject
from modelbay.pipeline import origin, shareable
from modelbay.progress import notice
from modelbay.system import native

_STAGING, _LOCK = ".modelbay-partial", ".modelbay-lock"
_WEIGHTS = "weights-*.safetensors"


class OutputFolder:
    """Files are written to `staging`. `commit` moves them into place, the manifest last."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.staging, self.overwrite = path, path / _STAGING, overwrite
        self.folder = Folder(path)
        self.existing: JsonObject | None = None
        """The manifest that is already in the folder, if it is this model's."""
        self.mode_mask = 0o777
        """The permissions that new files may have at most."""

    def claim(self, quantization: str, ours: Mapping[str, str]) -> None:
        """Refuse a folder that holds anything but the model with the origin `ours`.

        With `overwrite`, such a folder is accepted, and `commit` replaces the model in it.
        """
        manifest, self.existing = self._manifest(), None
        theirs = manifest.get("origin") if manifest else None
        if manifest is None or not isinstance(theirs, dict):
            others = sorted(e.name for e in self.path.iterdir() if not e.name.startswith("."))
            holds = f"other files, such as {others[0]}" if others else None
        else:
            if "settings" in ours and "settings" not in theirs:
                with contextlib.suppress(*[CheckpointError] if self.overwrite else []):
                    theirs = theirs | {"settings": origin.settings_digest(self.folder)}
            holds = origin.difference(theirs, ours)
            if not holds and manifest.get("quantization") != quantization:
                holds = f"this model in {manifest.get('quantization')}, not in {quantization}"
            self.existing = None if holds else manifest
        if holds:
            self._replace(holds)

    def _claim_weights(self) -> None:
        """If the origin names no checkpoint, the existing weights must equal the staged ones."""
        if (
            self.existing
            and self.existing.get("parameters")
            and "checkpoint" not in self.existing["origin"]
        ):
            old, new = (sorted(each.glob(_WEIGHTS)) for each in (self.path, self.staging))
            if list(map(checksum_of, old)) != list(map(checksum_of, new)):
                self._replace("other weights than this checkpoint gives")

    def _replace(self, holds: str) -> None:
        """Mark the folder's model for replacement, or refuse without `overwrite`."""
        if not self.overwrite:
            raise RequestError(
                f"{self.path} holds {holds}. Choose another folder, or add --overwrite."
            )
        self.existing = None

    def would_lose_edits(self, name: str, new: bytes) -> bool:
        """Whether the user has changed this file, and it must not be replaced by `new`."""
        if self.existing is None or self.overwrite or not self.folder.has_file(name):
            return False
        if name in VOCABULARIES:  # A changed one counts as damaged, and does not run.
            return False
        present = small_checksum(self.folder.read_bytes(name))
        if present in (small_checksum(new), self._checksums().get(name)):
            return False
        if name not in self._checksums() and name.endswith("config.json"):
            with contextlib.suppress(CheckpointError):  # It may differ only in local paths.
                return shareable.as_json(shareable.without_paths(self._values(name))) != new
        return True

    def commit(
        self, manifest: JsonObject, files: Mapping[str, bytes], renewed: Collection[str]
    ) -> None:
        """Move the staged weights and `files` into place, and write the manifest.

        At every moment the manifest lists complete weights or none. Of the small files in
        `renewed`, those that `files` lacks are removed. Files that the user has edited are kept.
        """
        if weights := sorted(self.staging.glob(_WEIGHTS)):
            self._claim_weights()
        existing = self.existing
        edited = [n for n in files if n != CHAT_CONFIG and self.would_lose_edits(n, files[n])]
        outdated = (name for name in renewed if name not in files and name in self._checksums())
        stale = [name for name in outdated if not self.would_lose_edits(name, b"")]
        checksums = {
            name: checksum
            for name, checksum in self._checksums().items()
            if name not in renewed and not (weights and WEIGHT_FILE.fullmatch(name))
        }
        checksums |= {n: small_checksum(data) for n, data in files.items() if n != CHAT_CONFIG}
        checksums |= {file.name: checksum_of(file) for file in weights}
        staged = [self._stage(name, files[name]) for name in sorted(files) if name not in edited]
        for file in weights:
            self._finish(file)

        if existing is None:  # Another model's template or tokenizer would change the replies.
            self._remove_weights(self._manifest())
            stale = [*SMALL_FILES, CHAT_CONFIG, SHAPES, TEMPLATE]
        elif weights:
            self._remove_weights(existing)
        for name in stale:
            self._place(name).unlink(missing_ok=True)
        if existing is None:  # So that the same command can finish what a killed one began.
            self._put_manifest(manifest | {"parameters": {}})
        for file in [*staged, *weights]:
            place = self._place(file.relative_to(self.staging))
            place.parent.mkdir(exist_ok=True)
            file.replace(place)
        self._put_manifest(manifest | {"checksums": dict(sorted(checksums.items()))})
        if edited:
            notice(f"Kept your edits to {', '.join(edited)}. --overwrite replaces them.")

    def _values(self, name: str) -> Mapping[str, Json]:
        return self.folder.settings(name).values

    def _manifest(self) -> JsonObject | None:
        with contextlib.suppress(CheckpointError):
            return dict(self._values(MANIFEST)) or None
        return None

    def _checksums(self) -> Mapping[str, Json]:
        return self.folder.settings(MANIFEST).section("checksums").values if self.existing else {}

    def _place(self, name: str | Path) -> Path:
        if (place := self.path / name).parent != self.path and place.parent.is_symlink():
            place.parent.unlink()  # Never write or remove files through a link.
        return place

    def _remove_weights(self, manifest: JsonObject | None) -> None:
        if manifest is not None:
            self._put_manifest(manifest | {"parameters": {}})
        for file in self.path.iterdir():
            if WEIGHT_FILE.fullmatch(file.name):
                file.unlink()

    def _put_manifest(self, manifest: JsonObject) -> None:
        self._stage(MANIFEST, shareable.as_json(manifest)).replace(self.path / MANIFEST)

    def _stage(self, name: str, data: bytes) -> Path:
        (file := self.staging / name).parent.mkdir(exist_ok=True)
        file.write_bytes(data)
        self._finish(file)
        return file

    def _finish(self, file: Path) -> None:
        """Flush a staged file, and limit its mode to `mode_mask` and to that of the old file."""
        native.flush_to_disk(file)
        mode = file.stat().st_mode
        with contextlib.suppress(FileNotFoundError):
            mode &= (self.path / file.relative_to(self.staging)).stat().st_mode | 0o700
        if (mode := mode & self.mode_mask) != file.stat().st_mode & 0o777:
            with contextlib.suppress(PermissionError):  # FAT and some network drives have no modes.
                file.chmod(mode)


@contextlib.contextmanager
def output_folder(path: Path, source: Path, overwrite: bool) -> Iterator[OutputFolder]:
    """Create and lock an output folder. A new one that is left empty is removed again."""
    output, is_new = OutputFolder(path, overwrite), not os.path.lexists(path)
    if os.path.realpath(path) == os.path.realpath(source):
        raise RequestError(f"{path} is the model's own folder. Give -o another one.")
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        with cache.file_lock(path / _LOCK, f"writing {path}"):
            try:
                shutil.rmtree(output.staging, ignore_errors=True)
                output.staging.mkdir(cache.PRIVATE)
                yield output
            finally:
                shutil.rmtree(output.staging, ignore_errors=True)
                with contextlib.suppress(OSError):
                    (path / _LOCK).unlink()
                    if is_new:
                        path.rmdir()  # Fails unless it is empty.


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` into an error that names `path`."""
    try:
        yield
    except OSError as error:
        cause = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise ModelbayError(
            f"Cannot write {path}: {cause or error}. Make room there, or choose another place."
        ) from error
