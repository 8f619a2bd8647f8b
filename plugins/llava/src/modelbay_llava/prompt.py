"""A chat with pictures, as transformers' LLaVA processor encodes it."""

import itertools
from collections.abc import Sequence

from modelbay.plugin import (
    ChatTemplate,
    Message,
    PictureSlot,
    Prompt,
    RequestError,
    Tool,
    Vocabulary,
)

TAG = "<image>"


class Renderer:
    """Renders a chat with the template, and replaces each `<image>` with a picture slot."""

    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate | None) -> None:
        self._vocabulary, self._template = vocabulary, template or _vicuna
        # The published template needs content as a list of parts, and drops a plain string. A text
        # model's template takes only strings.
        self._adapt = _as_parts if _places_pictures(self._template) else _as_text

    def __call__(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> Prompt:
        text = self._template([*map(self._adapt, messages)], tools)
        slots = map(PictureSlot, itertools.count())
        if (tag := self._vocabulary.token_id(TAG)) is not None:
            ids = self._vocabulary.encode(text, add_special_tokens=True)
            return [next(slots) if token == tag else token for token in ids]
        first, *others = text.split(TAG)
        after = (part for piece in others for part in (next(slots), piece))
        return [*self._vocabulary.encode(first, add_special_tokens=True), *after]


def _places_pictures(template: ChatTemplate) -> bool:
    try:
        return TAG in template([{"role": "user", "content": [{"type": "image"}]}], None)
    except RequestError:
        return False


def _as_parts(message: Message) -> Message:
    if isinstance(message["content"], str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def _as_text(message: Message) -> Message:
    texts = (part.get("text", f"{TAG}\n") for part in _as_parts(message)["content"])
    return {**message, "content": "".join(texts)}


def _vicuna(messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
    """A fallback for early revisions, which have no template. Pictures precede a message's text."""
    text = ""
    for message in messages:
        parts = message["content"]
        text += "" if message["role"] == "system" else f"{message['role'].upper()}: "
        text += "".join(f"{TAG}\n" for part in parts if part["type"] == "image")
        text += "".join(f"{part['text']} " for part in parts if part["type"] == "text")
    return text + "ASSISTANT:"
