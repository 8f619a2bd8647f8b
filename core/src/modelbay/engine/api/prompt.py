"""Turns a chat into its prompt: renders the template, tokenizes, and inserts the pictures."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import Self, cast

import attrs

from modelbay.engine.api.history import fit_history
from modelbay.engine.api.limits import prompt_limit
from modelbay.engine.api.rendering import TemplateOptions
from modelbay.engine.api.tools.describe import fit_tools
from modelbay.engine.batching.sequence import Picture
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.json_types import Json
from modelbay.plugin import Message, PictureSlot, Tool
from modelbay.registry.guard import fault
from modelbay.text.encoding import PromptLimit, encoding
from modelbay.text.folding import fold, without_system_messages
from modelbay.text.messages import MessagePicture, read_messages
from modelbay.text.tokenizer import Tokenizer
from modelbay.text.variables import template_variables

MAX_PICTURES = 64


@attrs.frozen
class Chat:
    """The messages of a request."""

    messages: Sequence[Message]
    pictures: list[MessagePicture]
    allow_control_tokens: bool = False
    rendering: TemplateOptions = attrs.field(factory=TemplateOptions)

    @classmethod
    def read(cls, fields: Fields) -> Self:
        messages, pictures = read_messages(fields.get("messages"))
        rendering = TemplateOptions.read(fields, messages)
        return cls(messages, pictures, fields.flag("allow_control_tokens"), rendering)

    @property
    def continued(self) -> str | None:
        """The text of the last message, if the reply is to continue it."""
        if not self.rendering.continues:
            return None
        content = self.messages[-1]["content"]
        return content if isinstance(content, str) else content[-1]["text"]

    def encode(
        self,
        tokenizer: Tokenizer,
        tools: Sequence[Tool] | None,
        limit: PromptLimit,
        opening: str = "",
        *,
        system_first: bool = False,
    ) -> tuple[list[int | PictureSlot], int]:
        """The prompt's ids and picture slots, and how many of them are the system prompt.

        That count is 0 without `system_first`, which also moves the system prompt to the start if
        the template puts it elsewhere. `opening` is text with which the reply begins.
        """
        controls = None if self.allow_control_tokens else tokenizer._controls
        messages, rendering, habits = self.messages, self.rendering, tokenizer._traits
        variables = rendering.for_template(habits)
        if controls:  # Escape first: `fit_history` may add real tags for earlier calls.
            # The variables may hold a user's text too, as a document or a persona.
            messages, escaped = controls.escape(
                messages, [variables, *(tools or ())], limit.characters
            )
            variables, *tools = cast(list[Json], escaped)
        messages, tools = fit_tools(habits, fit_history(habits, messages), tools)

        def encoded(
            chat: Sequence[Message], tools: Sequence[Tool] | None
        ) -> list[int | PictureSlot]:
            with template_variables(variables) as given:
                chat = fold(
                    rendering.marked(chat),
                    lambda tagged: tokenizer._as_text(tokenizer._render(tagged, tools)),
                )
                with encoding(controls, limit):
                    parts = rendering.cut(tokenizer, tokenizer._render(chat, tools))
                    if not (rendering.opens_reply or rendering.continues or given.were_read):
                        raise RequestError(
                            "This model's chat format always opens a reply. Leave out "
                            "add_generation_prompt.",
                            param="add_generation_prompt",
                        )
                    return tokenizer._encode_parts([*parts, opening])

        def before_the_user(
            system: list[Message], tools: Sequence[Tool] | None
        ) -> list[int | PictureSlot]:
            """The tokens before the user's text: those that two different texts have in common."""
            one, other = (
                encoded([*system, {"role": "user", "content": text}], tools) for text in "ab"
            )
            return one[: _common_prefix(one, other)]

        parts = encoded(messages, tools)
        if not system_first:
            return parts, 0
        system = list(itertools.takewhile(lambda each: each["role"] == "system", messages))
        with contextlib.suppress(RequestError):
            start = before_the_user(system, tools)
            if (
                system and _common_prefix(start, parts) < len(start) - 2
            ):  # Its end may merge with text.
                # The template puts it in the last turn, where the attention sinks do not keep it.
                parts = encoded(without_system_messages(messages), tools)
                starts = (
                    before_the_user(without_system_messages(system), t) for t in (tools, None)
                )
                return parts, max(_common_prefix(each, parts) for each in starts)
            return parts, _common_prefix(start, parts)
        return parts, 0


