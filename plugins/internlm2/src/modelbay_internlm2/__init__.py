"""InternLM2 and InternLM2.5 for modelbay."""

import functools
from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Conversation,
    Fuse,
    GgufImport,
    Ignore,
    MlcImport,
    Regroup,
    Rename,
    Rule,
    Settings,
    Vocabulary,
    hookimpl,
)
from modelbay_internlm2 import prompt
from modelbay_internlm2.config import InternLM2Config
from modelbay_internlm2.gguf import read_gguf
from modelbay_internlm2.mlc import read_mlc

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> InternLM2Config:
    return InternLM2Config.read(settings)


@hookimpl
def build_model(config: InternLM2Config) -> "LanguageModel":
    from modelbay_internlm2.model import InternLM2

    return InternLM2(config)


@hookimpl
def parameter_map(config: InternLM2Config) -> list[Rule]:
    size = config.head_dim
    return [
        Rename("^model", ""),
        Rename("^tok_embeddings", "embed_tokens"),
        Rename("^output", "lm_head"),
        # Each key/value head is stored after the query heads that it serves.
        Regroup("wqkv", rows=(config.heads // config.kv_heads * size, size, size)),
        Rename("wqkv", "qkv_proj"),
        Rename("wo", "o_proj"),
        Fuse("feed_forward.gate_up_proj", parts=("w1", "w3")),
        Rename("w2", "down_proj"),
        Ignore("rotary_emb.inv_freq", because="the config determines it"),
    ]


@hookimpl
def conversation_template(vocabulary: Vocabulary, template: ChatTemplate | None) -> Conversation:
    # The first chat checkpoints do not list the token with which their template ends a turn.
    stops = ("<|im_end|>", "[UNUSED_TOKEN_145]")
    if template is None or vocabulary.token_id("<|plugin|>") is None:
        return Conversation(render=template, stop_tokens=stops)
    render = functools.partial(prompt.render, template)
    return Conversation(render=render, stop_tokens=stops, tool_syntax=prompt.TOOL_SYNTAX)


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
