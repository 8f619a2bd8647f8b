"""The public `Tokenizer`, which combines a model's vocabulary with its chat format."""

import contextlib
import functools
import itertools
import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast, overload

from modelbay.errors import RequestError
from modelbay.json_types import Json
from modelbay.plugin import Conversation, Infill, Message, PictureSlot, Tool, Vocabulary
from modelbay.text.encoding import PromptLimit, PromptVocabulary, encoding, is_escaped
from modelbay.text.escaping import ControlTokens, is_tag, unmarked
from modelbay.text.infill import usual_infill
from modelbay.text.messages import check_text, read_messages
from modelbay.text.picture_tags import placing_pictures
from modelbay.text.reassembly import Parts, ReassemblyCheck
from modelbay.text.reply.inference import TemplateTraits

_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": "a"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "f", "parameters": {}}}


class Tokenizer:
    """A model's vocabulary and chat format. Get one from `modelbay.load_tokenizer`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        conversation: Conversation,
        stops: Iterable[str | int],
        stop_texts: Sequence[str] = (),
    ) -> None:
        wrapped = isinstance(vocabulary, PromptVocabulary)
        self._encoder = (
            cast(PromptVocabulary, vocabulary) if wrapped else PromptVocabulary(vocabulary)
        )
        conversation = placing_pictures(conversation)
        self._vocabulary, self._conversation = self._encoder.inner, conversation
        self._stop_texts = stop_texts
        tokens = (*stops, *conversation.stop_tokens)
        ids = {vocabulary.token_id(token) if isinstance(token, str) else token for token in tokens}
        self.stop_token_ids: list[int] = sorted(i for i in ids if i is not None and i >= 0)
        """The tokens that end a reply."""

    @property
    def has_chat_template(self) -> bool:
        return self._conversation.render is not None

    @property
    def thinks(self) -> bool:
        """Whether the model has tags for thinking, such as `<think>`."""
        return self._traits.thinking is not None

    @property
    def fills_in_the_middle(self) -> bool:
        """Whether a completion may have a `suffix`."""
        return self._infill is not None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_text(text, "The text")
        return self._vocabulary.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """An id that the model has but the tokenizer lacks decodes as nothing."""
        ids = list(ids)
        for token in ids:
            if not isinstance(token, numbers.Integral) or token < 0:
                raise RequestError(f"{token!r} is not a token id.")
        skipped = self._vocabulary.special_ids if skip_special_tokens else ()
        size = self._vocabulary.size
        return self._vocabulary.decode([int(i) for i in ids if i < size and i not in skipped])

    @overload
    def apply_chat_template(
        self,
        messages: Json,
        tools: Sequence[Tool] | None = None,
        tokenize: Literal[True] = True,
        *,
        allow_control_tokens: bool = False,
    ) -> list[int]: ...

    @overload
    def apply_chat_template(
        self, messages: Json, tools: Sequence[Tool] | None = None, *, tokenize: Literal[False]
    ) -> str: ...

    def apply_chat_template(
        self,
        messages: Json,
        tools: Sequence[Tool] | None = None,
        tokenize: bool = True,
        *,
        allow_control_tokens: bool = False,
    ) -> list[int] | str:
        """The prompt for a chat, up to where the reply begins. A picture adds nothing here.

        A control token's name in a message is encoded as text, unless `allow_control_tokens`.
        """
        read = read_messages(messages)[0]
        if not tokenize:
            return self._as_text(self._render(read, tools))
        controls = None if allow_control_tokens else self._controls
        if controls:
            read, tools = controls.escape(read, tools, sys.maxsize)
        with encoding(controls, None):
            return [t for t in self._encode_parts(self._render(read, tools)) if isinstance(t, int)]

    def _encode_within(
        self, text: str, limit: PromptLimit, add_special_tokens: bool = True
    ) -> list[int]:
        with encoding(None, limit):
            return self._encoder.encode(text, add_special_tokens=add_special_tokens)

    def _as_text(self, parts: Parts) -> str:
        # A run of ids is decoded at once: a single token may be part of a word or a character.
        texts = []
        for are_ids, group in itertools.groupby(parts, lambda part: isinstance(part, int)):
            run: list[Any] = [part for part in group if not isinstance(part, PictureSlot)]
            texts.append(self.decode(run) if are_ids else "".join(run))
        return "".join(texts)

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> Parts:
        """Render a chat. If it was escaped, check that the template assembled no control token."""
        prompt = self._render_unchecked(messages, tools)
        if is_escaped():
            self._reassembly.check(prompt, messages, tools, self._render_unchecked)
        return prompt

    def _render_unchecked(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> Parts:
        if self._conversation.render is None:
            raise RequestError(
                "This model has no chat template, so it only completes text. Use `modelbay run` "
                "or completions, or give it a template with --conv-template."
            )
        try:
            prompt = self._conversation.render(messages, tools)
        except RequestError as error:
            error.args = (unmarked(str(error)),)
            raise
        return [prompt] if isinstance(prompt, str) else prompt

    def _encode_parts(self, parts: Parts) -> list[int | PictureSlot]:
        tokens: list[int | PictureSlot] = []
        for part in parts:
            tokens += self._encoder.encode(part) if isinstance(part, str) else [part]
        return tokens

    @functools.cached_property
    def _traits(self) -> TemplateTraits:
        """How the chat template handles thinking and tool calls."""

        def render(messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
            with encoding(None, None):
                return self._as_text(self._render(messages, tools))

        stops = [*filter(None, (self.decode([t]) for t in self.stop_token_ids)), *self._stop_texts]
        return TemplateTraits(render, self._conversation, self._vocabulary, stops)

    @functools.cached_property
    def _closing(self) -> list[int]:
        """The tokens that end every text, such as an encoder's separator."""
        framed = self._encoder.stretches.framed([-1])
        return framed[framed.index(-1) + 1 :]

    @functools.cached_property
    def _infill(self) -> Infill | None:
        return self._conversation.infill or usual_infill(self._vocabulary)

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        """The control tokens: the special tokens, and any tags that the chat format writes.

        Not every tag is marked special, so they are found by rendering sample chats.
        """
        roles = ("system", "user", "assistant", "user", "tool")
        *chat, result = (
            {"role": role, "content": "a", "tool_call_id": _CALL["id"]} for role in roles
        )
        asked = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        plain = [*self.stop_token_ids, *self._sample(chat, None), *self._sample(chat[1:], None)]
        with_tools = self._sample([chat[1], asked, result], [_TOOL])
        turns = self._tags(plain)
        stretches = self._encoder.stretches
        for token in stretches.added:
            # Neither the unknown token nor a name of one character can be spelt another way.
            unknown = token.name.lower().strip("<>[]|") == "unk"
            if token.special and not unknown and len(token.name.strip()) > 1:
                turns[token.name] = token.id
        turns |= {name: t for t in set(turns.values()) if (name := stretches.piece_name(t))}
        return ControlTokens(
            stretches, turns, self._tags(with_tools), self._conversation.placeholders
        )

    @functools.cached_property
    def _reassembly(self) -> ReassemblyCheck:
        return ReassemblyCheck(self._controls, self._conversation.placeholders)

    def _sample(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> list[int]:
        """The ids of a sample chat, or none if the format refuses it."""
        with encoding(None, None), contextlib.suppress(RequestError):
            tokens = self._encode_parts(self._render(messages, tools))
            return [token for token in tokens if isinstance(token, int)]
        return []

    def _tags(self, ids: Iterable[int]) -> dict[str, int]:
        """Those of `ids` that look like tags, by name."""
        vocabulary = self._vocabulary
        names = {
            vocabulary.token_bytes(token).decode(errors="replace"): token
            for token in set(ids)
            if token < vocabulary.size
        }
        # Thinking tags are left out: earlier replies hold them, and templates look for them there.
        return {
            name: token
            for name, token in names.items()
            if is_tag(name) and "think" not in name.lower() and vocabulary.token_id(name) == token
        }
