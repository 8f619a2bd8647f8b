"""Replaces the tags that a chat template writes for pictures with `PictureSlot`s."""

import functools
import itertools
from collections.abc import Callable, Sequence

import attrs

from modelbay.errors import RequestError
from modelbay.plugin import Conversation, Message, PictureSlot, PictureTag, Prompt, Tool

_PROBE = "A text to look for."


def placing_pictures(conversation: Conversation) -> Conversation:
    """The conversation with a `render` that turns its `picture_tag` into slots, if it has one."""
    if (tag := conversation.picture_tag) is None or conversation.render is None:
        return conversation
    render, placeholders = _Renderer(conversation.render, tag), conversation.placeholders
    return attrs.evolve(conversation, render=render, placeholders=(*placeholders, tag.text))


class _Renderer:
    """Renders a chat with pictures, giving the template content in the form that it reads.

    A text model's template takes only strings, and some others take only lists of parts. Each would
    silently drop the other form, so the template is probed first.
    """

    def __init__(
        self, render: Callable[[Sequence[Message], Sequence[Tool] | None], Prompt], tag: PictureTag
    ) -> None:
        self._render, self._tag = render, tag

    def __call__(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> Prompt:
        prompt, tag = self._render([*map(self._adapted, messages)], tools), self._tag
        slots, parts = map(PictureSlot, itertools.count()), list[str | int | PictureSlot]()
        for part in [prompt] if isinstance(prompt, str) else prompt:
            if not isinstance(part, str):
                parts.append(part)
                continue
            *pieces, last = part.split(tag.text)
            for number, text in enumerate(pieces):
                parts += [(tag.after if number else "") + text + tag.before, next(slots)]
            parts.append((tag.after if pieces else "") + last)
        return parts

    def _adapted(self, message: Message) -> Message:
        content = message["content"]
        if isinstance(content, str) and self._needs_parts:
            return {**message, "content": [{"type": "text", "text": content}]}
        if not isinstance(content, str) and not self._writes_tags:
            return {**message, "content": "".join(p.get("text", self._tag.text) for p in content)}
        return message

    @functools.cached_property
    def _needs_parts(self) -> bool:
        as_parts = [{"type": "text", "text": _PROBE}]
        return not self._writes(_PROBE, _PROBE) and self._writes(as_parts, _PROBE)

    @functools.cached_property
    def _writes_tags(self) -> bool:
        return self._writes([{"type": "image"}], self._tag.text)

    def _writes(self, content: object, text: str) -> bool:
        """Whether a user message with this `content` puts `text` into the prompt."""
        try:
            prompt = self._render([{"role": "user", "content": content}], None)
        except RequestError:
            return False
        parts = [prompt] if isinstance(prompt, str) else prompt
        return any(isinstance(part, str) and text in part for part in parts)
