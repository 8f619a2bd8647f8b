"""Qwen3 under another name, with every hook of modelbay 0.1."""

import attrs
import numpy as np

from modelbay.plugin import (
    ChatFormat,
    CheckpointError,
    Conversation,
    Fuse,
    Ignore,
    MlcImport,
    ModelConfig,
    Precision,
    Quantization,
    Rename,
    Role,
    ToolSyntax,
    hookimpl,
    read_rope,
)


@attrs.frozen(kw_only=True)
class FrozenConfig(ModelConfig):
    inner: int
    activation: str
    eps: float
    tied: bool


@hookimpl
def parse_config(settings, checkpoint):
    settings.require("attention_bias", False)
    if checkpoint.settings("extra.json").flag("exotic", False):
        raise settings.error("model_type", "its exotic variant is not supported")
    head_dim, context = settings.size("head_dim"), settings.size("max_position_embeddings")
    return FrozenConfig(
        layers=settings.size("num_hidden_layers"),
        hidden_size=settings.size("hidden_size"),
        heads=settings.size("num_attention_heads"),
        kv_heads=settings.optional_size("num_key_value_heads", 1),
        head_dim=head_dim,
        vocab_size=settings.size("vocab_size"),
        context_length=context,
        rope=read_rope(settings, head_dim=head_dim, context_length=context),
        inner=settings.size("intermediate_size"),
        activation=settings.activation("hidden_act", "silu"),
        eps=settings.positive("rms_norm_eps", 1e-6),
        tied=settings.flag("tie_word_embeddings", False),
    )


@hookimpl
def build_model(config):
    from modelbay_frozen.model import Frozen

    return Frozen(config)


@hookimpl
def parameter_map(config):
    return [
        Rename("^model", ""),
        Rename("embed_tokens", "table"),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("mlp.gate_up_proj", parts=("gate_proj", "up_proj")),
        Ignore("rotary_emb.inv_freq", because="the config determines it"),
    ]


@hookimpl
def quantization_map(config, quantization):
    if quantization.startswith("q3"):
        raise CheckpointError("Three bits are too few for this family.")
    return {Role.HEAD: Precision.AT_LEAST_16_BITS, "self_attn.o_proj": Precision.FLOAT32}


def _symmetric(groups, bits):
    scales = np.abs(groups).max(axis=1) / (2 ** (bits - 1) - 1)
    return np.rint(groups / np.maximum(scales, 1e-9)[:, None]), scales


@hookimpl
def quantizations(config):
    return [Quantization(name="even", body="int8", edges="int8", rounding=_symmetric)]


@hookimpl
def load_tokenizer(config, checkpoint, readers):
    return readers.default() if readers.format() == "tokenizer.json" else None


@hookimpl
def conversation_template(config, vocabulary, template):
    def render(messages, tools):
        return [vocabulary.token_id("<s>"), template(messages, tools)]

    syntax = ToolSyntax(start="<call>", end="</call>")
    return Conversation(render=render, stop_tokens=("<|im_end|>",), tool_syntax=syntax)


@hookimpl
def chat_formats():
    return {"frozen": ChatFormat(user="Q: {content}\n", assistant="A: {content}\n", reply="A:")}


@hookimpl
def preprocess_image(config, checkpoint, image):
    return None


@hookimpl
def import_mlc(settings, checkpoint):
    return MlcImport(config=dict(settings.values), rules=[Rename("^transformer", "model")])
