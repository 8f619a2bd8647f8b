"""How a chat becomes a prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import attrs

from modelbay.manifest.converters import as_tuple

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
    placeholders: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    """Texts that are no tokens but that `render` looks for, such as the start of a picture's tag.

    `render` never finds these, or a control token's name, in a message: the core has put a mark
    inside each, which it takes out when the text is encoded, also by `Vocabulary.encode`.
    """


@attrs.frozen(kw_only=True)
class ChatFormat:
    """A chat format that `--conv-template` can name. In each turn, `{content}` is the message."""

    user: str = "{content}"
    assistant: str = "{content}"
    reply: str = ""
    """Ends the prompt, where the assistant's reply begins."""
    system: str = "{content}"
    """Opens every prompt; with `default_system` if the chat begins with no system message."""
    default_system: str = ""
    first_user: str | None = None
    """Replaces `user` in the first turn, if there is a system text before it."""
    tool: str | None = None
    """A tool's result. Default: `other`, or else `user`."""
    other: str | None = None
    """A turn of any other `{role}`. Default: such a turn is refused."""
    prefix: tuple[str | int, ...] = attrs.field(default=(), converter=as_tuple)
    """The control tokens before the text. A tokenizer that lacks one gives its own BOS token."""
    stops: tuple[str | int, ...] = attrs.field(default=(), converter=as_tuple)
    """What ends a reply: ids, names of control tokens, or other text."""
    drops_reasoning: bool = False
    """Whether earlier replies lose their text up to `</think>`."""

    @classmethod
    def chatml(cls, default_system: str, **changes: Any) -> Self:
        """ChatML, which many families share."""
        turn = "<|im_start|>{role}\n{content}<|im_end|>\n"
        turns: dict[str, Any] = dict.fromkeys(("system", "user", "assistant", "other"), turn)
        fields: dict[str, Any] = {"reply": "<|im_start|>assistant\n", "stops": ["<|im_end|>"]}
        return cls(default_system=default_system, **fields | turns | changes)
