"""Chat formats: how messages become a prompt, and how a reply marks thinking and tool calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import attrs

from modelbay.json_types import Json
from modelbay.manifest.converters import as_tuple

Message = Mapping[str, Json]
"""An OpenAI chat message. Its `content` is a string, unless it holds a picture: then it is a list
of `{"type": "text", "text": ...}` and `{"type": "image"}`. A tool call's arguments are a parsed
object, not a JSON string. An assistant's thinking is its `reasoning_content`."""

Tool = Mapping[str, Json]
"""An entry of OpenAI's `tools`."""


@attrs.frozen
class PictureSlot:
    """The place of a picture's tokens in a prompt. `index` counts the chat's pictures from 0."""

    index: int


@attrs.frozen
class PictureTag:
    """The placeholder `text` that a chat template writes for a picture.

    The core replaces it with `before`, the picture's slot and `after`. If the template does not
    handle pictures, the core inserts the tag itself.
    """

    text: str
    before: str = ""
    after: str = ""


Prompt = str | Sequence[str | int | PictureSlot]
"""A string, or a sequence of strings, token ids and picture slots. Each string is encoded on its
own: control tokens are recognised by name, and none are added. A prompt ends where the assistant's
reply begins."""

ChatTemplate = Callable[[Sequence[Message], Sequence[Tool] | None], str]
"""A checkpoint's Jinja template, as a function from messages and tools to text."""


_TEXT = attrs.validators.instance_of(str)


def _none_or(*kinds: type) -> Callable[..., object]:
    return attrs.validators.optional(attrs.validators.instance_of(kinds))


def _is_mark(_: object, field: "attrs.Attribute[str]", value: object) -> None:
    if not (isinstance(value, str) and value.strip()):
        raise ValueError(f"{field.name} must be a text that is not blank, but is {value!r}")


@attrs.frozen(kw_only=True)
class ToolSyntax:
    """How a model writes tool calls. The defaults are the Hermes style.

    A reply's calls begin with `opening` and finish with `closing`, and each call stands between
    `start` and `end`. A marker may contain the names of control tokens, and `{id}` where the model
    writes a call's id. Whitespace in a marker is written when a call is forced, but is not needed
    for a call to be recognised.
    """

    start: str = attrs.field(default="<tool_call>\n", validator=_TEXT)
    """If this and `opening` are empty, a call is recognised only at the start of the answer."""
    end: str = attrs.field(default="\n</tool_call>", validator=_TEXT)
    form: Literal["object", "array", "line", "tags", "python", "braces"] = attrs.field(
        default="object",
        validator=attrs.validators.in_(("object", "array", "line", "tags", "python", "braces")),
    )
    """How one call is written. `object`: `{"name": ..., "arguments": ...}`. `array`: a JSON list of
    such objects. `line`: the name, `after_name`, and the arguments as JSON. `tags`: the name,
    `after_name`, and each argument between markers, with strings unquoted. `python`:
    `[f(k='v'), g()]`. `braces`: `f{k:"v"}`."""
    name_key: str = attrs.field(default="name", validator=_TEXT)
    arguments_key: str = attrs.field(default="arguments", validator=_TEXT)
    separator: str | None = attrs.field(default="\n", validator=_none_or(str))
    """The text between two calls; `None` if a reply holds at most one."""
    opening: str = attrs.field(default="", validator=_TEXT)
    closing: str = attrs.field(default="", validator=_TEXT)
    after_name: str = attrs.field(default="\n", validator=_TEXT)
    before_key: str = attrs.field(default="<arg_key>", validator=_is_mark)
    """This and the next three markers apply to the form `tags`."""
    before_value: str = attrs.field(default="</arg_key><arg_value>", validator=_is_mark)
    before_json: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(_is_mark)
    )
    """Replaces `before_value` for values other than strings, if the model marks those apart."""
    after_value: str = attrs.field(default="</arg_value>", validator=_is_mark)
    quote: str = attrs.field(default='"', validator=_is_mark)
    """For `braces`: the text on both sides of a string."""


@attrs.frozen(kw_only=True)
class Thinking:
    """The markers around a model's thinking. The prompt may already end with `start`."""

    start: str = attrs.field(default="<think>", validator=_is_mark)
    end: str = attrs.field(default="</think>", validator=_is_mark)


