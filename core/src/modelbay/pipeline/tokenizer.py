"""A model's tokenizer and chat format, put together from its files and its plugin."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from modelbay.checkpoint.files import decode_text, read_whole
from modelbay.errors import ModelbayError, RequestError
from modelbay.paths import user_path
from modelbay.pipeline.source import ModelName, Source
from modelbay.plugin import ChatFormat, ChatTemplate, Conversation, Vocabulary
from modelbay.registry.discovery import installed_plugins
from modelbay.registry.probe import load_family
from modelbay.text.encoding import PromptVocabulary
from modelbay.text.formats import CORE_FORMATS, FormatTemplate, prefix_ids, read_inline, stops_of
from modelbay.text.readers import Readers
from modelbay.text.settings import TokenizerSettings
from modelbay.text.template import JinjaTemplate
from modelbay.text.tokenizer import Tokenizer

Choice = ChatFormat | str | None
"""A chat format, the text of a Jinja template, or `None` for the model's own."""


def load_tokenizer(
    model: ModelName,
    *,
    plugin: str | None = None,
    conv_template: str | None = None,
    original_config: ModelName | None = None,
) -> Tokenizer:
    """The tokenizer of a hub id or a folder. It needs no weights.

    `conv_template` replaces the model's chat format: a name such as `chatml`, or a Jinja file.
    """
    source = Source.open(model, plugin, original_config, tokenizer_only=True)
    return tokenizer_of(source.fetched(weights=False), conv_template)


def tokenizer_of(source: Source, conv_template: str | None) -> Tokenizer:
    settings, vocabulary, conversation = _load_own(source)
    if conv_template is None:
        choice = _saved(source, has_own=conversation.render is not None)
    else:
        choice = _find_template(source, conv_template)
    if choice is not None:
        conversation = _replaced(source, conversation, choice, vocabulary, settings)
    ids, stop_texts = stops_of(choice, vocabulary) if isinstance(choice, ChatFormat) else ([], [])
    if conv_template is None and (inline := _inline(source)):
        ids += stops_of(inline, vocabulary)[0]  # The folder may list them nowhere else.
    return Tokenizer(vocabulary, conversation, [*settings.stop_tokens(), *ids], stop_texts)


def jinja_of(source: Source, conv_template: str | None) -> str | None:
    """The text of the template that was chosen, or else of the checkpoint's own."""
    texts = TokenizerSettings(source.folder).chat_templates()
    choice = _find_template(source, conv_template) if conv_template else _saved(source, bool(texts))
    return (
        choice
        if isinstance(choice, str)
        else texts.get("default", next(iter(texts.values()), None))
    )


def uses_saved_template(source: Source) -> bool:
    """Whether the format that `gen_config` recorded is the one that a chat gets."""
    return _saved(source, has_own=_load_own(source)[2].render is not None) is not None


def _load_own(source: Source) -> tuple[TokenizerSettings, Vocabulary, Conversation]:
    """Load the model's own tokenizer and conversation, before any template replaces that."""
    settings = TokenizerSettings(source.folder)
    readers = Readers(source.folder, settings)
    own = source.family.load_tokenizer(source.config, source.folder, readers)
    vocabulary = PromptVocabulary(own)  # A plugin may encode a rendered chat itself.
    texts = settings.chat_templates()
    template = JinjaTemplate(texts, settings.named_tokens()) if texts else None
    conversation = source.family.conversation_template(source.config, vocabulary, template)
    return settings, vocabulary, conversation


def _find_template(source: Source, name: str, *, files: bool = True) -> Choice:
    """Resolve a Jinja file or a format's name. Other plugins are loaded only as a last resort."""
    if files and os.path.isfile(path := user_path(name)):
        return decode_text(read_whole(path), name)
    known: dict[str, ChatFormat | None] = {**CORE_FORMATS, **source.family.chat_formats()}
    if name in known:
        return known[name]
    for formats in _formats_of_others(source):
        known |= {key: format for key, format in formats.items() if format is not None}
        if name in known:
            return known[name]
    raise RequestError(
        f"The conversation template {name!r:.200} is neither a file that can be read nor one of "
        f"{', '.join(sorted(known, key=str.lower))}."
    )


def _formats_of_others(source: Source) -> Iterator[Mapping[str, ChatFormat | None]]:
    for plugin in installed_plugins():
        if plugin.modules and plugin.name != source.family.plugin.name:
            with contextlib.suppress(ModelbayError):  # A broken plugin must not affect this model.
                yield load_family(next(iter(plugin.modules)), plugin.name).chat_formats()


def _inline(source: Source) -> ChatFormat | None:
    """The chat format that MLC's chat config spells out in full, if any."""
    saved = source.folder.saved_template()
    return read_inline(saved.inline) if saved and saved.inline else None


def _saved(source: Source, has_own: bool) -> Choice:
    """The template that `gen_config` saved, unless the model's own takes precedence."""
    saved = source.folder.saved_template()
    if saved is None or (saved.is_fallback and has_own):
        return None
    if saved.name is None:
        return _inline(source) or saved.jinja
    with contextlib.suppress(*(RequestError,) if saved.is_fallback else ()):
        return _find_template(source, saved.name, files=False)
    return None


def _replaced(
    source: Source,
    own: Conversation,
    choice: ChatFormat | str,
    vocabulary: Vocabulary,
    settings: TokenizerSettings,
) -> Conversation:
    """The model's conversation with `choice` as its template."""
    tokens, prefix = settings.named_tokens(), []
    template: ChatTemplate
    if isinstance(choice, str):
        template = JinjaTemplate({"default": choice}, tokens)
    else:
        template = FormatTemplate(choice)
        prefix = prefix_ids(choice, vocabulary, tokens.get("bos_token"))
    if source.family.implements("preprocess_image") and own.picture_tag is None:
        # Only the plugin can place pictures.
        return source.family.conversation_template(source.config, vocabulary, template)
    return Conversation(
        render=lambda messages, tools: [*prefix, template(messages, tools)],
        stop_tokens=own.stop_tokens,
        tool_syntax=own.tool_syntax,
        thinking=own.thinking,
        infill=own.infill,
        picture_tag=own.picture_tag,
    )
