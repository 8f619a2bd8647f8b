"""A model's tokenizer, chat format and sampling defaults, as data for a host that has no Python."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np

from modelbay.engine.decoding.bans import Bans
from modelbay.engine.decoding.generation_config import read_generation_config
from modelbay.errors import CheckpointError, ModelbayError, RequestError
from modelbay.json_types import JsonObject
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import jinja_of, tokenizer_of
from modelbay.plugin import Message
from modelbay.text.reply.format import ReplyFormat
from modelbay.text.settings import TokenizerSettings
from modelbay.text.template import JinjaTemplate
from modelbay.text.tokenizer import Tokenizer

_TEXTS = {
    "system": "Answer briefly.",
    "user": " What's 12345 × 6?\n\n  Grüße, 世界 😀 ",
    "assistant": "It is 74070. ",
}
_TURNS = ("user", "assistant") * 2 + ("user",)
_CHATS = [
    [{"role": role, "content": _TEXTS[role]} for role in (*opening, *_TURNS[:count])]
    for opening in ((), ("system",))
    for count in (1, 3, 5)
]
"""Sample chats, for which a bundle must give the same token ids as the engine."""
_INFERRED = """\
{%- set has_system = messages[0].role == 'system' -%}
{%- if has_system -%}
  {{- SYSTEM + (messages[0].content FILTER) + AFTER_SYSTEM -}}
{%- else -%}
  {{- OPENING -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- set asks = loop.index0 % 2 == 0 -%}
  {%- if message.role != ('user' if asks else 'assistant') or (loop.last and not asks) -%}
    {{- raise_exception('The user and the assistant must take turns, and the user be last.') -}}
  {%- endif -%}
  {{- (message.content FILTER) + (ENDING if loop.last else (TO_REPLY if asks else TO_USER)) -}}
{%- endfor -%}
"""
"""The template for a plugin's chat format. `_inferred` fills in the words in capitals."""


@attrs.frozen
class ChatData:
    """A bundle's files for chatting, and their part of settings.json."""

    files: dict[str, bytes]
    settings: JsonObject


def chat_data(source: Source, conv_template: str | None) -> ChatData:
    tokenizer = tokenizer_of(source, conv_template)
    if not tokenizer.has_chat_template:
        raise RequestError(
            f"{source.name} has no chat template, and a bundle only chats. Give it one with "
            "--conv-template."
        )
    vocabulary, controls = tokenizer._vocabulary, tokenizer._controls.by_name
    if (file := tokenizer._encoder.stretches.as_json()) is None:
        raise CheckpointError(
            f"The tokenizer of {source.name} is its plugin's own code, which a bundle cannot hold. "
            "Add the publisher's tokenizer.json to the folder."
        )
    _drop_unreachable(file, tokenizer)
    _add_controls(file, controls)
    file["pre_tokenizer"] = _with_all_digits(file["pre_tokenizer"])
    variables = TokenizerSettings(source.folder).named_tokens()
    template, prefix = _template(source, conv_template, tokenizer, file, variables)
    format = tokenizer._traits.format(calls=False)
    shown = set(format.control_tokens(vocabulary, calls=False).values())
    pieces = [
        b""
        if token >= vocabulary.size or (token in vocabulary.special_ids and token not in shown)
        else vocabulary.token_bytes(token)
        for token in range(source.config.vocab_size)
    ]
    starts = np.cumsum([4 * (len(pieces) + 1), *map(len, pieces)]).astype("<u4")
    spaced = next((token for token, piece in enumerate(pieces) if piece[:1] == b" "), None)
    # SentencePiece's first space is only the mark of a word's start.
    drops_space = spaced is not None and not vocabulary.decode([spaced]).startswith(" ")
    sampling, stop_strings = _sampling(source)
    chat = {
        "variables": variables,
        "prefix": prefix,
        "controls": controls,
        "stop_tokens": tokenizer.stop_token_ids,
        "stop_strings": [*tokenizer._stop_texts, *stop_strings],
        "reply_prefix": " " * drops_space + tokenizer._conversation.reply_prefix,
        "thinking": _thinking(format),
    }
    files = {
        "tokenizer.json": json.dumps(file, ensure_ascii=False, separators=(",", ":")).encode(),
        "vocabulary.bin": starts.tobytes() + b"".join(pieces),
        "chat_template.jinja": template.encode(),
    }
    return ChatData(files, {"chat": chat, "sampling": sampling})


def _drop_unreachable(file: JsonObject, tokenizer: Tokenizer) -> None:
    """Drop the special tokens whose names the engine encodes as plain text in a message."""
    controls = tokenizer._controls.ids
    others = [
        each for each in file["added_tokens"] if each["special"] and each["id"] not in controls
    ]
    typed = " ".join(["Hi", *(each["content"] for each in others)])
    with contextlib.suppress(RequestError):
        made = set(tokenizer.apply_chat_template([{"role": "user", "content": typed}]))
        gone = {each["id"] for each in others} - made
        file["added_tokens"] = [each for each in file["added_tokens"] if each["id"] not in gone]


def _add_controls(file: JsonObject, controls: dict[str, int]) -> None:
    """List every control token as an added token, where a host looks for it.

    A host only encodes, so the steps for decoding are dropped.
    """
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)
    known = {token["id"] for token in file["added_tokens"]}
    missing = ((name, token) for name, token in controls.items() if token not in known)
    file["added_tokens"] += [{"id": token, "content": name, **flags} for name, token in missing]
    file["post_processor"] = file["decoder"] = None


