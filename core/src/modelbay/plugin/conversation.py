"""How a chat becomes a prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import attrs

from modelbay.plugin.converters import as_tuple

Message = Mapping[str, Any]
"""An OpenAI chat message. Its `content` is a string, unless it holds a picture: then it is a list
of `{"type": "text", "text": ...}` and `{"type": "image"}`. A tool call's arguments are an object.
"""

Tool = Mapping[str, Any]
"""An entry of OpenAI's `tools`."""


@attrs.frozen
class PictureSlot:
    """Where a picture's tokens go. `index` counts the pictures of the whole chat from 0."""

    index: int


Prompt = str | Sequence[str | int | PictureSlot]
"""Text, or a run of texts, token ids and pictures. Each text is encoded on its own, with control
tokens recognised by name and none added. A prompt ends where the assistant's reply begins.
"""

ChatTemplate = Callable[[Sequence[Message], Sequence[Tool] | None], str]
"""A checkpoint's Jinja template: messages and tools to text."""


@attrs.frozen(kw_only=True)
class ToolSyntax:
    """How a model writes a call to a tool. The defaults are the Hermes style.

    `start` and `end` may hold the names of control tokens. Whitespace around them is what the
    model is made to write, but is not needed for a call to be recognised.
    """

    start: str = "<tool_call>\n"
    """If empty, a call is recognised only at the start of a reply, by naming one of the tools."""
    end: str = "\n</tool_call>"
    form: Literal["object", "array", "line"] = "object"
    """`{"name": ..., "arguments": ...}`; a JSON list of those; or the name, a line break, and
    the arguments."""
    arguments_key: str = "arguments"
    separator: str | None = "\n"
    """Between two calls; `None` if a reply holds one at most."""


@attrs.frozen(kw_only=True)
class Conversation:
    """A family's chat format."""

    render: Callable[[Sequence[Message], Sequence[Tool] | None], Prompt] | None
    """Messages and tools to a prompt; `None` for a model that only completes text."""
    stop_tokens: tuple[str | int, ...] = attrs.field(default=(), converter=as_tuple)
    """Names or ids that end a turn, beside those that the checkpoint lists."""
    reply_prefix: str = ""
    """Text with which the format opens a reply, and which is left out of it."""
    tool_syntax: ToolSyntax = ToolSyntax()
    """If `render` ignores its tools, the core describes them, and past calls, in the messages."""
