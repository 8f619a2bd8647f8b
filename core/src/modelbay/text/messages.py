"""Validates chat messages as clients send them, and converts them to the form for templates."""

import contextlib
import json
from collections.abc import Mapping
from typing import NamedTuple

from modelbay.errors import RequestError
from modelbay.json_types import Json, JsonObject
from modelbay.plugin import Message

MAX_MESSAGES = 1 << 16
_THINKING = ("reasoning_content", "reasoning", "thinking")
_DETAILS = {"auto": "auto", "low": "low", "high": "high", "original": "high"}


class MessagePicture(NamedTuple):
    """A picture as a message gives it, before it is fetched or decoded."""

    source: object
    """A URL, a path, bytes or an image."""
    detail: str


def check_text(text: object, what: str) -> str:
    """Return `text` if it is a string of valid Unicode. `what` names it in the error."""
    if isinstance(text, str) and text.isascii():
        return text
    if not isinstance(text, str):
        raise RequestError(f"{what} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{what} is not valid Unicode: it has half a character at offset {error.start}."
        ) from error
    return text


def read_messages(messages: object) -> tuple[list[Message], list[MessagePicture]]:
    """The messages as `modelbay.plugin.Message` describes them, and their pictures in order."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a list such as [{"role": "user", "content": "Hi"}].')
    if len(messages) > MAX_MESSAGES:
        raise RequestError(
            f"A chat may have up to {MAX_MESSAGES:,} messages. Leave out the oldest.",
            param="messages",
            code="context_length_exceeded",
        )
    pictures: list[MessagePicture] = []
    return [_message(m, f"messages[{i}]", pictures) for i, m in enumerate(messages)], pictures


def _message(given: Json, where: str, pictures: list[MessagePicture]) -> Message:
    if hasattr(given, "model_dump"):  # A reply's message, appended to the chat as it is.
        given = given.model_dump()
    if not isinstance(given, Mapping):
        raise RequestError(f"{where} must be an object with a role and a content.")
    message = {key: value for key, value in given.items() if value is not None}
    role = check_text(message.get("role"), f"{where}.role")
    message["role"] = {"developer": "system", "function": "tool"}.get(role, role)
    if "function_call" in message:  # OpenAI's older form.
        message.setdefault("tool_calls", [{"function": message.pop("function_call")}])
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls") for call in calls]
    content = message.get("content", "" if role in ("assistant", "tool", "function") else None)
    thoughts = [message[key] for key in _THINKING if isinstance(message.get(key), str)][:1]
    if isinstance(content, list | tuple):
        parts = [_part(part, f"{where}.content[{i}]", pictures) for i, part in enumerate(content)]
        thoughts += [part["thinking"] for part in parts if part["type"] == "thinking"]
        parts = [part for part in parts if part["type"] != "thinking"]
        only_text = all(part["type"] == "text" for part in parts)
        message["content"] = "\n".join(part["text"] for part in parts) if only_text else parts
    else:
        message["content"] = check_text(content, f"{where}.content")
    message.pop("reasoning_content", None)
    if thinking := "\n".join(filter(None, thoughts)):
        message["reasoning_content"] = check_text(thinking, f"The thinking of {where}")
    return message


def _part(part: Json, where: str, pictures: list[MessagePicture]) -> JsonObject:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text} | str(text):
            return {"type": "text", "text": check_text(text, f"{where}.text")}
        case {"type": "thinking", "thinking": text}:
            return {"type": "thinking", "thinking": check_text(text, f"{where}.thinking")}
        case (
            {"type": "image_url", "image_url": {"url": picture}}
            | {"type": "image_url", "image_url": picture}
            | {"type": "image", "image": picture}
        ):
            address = part.get("image_url")
            detail = (address if isinstance(address, Mapping) else part).get("detail") or "auto"
            if not isinstance(detail, str) or detail not in _DETAILS:
                raise RequestError(f"The detail of {where} must be auto, low or high.")
            pictures.append(MessagePicture(picture, _DETAILS[detail]))
            return {"type": "image"}
    raise RequestError(f'{where} must be a part of the type "text" or "image_url".')


def _tool_call(call: Json, where: str) -> JsonObject:
    match call:
        case {"function": {"name": str(name), **rest}}:
            function = {"name": name, "arguments": _arguments(rest.get("arguments"), where)}
            return {"type": "function", **call, "function": function}
    raise RequestError(f"Each of {where} needs a function with a name.")


def _arguments(given: object, where: str) -> Mapping[str, Json]:
    """A tool call's arguments as an object. Invalid JSON is wrapped rather than refused.

    An agent sends back whatever the model wrote, so a refusal would end its conversation for good.
    """
    if not isinstance(given, str | Mapping | None):
        raise RequestError(f"The arguments in {where} must be a string of JSON, or an object.")
    if not isinstance(given, str):
        return given or {}
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(given.strip() or "{}")
        json.dumps(parsed, ensure_ascii=False).encode()  # This fails on a lone surrogate.
        if isinstance(parsed, dict | None):
            return parsed or {}
    return {"INVALID_JSON": given}
