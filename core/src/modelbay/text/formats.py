"""Chat formats without Jinja: those chosen by name, and those in folders that MLC-LLM converted."""

import re
from collections.abc import Sequence

import attrs

from modelbay.errors import RequestError
from modelbay.plugin import ChatFormat, Message, Settings, Tool, Vocabulary
from modelbay.text.variables import read_variables

CORE_FORMATS = {
    "LM": ChatFormat(prefix=["<s>"]),
    "chatml": ChatFormat.chatml(
        "A conversation between a user and an LLM-based AI assistant. The assistant gives helpful "
        "and honest answers."
    ),
    "chatml_nosystem": attrs.evolve(ChatFormat.chatml(""), system="{content}"),
}
_FIELD = re.compile(r"\{(role|content)\}")


@attrs.frozen
class FormatTemplate:
    """A `modelbay.plugin.ChatTemplate` for a `ChatFormat`. `prefix_ids` gives its prefix."""

    format: ChatFormat

    def __call__(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
        format, turns = self.format, list(messages)
        if not all(isinstance(message["content"], str) for message in turns):
            raise RequestError("This chat format takes no pictures.")
        system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        text = _filled(format.system, "system", *system or [format.default_system])
        asked = max((i for i, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        for index, turn in enumerate(turns):
            role, content = turn["role"], turn["content"]
            pattern = self._pattern(role)
            if index == 0 and text and role == "user":
                pattern = format.first_user or pattern
            if format.drops_reasoning and role == "assistant" and index < asked:
                _, end, answer = content.rpartition("</think>")
                content = answer.lstrip("\n") if end else content
            text += _filled(pattern, role, content)
        return text + (format.reply if read_variables()["add_generation_prompt"] else "")

    def _pattern(self, role: str) -> str:
        format = self.format
        own = {"system": format.system, "user": format.user, "assistant": format.assistant}
        if role == "tool":  # A format that knows no tools gets their results from the user.
            return format.tool or format.other or format.user
        if (pattern := own.get(role, format.other)) is None:
            raise RequestError(f"This chat format has no role {role!r:.40}.", param="messages")
        return pattern


def _filled(pattern: str, role: str, content: str) -> str:
    return _FIELD.sub(lambda field: role if field[1] == "role" else content, pattern)


def prefix_ids(format: ChatFormat, vocabulary: Vocabulary, bos: str | None) -> list[int]:
    """The ids that open a prompt. If the vocabulary lacks one of them, its own BOS is used."""
    ids = [_token(vocabulary, token) for token in format.prefix]
    if None in ids:
        ids = [vocabulary.token_id(bos) if bos else None]
    return [token for token in ids if token is not None]


def stops_of(format: ChatFormat, vocabulary: Vocabulary) -> tuple[list[int], list[str]]:
    """A format's stops, split into the ids of control tokens and stop strings."""
    ids, texts = [], []
    for stop in format.stops:
        token = _token(vocabulary, stop)
        if token is not None and token in vocabulary.special_ids:
            ids.append(token)
        elif isinstance(stop, str) and stop:
            texts.append(stop)
    return ids, texts


def _token(vocabulary: Vocabulary, token: str | int) -> int | None:
    if isinstance(token, str):
        return vocabulary.token_id(token)
    return token if token in vocabulary.special_ids else None


def read_inline(settings: Settings) -> ChatFormat:
    """Read the `conv_template` object of an MLC-LLM config."""
    roles, bodies = settings.section("roles"), settings.section("role_templates")
    separators = _texts(settings, "seps") or [""]

    def body(role: str) -> str:
        field = f"{{{role}_message}}"
        text = bodies.text(role, field).replace(field, "{content}").replace("{function_string}", "")
        return text + separators[-1 if role == "assistant" else 0]

    def turn(role: str) -> str:
        return roles.text(role) + settings.text("role_content_sep", "") + body(role)

    system = settings.text("system_template", "{system_message}").replace("{function_string}", "")
    return ChatFormat(
        prefix=[*map(int, settings.numbers("system_prefix_token_ids", ()))],
        system=system.replace("{system_message}", "{content}"),
        default_system=settings.text("system_message", ""),
        user=turn("user"),
        first_user=None if settings.flag("add_role_after_system_message", True) else body("user"),
        assistant=turn("assistant"),
        tool=turn("tool") if "tool" in roles else None,
        reply=roles.text("assistant") + settings.text("role_empty_sep", ""),
        stops=[*_texts(settings, "stop_str"), *map(int, settings.numbers("stop_token_ids", ()))],
        drops_reasoning=settings.flag("strip_reasoning_in_history", False),
    )


def _texts(settings: Settings, key: str) -> list[str]:
    values = settings.values.get(key) or []
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise settings.error(key, "it must be a list of strings")
    return values
