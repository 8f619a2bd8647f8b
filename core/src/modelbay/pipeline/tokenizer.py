"""A model's tokenizer and chat format, put together from its files and its plugin."""

from pathlib import Path

import attrs

from modelbay.checkpoint.folder import decode_text
from modelbay.errors import RequestError
from modelbay.pipeline.source import ModelName, Source
from modelbay.text.readers import Readers
from modelbay.text.settings import TokenizerSettings
from modelbay.text.template import NAMED_TEMPLATES, JinjaTemplate
from modelbay.text.tokenizer import Tokenizer


def load_tokenizer(
    model: ModelName, *, plugin: str | None = None, conv_template: str | None = None
) -> Tokenizer:
    """The tokenizer of a hub id or a folder. It needs no weights.

    `conv_template` replaces the model's chat format: `chatml`, `LM`, or a Jinja file.
    """
    return tokenizer_of(Source.open(model, plugin).fetched(weights=False), conv_template)


def tokenizer_of(source: Source, conv_template: str | None) -> Tokenizer:
    settings = TokenizerSettings(source.folder)
    readers = Readers(source.folder, settings)
    vocabulary = source.family.load_tokenizer(source.config, source.folder, readers)
    texts = settings.chat_templates()
    template = JinjaTemplate(texts, settings.named_tokens()) if texts else None
    conversation = source.family.conversation_template(source.config, vocabulary, template)
    if conv_template is not None:
        text, stops = NAMED_TEMPLATES.get(conv_template) or (_read_template(conv_template), ())
        conversation = attrs.evolve(
            conversation,
            render=JinjaTemplate({"default": text}, settings.named_tokens()),
            stop_tokens=(*conversation.stop_tokens, *stops),
            reply_prefix="",
        )
    return Tokenizer(vocabulary, conversation, settings.stop_tokens())


def _read_template(name: str) -> str:
    try:
        return decode_text(Path(name).expanduser().read_bytes(), name)
    except OSError as error:
        raise RequestError(
            f"The conversation template {name!r} is neither a file that can be read nor one of "
            f"{', '.join(NAMED_TEMPLATES)}."
        ) from error
