"""The text that `run` gets on standard input."""

import io
import sys

from modelbay.checkpoint.files import decode_text
from modelbay.errors import RequestError
from modelbay.progress import notice
from modelbay.system import native

MAX_BYTES = 64 << 20
_PATIENCE_SECONDS = 2


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def read_input() -> str:
    data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_BYTES:
        raise RequestError(f"Standard input is longer than {MAX_BYTES >> 20} MiB. Shorten it.")
    return decode_text(data, "Standard input").removesuffix("\n")


def read_document() -> str:
    """The text that is piped in beside a prompt argument, if any. A caller may leave standard input
    open without ever writing to it, so that case must not hang."""
    if not is_piped():
        return ""
    try:
        descriptor = sys.stdin.fileno()
    except io.UnsupportedOperation:
        return read_input()
    if not native.has_input(descriptor, _PATIENCE_SECONDS):
        if native.held_open_by_caller(descriptor):
            notice(
                "Nothing came on standard input, so only the prompt is used. To be waited for, "
                "send the prompt there too."
            )
            return ""
        notice("Waiting for standard input. If there is none, run with </dev/null.")
    return read_input()
