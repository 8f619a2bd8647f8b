"""A folder that the user named for a converted model. No file there is replaced unasked."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelbay.checkpoint.converted import MANIFEST, SHAPES, TEMPLATE, WEIGHT_FILE
from modelbay.checkpoint.folder import CHAT_CONFIG, SMALL_FILES, Folder
from modelbay.errors import CheckpointError, ModelbayError, RequestError
from modelbay.progress import notice

_STAGING = ".modelbay-partial"


class Output:
    """Files are written to `staging`, and take their places in `commit`, the manifest last."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.staging, self._overwrite = path, path / _STAGING, overwrite
        self.kept: dict[str, Any] | None = None
        """The manifest that is there, if it is this model's."""

    def claim(self, quantization: str, origin: dict[str, str]) -> None:
        """`origin` holds digests of the checkpoint; one that either side lacks is not compared."""
        manifest = self._manifest()
        theirs = manifest.get("origin") if manifest else None
        if manifest is None or not isinstance(theirs, dict):
            others = sorted(e.name for e in self.path.iterdir() if not e.name.startswith("."))
            holds = others and f"other files, such as {others[0]}"
        elif any(theirs.get(part, digest) != digest for part, digest in origin.items()):
            holds = "a model that was converted from another checkpoint"
        elif manifest.get("quantization") != quantization:
            holds = f"this model in {manifest.get('quantization')}, not in {quantization}"
        else:
            holds, self.kept = "", manifest
        if holds and not self._overwrite:
            raise RequestError(
                f"{self.path} holds {holds}. Choose another folder, or add --overwrite."
            )

    def write_json(self, name: str, values: Any) -> None:
        (self.staging / name).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")

    def commit(self, manifest: dict[str, Any], *, new_weights: bool) -> None:
        """At every moment the manifest lists whole weights or none."""
        files = sorted(file for file in self.staging.rglob("*") if file.is_file())
        for file in files:
            _sync(file)
        if new_weights or self.kept is None:
            self._put_manifest(manifest | {"parameters": {}})
            for file in self.path.iterdir():
                if WEIGHT_FILE.fullmatch(file.name):
                    file.unlink()
        if self.kept is None:  # Another model's template or tokenizer would change the replies.
            for name in (*SMALL_FILES, CHAT_CONFIG, SHAPES, TEMPLATE):
                (self.path / name).unlink(missing_ok=True)
        for file in files:
            place = self.path / file.relative_to(self.staging)
            place.parent.mkdir(exist_ok=True)
            file.replace(place)
        if new_weights:
            self._put_manifest(manifest)

    def _manifest(self) -> dict[str, Any] | None:
        with contextlib.suppress(CheckpointError):
            return dict(Folder(self.path).settings(MANIFEST).values) or None
        return None

    def _put_manifest(self, manifest: dict[str, Any]) -> None:
        self.write_json(MANIFEST, manifest)
        _sync(self.staging / MANIFEST)
        (self.staging / MANIFEST).replace(self.path / MANIFEST)


@contextlib.contextmanager
def output_folder(path: Path, source: Path, overwrite: bool) -> Iterator[Output]:
    """Locked against other processes. A folder that is left empty is removed again."""
    output, is_new = Output(path, overwrite), not os.path.lexists(path)
    if os.path.realpath(path) == os.path.realpath(source):
        raise RequestError(f"{path} is the model's own folder. Give -o another one.")
    with contextlib.ExitStack() as undo, writing(path):
        path.mkdir(parents=True, exist_ok=True)
        undo.callback(os.close, lock := os.open(path, os.O_RDONLY))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            notice(f"Waiting for another modelbay process that is writing {path}...")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        shutil.rmtree(output.staging, ignore_errors=True)
        output.staging.mkdir(parents=True)
        try:
            yield output
        finally:
            shutil.rmtree(output.staging, ignore_errors=True)
            if is_new and not any(path.iterdir()):
                path.rmdir()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise ModelbayError(
            f"Cannot write {path}: {cause or error}. Make room there, or choose another place."
        ) from error


def _sync(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