def _with_all_digits(step: JsonObject | None) -> JsonObject | None:
    """Replace a `Digits` pre-tokenizer by a regex, since the hosts' version knows only 0 to 9."""
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return {"type": "Sequence", "pretokenizers": list(map(_with_all_digits, steps))}
        case {"type": "Digits", "individual_digits": alone}:
            pattern = {"Regex": r"\p{N}" if alone else r"\p{N}+"}
            return {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return step


def _template(
    source: Source,
    conv_template: str | None,
    tokenizer: Tokenizer,
    file: JsonObject,
    variables: dict[str, str],
) -> tuple[str, list[int]]:
    """A Jinja template that gives the engine's ids, and the ids (such as BOS) before its text."""
    expected: list[tuple[list[Message], list[int]]] = []
    for chat in _CHATS:
        with contextlib.suppress(RequestError):  # Some formats have no system message.
            expected.append((list(chat), tokenizer.apply_chat_template(chat)))
    if not expected:
        tokenizer.apply_chat_template(_CHATS[0])  # Raises the format's own refusal.
    encode = _encoder(file, tokenizer)
    for text in filter(None, [jinja_of(source, conv_template), *_inferred(tokenizer)]):
        with contextlib.suppress(ModelbayError):
            render = JinjaTemplate({"default": text}, variables)
            pairs = [(encode(render(chat, None)), ids) for chat, ids in expected]
            prefix = pairs[0][1][: max(len(pairs[0][1]) - len(pairs[0][0]), 0)]
            if all(prefix + ours == theirs for ours, theirs in pairs):
                return text, prefix
    raise CheckpointError(
        f"The chat format or the tokenizer of {source.name} cannot be written as a Jinja template "
        "and a tokenizer.json that give the same tokens. Give a template with --conv-template, or "
        "add the publisher's tokenizer.json to the folder."
    )


def _encoder(file: JsonObject, tokenizer: Tokenizer) -> Callable[[str], list[int]]:
    """Encodes text as a host would with this tokenizer.json."""
    import tokenizers

    if file["model"]["type"] == "WordLevel":  # The hosts match it as the engine does.
        return tokenizer._vocabulary.encode
    # The library numbers added tokens itself, unless the model has them.
    model, added = dict(file["model"]), {t["content"]: t["id"] for t in file["added_tokens"]}
    if isinstance(model["vocab"], dict):
        model["vocab"] = model["vocab"] | added
    exported = tokenizers.Tokenizer.from_str(json.dumps(file | {"model": model}))
    return lambda text: exported.encode(text, add_special_tokens=False).ids


def _inferred(tokenizer: Tokenizer) -> Iterator[str]:
    """Candidate templates for a plugin's chat format, from the text it puts around messages."""

    def around(*roles: str) -> list[str]:
        chat = [{"role": role, "content": "QQQ"} for role in roles]
        with contextlib.suppress(RequestError):
            parts = tokenizer._render(chat, None)
            return tokenizer._as_text(parts[_leading_ids(parts) :]).split("QQQ")
        return []

    plain, with_system = around("user", "assistant", "user"), around("system", "user")
    if len(plain) != 4:
        return
    pieces = dict(zip(("OPENING", "TO_REPLY", "TO_USER", "ENDING"), plain, strict=True))
    values = {name: json.dumps(text, ensure_ascii=False) for name, text in pieces.items()}
    refusal = "raise_exception('This model takes no system message.')"
    for name, text in zip(("SYSTEM", "AFTER_SYSTEM"), with_system or ["", ""], strict=False):
        values[name] = json.dumps(text, ensure_ascii=False) if len(with_system) == 3 else refusal
    # A space after the first control token may be SentencePiece's own, so try without it too.
    marked = [f'"{name} ' for name in tokenizer._controls.by_name]
    unmarked = {
        key: values[key].replace(start, start[:-1], 1)
        for key, start in itertools.product(("OPENING", "SYSTEM"), marked)
        if values[key].startswith(start)
    }
    for openings, trimming in itertools.product(({}, unmarked), ("", "| trim")):
        filled = values | openings | {"FILTER": trimming}
        yield re.sub(r"\b[A-Z_]{5,}\b", lambda name: filled[name[0]], _INFERRED)  # noqa: B023


def _leading_ids(parts: Sequence[object]) -> int:
    """How many token ids, such as BOS, come before the first text."""
    return next((number for number, part in enumerate(parts) if not isinstance(part, int)), 0)


def _thinking(format: ReplyFormat) -> JsonObject | None:
    if (marks := format.thinking) is None:
        return None
    headers = []
    if channels := format.channels:
        headers = [channels.start, channels.channel + channels.answer + channels.message]
    return {"start": marks.start.strip(), "end": marks.end.strip(), "headers": headers}


def _sampling(source: Source) -> tuple[JsonObject, tuple[str, ...]]:
    """The checkpoint's defaults, and its stop strings."""
    config = read_generation_config(source.folder)
    usual = config.sampling
    rare = usual.typical_p < 1 or usual.epsilon_cutoff or usual.eta_cutoff
    if config.unsupported or rare or attrs.evolve(usual.bans, suppress_tokens=()) != Bans():
        cause = config.unsupported or "The model's generation_config.json sets a rare option"
        raise CheckpointError(
            f"{cause}, which a bundle's host does not apply. Keep only temperature, top_k, top_p, "
            "min_p, repetition_penalty, suppress_tokens, stop_strings and max_new_tokens there."
        )
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    own = {"states_top_k": config.states_top_k, "max_tokens": config.max_new_tokens}
    suppressed = [t for t in usual.bans.suppress_tokens if t < source.config.vocab_size]
    sampling = {name: getattr(usual, name) for name in names} | own | {"suppressed": suppressed}
    return sampling, config.stop_strings
