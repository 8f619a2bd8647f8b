"""Errors in OpenAI's format, and descriptions of them that are safe to log."""

import json
import os
import re
import traceback
from collections.abc import Iterator
from typing import Self

from modelbay.errors import ModelbayError, RequestError, describe
from modelbay.json_types import JsonObject
from modelbay.server.wire import as_json

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "2"},
}
_REASONS = {
    400: "invalid_request",
    403: "foreign_origin",
    404: "no_route",
    405: "wrong_method",
    408: "slow_client",
    499: "client_left",
    503: "stopping",
}
_FOLDERS = re.compile(r"""(?<![\w.:/#])~?/(?:[^\s/'"]+/)+""")


class HttpError(ModelbayError):
    """An error with an HTTP status.

    The message may quote the request, so only the client gets it. The log gets `reason`, `detail`
    and `trace`, which never quote it.
    """

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        detail: str | None = None,
        trace: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.detail, self.trace = detail, trace
        self.headers = _HEADERS.get(status, {})

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Convert any exception: a `RequestError` becomes status 400, and anything unknown 500."""
        if isinstance(error, cls):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), error.code, error.param)
        unexpected = f"{describe(error)}. This is a bug in modelbay; --debug shows where."
        message = str(error) if isinstance(error, ModelbayError) else unexpected
        return cls(500, message, detail=origin(error), trace=bare_traceback(error))

    @classmethod
    def unpack(cls, payload: bytes) -> Self:
        return cls(*json.loads(payload))

    @property
    def reason(self) -> str:
        return self.code or _REASONS.get(self.status, "server_error")

    def pack(self) -> bytes:
        """Serialize the error for a FAILURE frame."""
        return as_json([self.status, str(self), self.code, self.param, self.detail, self.trace])

    def reworded(self, message: str) -> Self:
        """A copy with another message, and without the Python traceback."""
        return type(self)(self.status, message, self.code, self.param, self.detail, self.trace)

    def body(self) -> bytes:
        return as_json({"error": self.as_dict()})

    def as_dict(self) -> JsonObject:
        ours = self.status >= 500
        kind = _TYPES.get(self.status, "server_error" if ours else "invalid_request_error")
        message = without_folders(str(self)) if ours else str(self)
        return {"message": message, "type": kind, "param": self.param, "code": self.code}


def without_folders(text: str) -> str:
    """Cut each absolute path in `text` down to its last component."""
    return _FOLDERS.sub("", text)


def origin(error: BaseException) -> str:
    """The type of the exception at the root of `error`, and where it was raised."""
    *_, root = _causes(error)
    frames = traceback.extract_tb(root.__traceback__)
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return type(root).__name__ + place


def bare_traceback(error: BaseException) -> str:
    """A traceback without the exceptions' messages."""
    parts = [
        f"Traceback:\n{''.join(traceback.format_tb(each.__traceback__))}{type(each).__name__}"
        for each in _causes(error)
    ]
    return "\n".join(reversed(parts))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(16):  # Bounded, since a chain of causes can be a cycle.
        if error is None:
            return
        yield error
        error = error.__cause__
