"""ChatGLM2, ChatGLM3 and GLM-4 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
    GgufImport,
    Ignore,
    MlcImport,
    Regroup,
    Rename,
    Rule,
    Settings,
    TokenizerReaders,
    Vocabulary,
    hookimpl,
)
from modelbay_chatglm.config import GLMConfig
from modelbay_chatglm.gguf import read_gguf
from modelbay_chatglm.mlc import read_mlc
from modelbay_chatglm.prompt import choose_conversation
from modelbay_chatglm.tokenizer import read_vocabulary

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> GLMConfig:
    if settings.text("model_type") == "glm":
        return GLMConfig.read_transformers(settings)
    return GLMConfig.read_publisher(settings, checkpoint.settings("tokenizer_config.json"))


@hookimpl
def build_model(config: GLMConfig) -> "LanguageModel":
    from modelbay_chatglm.model import GLM

    return GLM(config)


@hookimpl
def parameter_map(config: GLMConfig) -> list[Rule]:
    by_head = [Regroup("query_key_value", rows=[config.head_dim] * 3)] if config.qkv_by_head else []
    return [
        Ignore("inv_freq", because="the config determines it"),
        # The publisher's layout.
        *by_head,
        Rename("^transformer", ""),
        Rename("^embedding.word_embeddings", "embed_tokens"),
        Rename("^encoder.layers", "layers"),
        Rename("self_attention.query_key_value", "self_attn.qkv_proj"),
        Rename("self_attention.dense", "self_attn.o_proj"),
        Rename("dense_h_to_4h", "gate_up_proj"),
        Rename("dense_4h_to_h", "down_proj"),
        Rename("^encoder.final_layernorm", "norm"),
        Rename("^output_layer", "lm_head"),
        # transformers' layout.
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
    ]


@hookimpl
def load_tokenizer(readers: TokenizerReaders) -> Vocabulary:
    return read_vocabulary(readers)


@hookimpl
def conversation_template(
    config: GLMConfig, vocabulary: Vocabulary, template: ChatTemplate | None
) -> Conversation:
    return choose_conversation(config, vocabulary, template)


@hookimpl
def chat_formats() -> dict[str, ChatFormat | None]:
    # MLC-LLM gives every generation the prompt of ChatGLM2, and token ids that GLM-4 lacks.
    return {"glm": None}


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