@attrs.frozen
class ChatPrompt:
    tokens: list[int]
    pictures: list[Picture]
    system_tokens: int
    """With attention sinks, how many of the first tokens are the system prompt."""


def chat_prompt(
    model: RunningModel,
    chat: Chat,
    tools: Sequence[Tool] | None,
    opening: str,
    truncate_to: int | None,
) -> ChatPrompt:
    """Build and check a chat's prompt. With `truncate_to`, keep only so many tokens at the end."""
    if chat.pictures:
        model.check_takes_pictures()
    if len(chat.pictures) > MAX_PICTURES:
        raise RequestError(
            f"A chat may hold up to {MAX_PICTURES} pictures. Leave out the oldest.",
            param="messages",
            code="context_length_exceeded",
        )
    limit = prompt_limit(model, "messages", past_context=truncate_to is not None)
    endless = model.longest > model.budget.context
    parts, system = chat.encode(model.tokenizer, tools, limit, opening, system_first=endless)
    model.check_ids([part for part in parts if isinstance(part, int)], "messages")
    slots = sorted(part.index for part in parts if isinstance(part, PictureSlot))
    if slots != list(range(len(chat.pictures))):
        raise RequestError(
            f"The chat has {len(chat.pictures)} pictures, but its prompt has places for "
            f"{len(slots)}. Give pictures in a user's message.",
            param="messages",
        )
    tokens: list[int] = []
    pictures: list[Picture] = []
    start, system_tokens, extents = time.monotonic(), system, []
    for index, part in enumerate(parts):
        if isinstance(part, int):
            tokens.append(part)
            continue
        pictures.append(_prepare(model, chat.pictures[part.index], part.index, start))
        own = picture_tokens(pictures[-1], model.tokenizer)
        model.check_ids([token for token in own if token >= 0], "messages")
        extents.append(range(len(tokens), len(tokens) + len(own)))
        tokens += own
        system_tokens += len(own) - 1 if index < system else 0
        if truncate_to is None:  # Refuse before decoding more pictures.
            model.check_length(len(tokens), "messages", reply=True)
    if truncate_to is not None and (excess := len(tokens) - truncate_to) > 0:
        # Never cut inside a picture: drop all of it.
        excess = next((each.stop for each in extents if excess in each[1:]), excess)
        tokens, system_tokens = tokens[excess:], max(system_tokens - excess, 0)
    model.check_length(len(tokens), "messages", reply=True)
    if len(tokens) > limit.tokens:
        raise limit.exceeded()
    return ChatPrompt(tokens, pictures, system_tokens)


def picture_tokens(picture: Picture, tokenizer: Tokenizer) -> list[int]:
    """The tokens that replace a picture's slot: its placeholders, and any text around them."""
    rows, tokens = iter(picture.tokens()), list[int]()
    for part in picture.given.layout or [picture.given.tokens]:
        if isinstance(part, str):
            tokens += tokenizer.encode(part, add_special_tokens=False)
        else:
            tokens += itertools.islice(rows, part)
    return tokens


def _common_prefix(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = zip(one, other, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _prepare(model: RunningModel, given: MessagePicture, index: int, start: float) -> Picture:
    """Load a picture, and have the plugin preprocess it."""
    from modelbay.engine.api.pictures import read_picture

    image = read_picture(given.source, f"Picture {index + 1}", model.options.picture_sources, start)
    source = model.source
    made = source.family.preprocess_image(source.config, source.folder, image, given.detail)
    if made is None:
        raise fault(
            source.family.plugin, "preprocess_image", "its model takes pictures, but it gave None"
        )
    return Picture(made)
