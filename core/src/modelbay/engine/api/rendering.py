"""The fields that say how a chat's template is rendered: its variables, and where it ends."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.json_types import Json, JsonObject
from modelbay.plugin import Message, PictureSlot
from modelbay.text.reassembly import Parts
from modelbay.text.reply.inference import TemplateTraits
from modelbay.text.tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NEAREST = {"minimal": "low", "xhigh": "high", "max": "high"}
"""Maps the other efforts to low, medium or high, which every template with an effort knows."""
_OWN_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_END = str(10**15 + secrets.randbelow(9 * 10**15))
"""A sentinel that is put after the text to be continued. Digits survive any Jinja filter."""


@attrs.frozen(kw_only=True)
class TemplateOptions:
    variables: Mapping[str, Json] = attrs.field(factory=dict)
    effort: str | None = None
    continues: bool = False
    """The field `continue_final_message`."""
    opens_reply: bool = True
    """The field `add_generation_prompt`."""

    @classmethod
    def read(cls, fields: Fields, messages: Sequence[Message]) -> Self:
        given = fields.section("chat_template_kwargs")
        for name in _OWN_FIELDS:
            if name in given:
                raise given.error(name, "is a field of the request itself; give it there")
        effort = (
            fields.choice("reasoning_effort", EFFORTS, "") if "reasoning_effort" in fields else None
        )
        continues = fields.flag("continue_final_message")
        opens_reply = fields.flag("add_generation_prompt", not continues)
        if continues and opens_reply:
            raise fields.error(
                "add_generation_prompt", "cannot be true with continue_final_message"
            )
        last = messages[-1]
        ends_in_text = isinstance(last["content"], str) or last["content"][-1]["type"] == "text"
        if continues and ("tool_calls" in last or not ends_in_text):
            raise fields.error("continue_final_message", "needs a last message that ends in text")
        variables = dict(fields.get("chat_template_kwargs", {}))
        return cls(variables=variables, effort=effort, continues=continues, opens_reply=opens_reply)

    @property
    def forbids_thinking(self) -> bool:
        switches = (self.variables.get(name) for name in ("enable_thinking", "thinking"))
        return self.effort == "none" and not any(switches)

    def for_template(self, habits: TemplateTraits) -> JsonObject:
        """The variables to render with. Templates know the thinking switch by two names, and some
        refuse an effort that they do not know."""
        variables = {"add_generation_prompt": self.opens_reply, **self.variables}
        if self.effort is None:
            return variables
        thinks = self.variables.get("enable_thinking", not self.forbids_thinking)
        switches = {"enable_thinking": thinks, "thinking": thinks}
        for effort in (_NEAREST.get(self.effort, self.effort), "high" if thinks else "low"):
            if habits.takes(**switches, reasoning_effort=effort):
                return {**switches, "reasoning_effort": effort, **variables}
        return switches | variables

    def marked(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Append the sentinel to the last message, if the reply is to continue that message."""
        if not self.continues:
            return messages
        content, mark = messages[-1]["content"], f"{_END} "
        if isinstance(content, str):
            content += mark
        else:
            content = [*content[:-1], {**content[-1], "text": content[-1]["text"] + mark}]
        return [*messages[:-1], {**messages[-1], "content": content}]

    def cut(self, tokenizer: Tokenizer, parts: Parts) -> Parts:
        """Cut the rendered chat at the sentinel that `marked` added."""
        if not self.continues:
            return parts
        for index, part in enumerate(parts):
            if isinstance(part, str) and _END in part:
                text, _, after = part.partition(_END)
                # As in transformers: a template that trims the message also trims it here.
                return [*parts[:index], text if after.startswith(" ") else text.rstrip()]
        return _cut_ids(tokenizer, parts)


def _cut_ids(tokenizer: Tokenizer, parts: Parts) -> Parts:
    """Cut at the sentinel, for a chat format that renders token ids instead of text."""
    tail = b""
    for index in reversed(range(len(parts))):
        if isinstance(part := parts[index], PictureSlot):
            break
        own = part.encode() if isinstance(part, str) else tokenizer._vocabulary.token_bytes(part)
        tail = (own + tail)[: len(own) + len(_END)]
        if _END.encode() in tail:
            return parts[:index]
    raise RequestError(
        "This model's chat format cannot continue a message. Leave out continue_final_message.",
        param="continue_final_message",
    )
