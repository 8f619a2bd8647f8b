"""Reads and parses a request's body, within limits on size, speed and nesting."""

import asyncio
import itertools
import json
import re
import time
from typing import NoReturn

from fastapi import Request

from modelbay.json_types import JsonObject
from modelbay.server.connections import PATIENCE_SECONDS
from modelbay.server.failure import HttpError
from modelbay.server.memory import Claim

MAX_BODY_MIB = 64
MAX_TEXT_MIB = 8
"""The limit on a body without its pictures. Text costs far more to parse and tokenize."""
MAX_DEPTH = 64
MAX_CONTAINERS = 200_000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_SLOWEST_BYTES_PER_SECOND = 16 << 10
_PICTURE = re.compile(  # As OpenAI, Anthropic and Ollama write them.
    rb'"(?:url|image_url|image)"\s*:\s*"data:[^"]*'
    rb'|"data"\s*:\s*"[^" ]*'
    rb'|"images"\s*:\s*\[(?:\s*+"[^"]*+"\s*+,?){1,64}'
)


async def read_body(request: Request, claim: Claim) -> bytearray:
    """Read the whole body, charging it to `claim`. A client that sends too slowly gets 408."""
    # Content-Length is checked but not claimed, or a client could hold memory without sending.
    check_size(stated := int(request.headers.get("content-length", 0)))
    claim.check(stated)
    body, more, began = bytearray(), True, time.monotonic()
    while more:
        ahead = began + len(body) / _SLOWEST_BYTES_PER_SECOND - time.monotonic()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS + min(ahead, 0)):
                message = await request.receive()
        except TimeoutError:
            reason = (
                f"The request paused for {PATIENCE_SECONDS} seconds, or came at under "
                f"{_SLOWEST_BYTES_PER_SECOND >> 10} KiB a second. Send it again."
            )
            raise HttpError(408, reason) from None
        if message["type"] == "http.disconnect":
            raise HttpError(499, "The client has gone.")
        body += message.get("body", b"")
        more = message.get("more_body", False)
        check_size(len(body))
        claim.resize(len(body))
    return body


def check_size(size: int) -> None:
    if size > MAX_BODY_MIB << 20:
        raise HttpError(
            413,
            f"The request is larger than {MAX_BODY_MIB} MiB. Send fewer or smaller pictures.",
            "request_too_large",
        )


def check_text_size(*parts: bytes | bytearray) -> None:
    if (size := sum(map(len, parts))) <= MAX_TEXT_MIB << 20:
        return
    pictures = sum(m.end() - m.start() for part in parts for m in _PICTURE.finditer(part))
    if size - pictures > MAX_TEXT_MIB << 20:
        raise HttpError(
            413,
            f"Pictures aside, the request is larger than {MAX_TEXT_MIB} MiB. Split or shorten it.",
            "request_too_large",
        )


def parse_body(body: bytes | bytearray) -> JsonObject:
    check_text_size(body)
    _check_structure(body)
    try:
        values = json.loads(body.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except ValueError as error:
        raise HttpError(400, f"The request is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise HttpError(400, "The request must be a JSON object.")
    return values


def _check_structure(body: bytes | bytearray) -> None:
    """Limit the number and depth of arrays and objects before parsing, since building millions of
    lists would stall every stream for seconds."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(bytes(marks).split(b'"')[::2])  # Only the brackets outside strings.
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise HttpError(
            413,
            f"The request has more than {MAX_CONTAINERS:,} arrays and objects. Split it.",
            "request_too_large",
        )
    depths = itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if max(depths, default=0) > MAX_DEPTH:
        raise HttpError(400, f"The request is nested more than {MAX_DEPTH} deep. Flatten it.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