@attrs.frozen(kw_only=True)
class Channels:
    """A reply made of several messages, each with a header. The defaults are Harmony's.

    A header names a channel and, for a tool call, a recipient, in either order.
    """

    start: str = attrs.field(default="<|start|>assistant", validator=_is_mark)
    """Opens each message. The first message's marker is the end of the prompt."""
    channel: str = attrs.field(default="<|channel|>", validator=_is_mark)
    message: str = attrs.field(default="<|message|>", validator=_is_mark)
    """Ends the header."""
    end: str = attrs.field(default="<|end|>", validator=_is_mark)
    thinking: str = attrs.field(default="analysis", validator=_is_mark)
    """The name of the channel for thinking. The next two fields also name channels."""
    answer: str = attrs.field(default="final", validator=_is_mark)
    calls: str = attrs.field(default="commentary", validator=_is_mark)
    recipient: str = attrs.field(default="to=functions.", validator=_is_mark)
    """Comes before a tool's name."""
    after_recipient: str = attrs.field(default=" <|constrain|>json", validator=_TEXT)
    """What a forced call writes between the name and `message`."""


@attrs.frozen(kw_only=True)
class Infill:
    """The fill-in-the-middle prompt, which asks for the text between a prefix and a suffix."""

    pattern: str = attrs.field(validator=_TEXT)
    """The prompt, made of token names and the placeholders `{prefix}` and `{suffix}`."""
    stop_tokens: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    """Tokens that end the middle, in addition to the model's stop tokens and the pattern's."""

    def __attrs_post_init__(self) -> None:
        if self.pattern.count("{prefix}") != 1 or self.pattern.count("{suffix}") != 1:
            raise ValueError("pattern must hold {prefix} and {suffix}, once each")


@attrs.frozen(kw_only=True)
class Conversation:
    """A family's chat format."""

    render: Callable[[Sequence[Message], Sequence[Tool] | None], Prompt] | None
    """Turns messages and tools into a prompt; `None` for a model that only completes text."""
    stop_tokens: tuple[str | int, ...] = attrs.field(default=(), converter=as_tuple)
    """Token names or ids that end a turn, in addition to those that the checkpoint lists."""
    reply_prefix: str = ""
    """Text that the model writes at the start of a reply, and that the core strips."""
    tool_syntax: ToolSyntax | None = attrs.field(default=None, validator=_none_or(ToolSyntax))
    """By default the core infers the syntax from how `render` writes past calls, so set this only
    if the model writes them differently. If `render` ignores its tools, the core describes them in
    the messages."""
    thinking: Thinking | Channels | None = attrs.field(
        default=None, validator=_none_or(Thinking, Channels)
    )
    """How thinking is marked; `Channels` cover tool calls too. Default: inferred from the template,
    or else from the tokenizer."""
    infill: Infill | None = attrs.field(default=None, validator=_none_or(Infill))
    """The prompt for a completion with a `suffix`. Default: inferred from the tokenizer, if it has
    well-known fill-in-the-middle tokens."""
    picture_tag: PictureTag | None = attrs.field(default=None, validator=_none_or(PictureTag))
    """If set, the core places the pictures, and `render` need not return a `PictureSlot`."""
    placeholders: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    """Strings that `render` searches for but that are not tokens, such as a picture tag's start.

    A message cannot forge one of these, or a control token's name: the core escapes each occurrence
    before `render` sees it. The escape is removed when the text is encoded, also by
    `Vocabulary.encode`.
    """


@attrs.frozen(kw_only=True)
class ChatFormat:
    """A chat format that `--conv-template` can name. In each turn, `{content}` is the message."""

    user: str = "{content}"
    assistant: str = "{content}"
    reply: str = ""
    """Ends the prompt, where the assistant's reply begins."""
    system: str = "{content}"
    """The system turn, which opens every prompt. It holds `default_system` if the chat does not
    begin with a system message."""
    default_system: str = ""
    first_user: str | None = None
    """Replaces `user` in the first turn, unless the system turn is empty."""
    tool: str | None = None
    """The turn for a tool's result. Default: `other`, or else `user`."""
    other: str | None = None
    """The turn for any other `{role}`. Default: such a message is refused."""
    prefix: tuple[str | int, ...] = attrs.field(default=(), converter=as_tuple)
    """Control tokens before the text. If the tokenizer lacks one, its BOS token replaces them."""
    stops: tuple[str | int, ...] = attrs.field(default=(), converter=as_tuple)
    """What ends a reply: ids, names of control tokens, or other text."""
    drops_reasoning: bool = False
    """Whether replies before the last user message lose their text up to `</think>`."""

    @classmethod
    def chatml(cls, default_system: str, **changes: Any) -> Self:
        """The ChatML format, which many families share. `changes` override its fields."""
        turn = "<|im_start|>{role}\n{content}<|im_end|>\n"
        turns: dict[str, Any] = dict.fromkeys(("system", "user", "assistant", "other"), turn)
        fields: dict[str, Any] = {"reply": "<|im_start|>assistant\n", "stops": ["<|im_end|>"]}
        return cls(default_system=default_system, **fields | turns | changes)
