"""Errors as OpenAI's clients expect them."""

import json
import traceback
from typing import Self

from modelbay.errors import ModelbayError, RequestError, describe
from modelbay.progress import notice
from modelbay.server.wire import as_json

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "2"},
}


class HttpError(ModelbayError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = _HEADERS.get(status, {})

    @classmethod
    def of(cls, error: BaseException, debug: bool) -> Self:
        """Any exception. With `debug`, one that is not the client's fault shows its traceback."""
        if isinstance(error, cls):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), error.code, error.param)
        unexpected = f"{describe(error)}. This is a bug in modelbay; --debug shows where."
        failure = cls(500, str(error) if isinstance(error, ModelbayError) else unexpected)
        if debug:
            notice("".join(traceback.format_exception(error)))
        return failure

    @classmethod
    def unpack(cls, payload: bytes) -> Self:
        return cls(*json.loads(payload))

    def pack(self) -> bytes:
        return as_json([self.status, str(self), self.code, self.param])

    def body(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, kind)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return as_json({"error": error})
