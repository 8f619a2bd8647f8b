"""A batch's output file. It is also the record of what is done, so a killed run needs nothing else
to resume.

A result's `id` consists of a hash of the model and its flags, and the key of its input line.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Self

from modelbay.batch.lines import Line
from modelbay.errors import ModelbayError, RequestError
from modelbay.paths import user_path
from modelbay.server.failure import HttpError
from modelbay.system import native

_PREFIX = "batch_req_"
_START = f'{{"id": "{_PREFIX}'.encode()
_WAY_OUT = "Choose another -o, or add --overwrite to start afresh."


class Results:
    """The locked output file. Results are appended as they finish, and put in order at the end."""

    def __init__(self, name: str, settings: object) -> None:
        """`settings` is JSON data of everything but the input that the replies depend on."""
        self._name, self._path = name, Path(os.path.realpath(user_path(name)))
        self._run = _PREFIX + hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
        self._places: dict[str, tuple[int, int]] = {}
        """The offset and size of each valid result in the file, by its line's key."""
        if self._path.exists() and not self._path.is_file():
            raise RequestError(f"{name} is not a regular file. Give -o a file's name.")
        self._is_new = not self._path.exists()
        self._file = self._open(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError), self._file:  # A full disk has been reported already.
            if self._is_new and not self._places:
                self._path.unlink()

    def __contains__(self, line: Line) -> bool:
        return line.key in self._places

    def __len__(self) -> int:
        return len(self._places)

    def resume(self, keys: Collection[str]) -> None:
        """Count an earlier run's replies as done. Its errors are tried again."""
        start = self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if key := self._read(text, f"Line {number} of {self._name}"):
                if key not in keys:
                    raise RequestError(
                        f"Line {number} of {self._name} answers a request that the input no longer "
                        f"has. Delete that line to go on. {_WAY_OUT}"
                    )
                if not text.endswith(b"\n"):  # The last line, as some editors save it.
                    text += b"\n"
                    os.write(self._file.fileno(), b"\n")
                self._places[key] = start, len(text)
            start += len(text)

    def add(self, line: Line, outcome: bytes | HttpError | None) -> None:
        """Append a result. `outcome` is the reply or its error, or `None` for an invalid line."""
        response, error = None, {"code": "invalid_line", "message": line.fault}
        if outcome is not None:
            failure = outcome if isinstance(outcome, HttpError) else None
            body = json.loads(outcome.body() if isinstance(outcome, HttpError) else outcome)
            status = failure.status if failure else 200
            response = {"status_code": status, "request_id": line.key, "body": body}
            error = {"code": failure.reason, "message": str(failure)} if failure else {}
        result = {"id": self._run + line.key, "custom_id": line.custom_id, "response": response}
        text = json.dumps(result | {"error": error or None}).encode() + b"\n"
        with self._writing():
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(text)
            self._file.flush()
        self._places[line.key] = start, len(text)

    def arrange(self, keys: Iterable[str]) -> None:
        """Leave in the file only these lines' results, in this order."""
        wanted = {key: self._places[key] for key in keys if key in self._places}
        end, places = 0, {}
        for key, (_, size) in wanted.items():
            places[key], end = (end, size), end + size
        if places != wanted or end != self._file.seek(0, os.SEEK_END):
            self._keep_only(wanted.values())
        self._places = places

    def _keep_only(self, places: Iterable[tuple[int, int]]) -> None:
        partial = self._path.with_name(f".{self._path.name}.partial")
        with self._writing(), contextlib.ExitStack() as on_failure:
            partial.unlink(missing_ok=True)
            copy = on_failure.enter_context(self._open(partial))
            on_failure.callback(partial.unlink)
            shutil.copymode(self._path, partial)
            for start, size in places:
                self._file.seek(start)
                copy.write(self._file.read(size))
            copy.flush()
            os.fsync(copy.fileno())
            if not native.REPLACES_OPEN_FILES:
                # Dropping the locks is safe here: a file that another run opens is not replaced.
                copy.close()
                self._file.close()
            partial.replace(self._path)
            on_failure.pop_all()
        self._file.close()
        self._file = self._open(self._path) if copy.closed else copy

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelbayError(
                f"Cannot write {self._name}: {error.strerror}. Mend that, and run it again."
            ) from error

    def _open(self, path: Path) -> IO[bytes]:
        with self._writing():
            file = path.open("a+b")
        if not (native.try_lock(file) and os.path.samestat(os.fstat(file.fileno()), path.stat())):
            file.close()
            raise RequestError(
                f"Another batch is writing {self._name}. Wait, or choose another -o."
            )
        return file

    def _read(self, text: bytes, place: str) -> str | None:
        """The line key of a successful result; `None` for an error, a blank or a cut-off line."""
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(text):
                case {"id": str(id), "error": error} if id.startswith(self._run):
                    return None if error else id.removeprefix(self._run)
                case {"id": str(id)} if id.startswith(_PREFIX):
                    raise RequestError(
                        f"{place} is from another model or other flags. Give those to go on. "
                        f"{_WAY_OUT}"
                    )
        cut_off = not text.endswith(b"\n") and _START.startswith(text[: len(_START)])
        if cut_off or not text.strip():
            return None
        raise RequestError(f"{place} is no result of a batch. {_WAY_OUT}")
