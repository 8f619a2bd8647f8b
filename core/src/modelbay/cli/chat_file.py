"""The file format of a saved chat. The chat page exports and imports the same JSON."""

import base64
import io
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import attrs
from PIL import Image

from modelbay.errors import RequestError
from modelbay.paths import user_path
from modelbay.plugin import Message

FORMAT, VERSION = "modelbay-chat", 1
_MOST_PNG_PIXELS = 2_000_000
"""A larger picture is saved as JPEG, since a photo as PNG may be too large to send again."""


@attrs.define
class Turn:
    """A user message and its reply. A picture is an image or a data URI."""

    text: str
    pictures: list[Image.Image | str] = attrs.field(factory=list)
    answer: str = ""
    thinking: str = ""
    details: object = None
    """What the chat page noted about the reply. It is only passed on."""

    def reply(self) -> Message:
        thinking = {"reasoning_content": self.thinking} if self.thinking else {}
        return {"role": "assistant", "content": self.answer, **thinking}


@attrs.define
class SavedChat:
    model: str = ""
    system: str | None = None
    settings: dict[str, object] = attrs.field(factory=dict)
    turns: list[Turn] = attrs.field(factory=list)
    title: str | None = None


class ChatFile:
    """A chat's file. Writes are atomic, and replace only content that this object read or wrote."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.path = Path(os.path.realpath(user_path(name)))
        self._content: bytes | None = None

    def read(self) -> SavedChat:
        try:
            if self.path.exists() and not self.path.is_file():
                raise RequestError(f"{self.name} is not a file. Name a saved chat.")
            content = self.path.read_bytes()
            values = json.loads(content)
            json.dumps(values, ensure_ascii=False).encode()  # Fails on a lone surrogate.
        except OSError as error:
            raise RequestError(
                f"Cannot read {self.name}: {error.strerror}. Check the path."
            ) from error
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f"{self.name} is not valid JSON ({error}). Correct it, or name another saved chat."
            ) from error
        chat = _from_json(values, self.name)
        self._content = content
        return chat

    def write(self, chat: SavedChat) -> None:
        text = json.dumps(_to_json(chat), indent=2, ensure_ascii=False) + "\n"
        content = text.encode(errors="replace")
        try:
            # mkstemp makes the file private to its owner, and the saved chat keeps that mode.
            descriptor, staged = tempfile.mkstemp(".partial", ".chat-", self.path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(descriptor)
                self._check_replaceable()
                os.replace(staged, self.path)
            finally:
                Path(staged).unlink(missing_ok=True)
        except OSError as error:
            raise self._not_saved(f"cannot be written ({error.strerror})") from error
        self._content = content

    def _check_replaceable(self) -> None:
        if not self.path.exists():
            return
        if self._content is None:
            raise self._not_saved("exists already")
        if self.path.read_bytes() != self._content:
            raise self._not_saved("was changed by another program")

    def _not_saved(self, reason: str) -> RequestError:
        return RequestError(
            f"The chat is not saved: {self.name} {reason}. /save it to another file."
        )


def _to_json(chat: SavedChat) -> dict[str, object]:
    messages: list[Message] = []
    if chat.system is not None:
        messages.append({"role": "system", "content": chat.system})
    for turn in chat.turns:
        turn.pictures = [_data_uri(picture) for picture in turn.pictures]  # Each is encoded once.
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in turn.pictures]
        messages.append({"role": "user", "content": [*parts, {"type": "text", "text": turn.text}]})
        messages.append({**turn.reply(), **({"details": turn.details} if turn.details else {})})
    return {
        "format": FORMAT,
        "version": VERSION,
        **({"title": chat.title} if chat.title else {}),
        "model": chat.model,
        "settings": {name: value for name, value in chat.settings.items() if value is not None},
        "messages": messages,
    }


def _data_uri(picture: Image.Image | str) -> str:
    if isinstance(picture, str):
        return picture
    kind = "png" if picture.width * picture.height <= _MOST_PNG_PIXELS else "jpeg"
    picture.save(buffer := io.BytesIO(), kind, quality=95)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _from_json(values: object, name: str) -> SavedChat:
    if not isinstance(values, dict) or values.get("format") != FORMAT:
        raise RequestError(
            f"{name} is not a chat that modelbay saved. Name a file from /save or Export."
        )
    if values.get("version") != VERSION:
        raise RequestError(f"{name} is from a newer modelbay. Upgrade to resume it.")
    settings, messages = values.get("settings", {}), values.get("messages")
    if not (isinstance(settings, dict) and isinstance(messages, list)):
        raise RequestError(f"{name} is damaged: it lacks its settings or messages. Correct it.")
    title = values.get("title")
    chat = SavedChat(
        str(values.get("model") or ""), None, settings, [], str(title) if title else None
    )
    previous = None
    for number, message in enumerate(messages, 1):
        try:
            previous = _add_message(chat, message, previous)
        except ValueError as error:
            raise RequestError(
                f"{name} is damaged: message {number} {error}. Correct it."
            ) from None
    return chat


def _add_message(chat: SavedChat, message: object, previous_role: str | None) -> str:
    """Add a saved message to `chat`, and return its role. A user message without a reply gets an
    empty one, as after Ctrl-C."""
    if not isinstance(message, Mapping):
        raise ValueError("is no object")
    role, (text, pictures) = message.get("role"), _read_content(message.get("content"))
    if role == "user":
        chat.turns.append(Turn(text, [*pictures]))
    elif role == "assistant" and previous_role == "user":
        turn, thinking = chat.turns[-1], message.get("reasoning_content")
        turn.answer, turn.details = text, message.get("details")
        turn.thinking = thinking if isinstance(thinking, str) else ""
    elif role == "system" and previous_role is None:
        chat.system = text
    else:
        raise ValueError(f"cannot have the role {role!r:.40} there")
    return str(role)


def _read_content(content: object) -> tuple[str, list[str]]:
    """A message's text and pictures. Pictures must be data URIs, so that a stranger's file cannot
    make us read a path or fetch a URL."""
    texts, pictures = [], []
    for part in content if isinstance(content, list) else [{"text": content}]:
        match part:
            case {"text": str(text)}:
                texts.append(text)
            case {"image_url": {"url": str(url)}} if url.startswith("data:image/"):
                pictures.append(url)
            case _:
                raise ValueError("holds what is neither text nor a picture's data URI")
    return "\n".join(texts), pictures
