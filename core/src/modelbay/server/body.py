"""A request's body, read within limits before any model sees it."""

import asyncio
import json
import re
from typing import Any, NoReturn

from fastapi import Request

from modelbay.server.failure import HttpError

MAX_BODY_MIB = 64
MAX_TEXT_MIB = 8
"""Of the body without its pictures. Text costs far more to parse and tokenize than they do."""
MAX_DEPTH = 64
_PATIENCE_SECONDS = 60
_PICTURE = re.compile(rb'"(?:url|image_url|image)"\s*:\s*"data:[^"]*')


async def read_body(request: Request) -> bytes:
    too_large = HttpError(
        413,
        f"The request is larger than {MAX_BODY_MIB} MiB. Send fewer or smaller pictures.",
        "request_too_large",
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_MIB << 20:
        raise too_large
    body, more = bytearray(), True
    while more:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                message = await request.receive()
        except TimeoutError:
            reason = f"No more of the request came for {_PATIENCE_SECONDS} seconds. Send it again."
            raise HttpError(408, reason) from None
        if message["type"] == "http.disconnect":
            raise HttpError(499, "The client has gone.")
        body += message.get("body", b"")
        more = message.get("more_body", False)
        if len(body) > MAX_BODY_MIB << 20:
            raise too_large
    return bytes(body)


def parse_body(body: bytes) -> dict[str, Any]:
    pictures = sum(match.end() - match.start() for match in _PICTURE.finditer(body))
    if len(body) - pictures > MAX_TEXT_MIB << 20:
        raise HttpError(
            413,
            f"Pictures aside, the request is larger than {MAX_TEXT_MIB} MiB. Split or shorten it.",
            "request_too_large",
        )
    too_deep = HttpError(400, f"The request is nested more than {MAX_DEPTH} deep. Flatten it.")
    try:
        values = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HttpError(400, f"The request is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise HttpError(400, "The request must be a JSON object.")
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH):
        inside = (item.values() if type(item) is dict else item for item in level)
        if not (level := [v for items in inside for v in items if type(v) in (dict, list)]):
            return values
    raise too_deep


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
