"""The server's log: Python's `logging`, written to stderr as text or as JSON."""

import contextlib
import datetime
import json
import logging
import os
import queue
import re
import threading
from collections.abc import Iterator

from modelbay import progress
from modelbay.server.failure import bare_traceback, origin

log = logging.getLogger("modelbay.server")
"""`extra={"fields": {...}}` adds named values to a line. Text from a client must go only there,
since fields are quoted and the message is not."""

_NEEDS_NO_QUOTES = re.compile(r"[\w.:/@+-]+", re.ASCII)
_MOST_WAITING_LINES = 10_000


class _Formatter(logging.Formatter):
    as_json = with_tracebacks = False

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        time = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        message, fields = record.getMessage().strip(), dict(getattr(record, "fields", {}))
        if error := record.exc_info and record.exc_info[1]:
            fields |= {"detail": origin(error), "trace": bare_traceback(error)}
        if not self.with_tracebacks:
            fields.pop("trace", None)
        fields = {name: value for name, value in fields.items() if value is not None}
        if self.as_json:
            head = {"time": time, "level": record.levelname.lower(), "message": message}
            return json.dumps(head | fields)
        trace = fields.pop("trace", "")
        pairs = (f"{name}={_quoted(value)}" for name, value in fields.items())
        line = " ".join([time, record.levelname, message, *pairs])
        return "\n  ".join([*line.splitlines(), *trace.splitlines()])  # Only entries start a line.


def _quoted(value: object) -> str:
    if isinstance(value, str) and _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    return json.dumps(value)


class _Stderr(logging.Handler):
    """Writes from a thread, and drops lines when that falls far behind: a pipe that nobody reads,
    or a full disk, must not stop the server."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="modelbay-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MOST_WAITING_LINES:
            self._dropped += 1
            return
        if dropped := self._dropped:
            self._dropped = 0
            log.warning("%d lines were dropped, because the log was not read.", dropped)
        self._lines.put(self.format(record))

    def close(self) -> None:
        self._lines.put(None)
        self._writer.join(1)
        super().close()

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            # Not through sys.stderr, whose lock a blocked thread would hold at the exit.
            data = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


_formatter = _Formatter()


def configure(log_format: str, debug: bool) -> None:
    _formatter.as_json, _formatter.with_tracebacks = log_format == "json", debug
    log.setLevel(logging.DEBUG if debug else logging.INFO)


@contextlib.contextmanager
def to_stderr(log_format: str, debug: bool) -> Iterator[None]:
    """Within the block, notices, warnings and the libraries' logs all go to the server's log."""
    configure(log_format, debug)
    handler = _Stderr()
    handler.setFormatter(_formatter)
    logging.root.addHandler(handler)
    logging.captureWarnings(True)
    progress.on_notice = log.info
    try:
        yield
    finally:
        progress.on_notice = None
        logging.captureWarnings(False)
        logging.root.removeHandler(handler)
        handler.close()
