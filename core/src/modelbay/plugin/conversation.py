"""How a chat becomes a prompt, and how a reply is marked up."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import attrs

from modelbay.manifest.converters import as_tuple

Message = Mapping[str, Any]
"""An OpenAI chat message. Its `content` is a string, unless it holds a picture: then it is a list
of `{"type": "text", "text": ...}` and `{"type": "image"}`. A tool call's arguments are an object.
An assistant's thinking is its `reasoning_content`.
"""

Tool = Mapping[str, Any]
"""An entry of OpenAI's `tools`."""


@attrs.frozen
class PictureSlot:
    """Where a picture's tokens go. `index` counts the pictures of the whole chat from 0."""

    index: int


@attrs.frozen
class PictureTag:
    """What a chat template writes for a picture. The core puts `before`, the picture's slot and
    `after` in its place. For a template that knows no pictures, it writes the tag itself."""

    text: str
    before: str = ""
    after: str = ""


Prompt = str | Sequence[str | int | PictureSlot]
"""Text, or a run of texts, token ids and pictures. Each text is encoded on its own, with control
tokens recognised by name and none added. A prompt ends where the assistant's reply begins.
"""

ChatTemplate = Callable[[Sequence[Message], Sequence[Tool] | None], str]
"""A checkpoint's Jinja template: messages and tools to text."""


_TEXT = attrs.validators.instance_of(str)


def _none_or(*kinds: type) -> Any:
    return attrs.validators.optional(attrs.validators.instance_of(kinds))


def _is_mark(_: object, field: "attrs.Attribute[str]", value: object) -> None:
    if not (isinstance(value, str) and value.strip()):
        raise ValueError(f"{field.name} must be a text that is not blank, but is {value!r}")


@attrs.frozen(kw_only=True)
class ToolSyntax:
    """How a model writes calls to tools. The defaults are the Hermes style.

    A reply's calls are `opening`, then `start`, a call and `end` for each, then `closing`. A mark
    may hold the names of control tokens, and `{id}` where the model numbers or names its call.
    Whitespace in a mark is what the model is made to write, but is not needed for a call to be
    recognised.
    """

    start: str = attrs.field(default="<tool_call>\n", validator=_TEXT)
    """Without this and `opening`, a call is recognised only at the start of the answer."""
    end: str = attrs.field(default="\n</tool_call>", validator=_TEXT)
    form: Literal["object", "array", "line", "tags", "python", "braces"] = attrs.field(
        default="object",
        validator=attrs.validators.in_(("object", "array", "line", "tags", "python", "braces")),
    )
    """`object`: `{"name": ..., "arguments": ...}`. `array`: a JSON list of those. `line`: the name,
    `after_name`, and the arguments as JSON. `tags`: the name, `after_name`, and each argument
    between marks, with a string unquoted. `python`: `[f(k='v'), g()]`. `braces`: `f{k:"v"}`."""
    name_key: str = attrs.field(default="name", validator=_TEXT)
    arguments_key: str = attrs.field(default="arguments", validator=_TEXT)
    separator: str | None = attrs.field(default="\n", validator=_none_or(str))
    """Between two calls; `None` if a reply holds one at most."""
    opening: str = attrs.field(default="", validator=_TEXT)
    closing: str = attrs.field(default="", validator=_TEXT)
    after_name: str = attrs.field(default="\n", validator=_TEXT)
    before_key: str = attrs.field(default="<arg_key>", validator=_is_mark)
    """For `tags`, as are the next three."""
    before_value: str = attrs.field(default="</arg_key><arg_value>", validator=_is_mark)
    before_json: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(_is_mark)
    )
    """Replaces `before_value`, if a value that is no string has a mark of its own."""
    after_value: str = attrs.field(default="</arg_value>", validator=_is_mark)
    quote: str = attrs.field(default='"', validator=_is_mark)
    """For `braces`: what stands on both sides of a string."""


@attrs.frozen(kw_only=True)
class Thinking:
    """The marks around a model's thinking. The prompt may already end with `start`."""

    start: str = attrs.field(default="<think>", validator=_is_mark)
    end: str = attrs.field(default="</think>", validator=_is_mark)


@attrs.frozen(kw_only=True)
class Channels:
    """A reply that is a run of messages, each with a header. The defaults are Harmony's.

    A header names a channel, and for a call also a recipient, in either order.
    """

    start: str = attrs.field(default="<|start|>assistant", validator=_is_mark)
    """Opens each message. The prompt ends with that of the first."""
    channel: str = attrs.field(default="<|channel|>", validator=_is_mark)
    message: str = attrs.field(default="<|message|>", validator=_is_mark)
    """Ends the header."""
    end: str = attrs.field(default="<|end|>", validator=_is_mark)
    thinking: str = attrs.field(default="analysis", validator=_is_mark)
    """The name of a channel, as are the next two."""
    answer: str = attrs.field(default="final", validator=_is_mark)
    calls: str = attrs.field(default="commentary", validator=_is_mark)
    recipient: str = attrs.field(default="to=functions.", validator=_is_mark)
    """Comes before a tool's name."""
    after_recipient: str = attrs.field(default=" <|constrain|>json", validator=_TEXT)
    """What a forced call writes between the name and `message`."""


@attrs.frozen(kw_only=True)
class Infill:
    """How a model is asked for the text between two others."""

    pattern: str = attrs.field(validator=_TEXT)
    """The prompt: names of tokens, and the places `{prefix}` and `{suffix}`."""
    stop_tokens: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    """What ends the middle, beside the model's stop tokens and those of the pattern."""

    def __attrs_post_init__(self) -> None:
        if self.pattern.count("{prefix}") != 1 or self.pattern.count("{suffix}") != 1:
            raise ValueError("pattern must hold {prefix} and {suffix}, once each")


@attrs.frozen(kw_only=True)
class Conversation:
    """A family's chat format."""

    render: Callable[[Sequence[Message], Sequence[Tool] | None], Prompt] | None
    """Messages and tools to a prompt; `None` for a model that only completes text."""
    stop_tokens: tuple[str | int, ...] = attrs.field(default=(), converter=as_tuple)
    """Names or ids that end a turn, beside those that the checkpoint lists."""
    reply_prefix: str = ""
    """Text with which the format opens a reply, and which is left out of it."""
    tool_syntax: ToolSyntax | None = attrs.field(default=None, validator=_none_or(ToolSyntax))
    """Needed only where `render` does not write past calls as the model does: the core reads the
    syntax off those. If `render` ignores its tools, the core describes them in the messages."""
    thinking: Thinking | Channels | None = attrs.field(
        default=None, validator=_none_or(Thinking, Channels)
    )
    """Default: what the template shows, or else the tokenizer. `Channels` cover calls too."""
    infill: Infill | None = attrs.field(default=None, validator=_none_or(Infill))
    """For a completion's `suffix`. Default: the tokenizer's marks, if they are usual ones."""
    picture_tag: PictureTag | None = attrs.field(default=None, validator=_none_or(PictureTag))
    """With it, `render` need not place a `PictureSlot`."""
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
