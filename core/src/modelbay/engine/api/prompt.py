"""A chat to the tokens that the model sees."""

import time
from collections.abc import Sequence
from typing import Any

from modelbay.engine.batching.sequence import Picture
from modelbay.engine.model import LoadedModel
from modelbay.errors import RequestError
from modelbay.plugin import Message, PictureSlot, Tool
from modelbay.registry.guard import fault

MAX_PICTURES = 64
_ROLES = ("system", "user", "assistant", "tool")
_MARK = "is_this_role_shown"


def chat_prompt(
    model: LoadedModel,
    messages: Sequence[Message],
    sources: list[Any],
    tools: Sequence[Tool] | None,
    opening: str,
) -> tuple[list[int], list[Picture]]:
    """`sources` are the pictures as they were given. `opening` begins the reply."""
    if sources:
        model.check_takes_pictures()
    if len(sources) > MAX_PICTURES:
        raise RequestError(f"A chat may hold up to {MAX_PICTURES} pictures.", param="messages")
    _check_roles(model, messages, tools)
    parts = model.tokenizer._encode_parts([*model.tokenizer._render(messages, tools), opening])
    model.check_ids([part for part in parts if isinstance(part, int)], "messages")
    slots = sorted(part.index for part in parts if isinstance(part, PictureSlot))
    if slots != list(range(len(sources))):
        raise RequestError(
            f"The chat has {len(sources)} pictures, but its prompt has places for {len(slots)}. "
            "Give pictures in a user's message, and keep the model's picture tags out of the text.",
            param="messages",
        )
    tokens: list[int] = []
    pictures: list[Picture] = []
    start = time.monotonic()
    for part in parts:
        if isinstance(part, int):
            tokens.append(part)
            continue
        pictures.append(_prepare(model, sources[part.index], part.index, start))
        tokens += pictures[-1].tokens()
        model.check_length(len(tokens), "messages", reply=True)  # Before more are decoded.
    model.check_length(len(tokens), "messages", reply=True)
    return tokens, pictures


def _check_roles(
    model: LoadedModel, messages: Sequence[Message], tools: Sequence[Tool] | None
) -> None:
    """Some formats have roles of their own, but many templates just skip one that is not."""
    for role in {message["role"] for message in messages} - set(_ROLES):
        marked = [{**m, "content": _MARK} if m["role"] == role else m for m in messages]
        if _MARK not in model.tokenizer._as_text(model.tokenizer._render(marked, tools)):
            raise RequestError(
                f"This model's chat format has no role {role!r:.40}. Use {', '.join(_ROLES)}.",
                param="messages",
            )


def _prepare(model: LoadedModel, given: Any, index: int, start: float) -> Picture:
    from modelbay.engine.api.pictures import read_picture

    image = read_picture(given, f"Picture {index + 1}", model.options.picture_sources, start)
    source = model.source
    made = source.family.preprocess_image(source.config, source.folder, image)
    if made is None:
        raise fault(
            source.family.plugin, "preprocess_image", "its model takes pictures, but it gave None"
        )
    return Picture(made.arrays, int(made.tokens))
