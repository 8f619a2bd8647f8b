"""gpt-oss for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    Channels,
    ChatTemplate,
    Conversation,
    Fuse,
    GgufImport,
    Rename,
    Reorder,
    Reshape,
    Rule,
    Settings,
    Stack,
    Transpose,
    Vocabulary,
    hookimpl,
)
from modelbay_gpt_oss.config import GptOssConfig
from modelbay_gpt_oss.gguf import read_gguf

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> GptOssConfig:
    return GptOssConfig.read(settings)


@hookimpl
def build_model(config: GptOssConfig) -> "LanguageModel":
    from modelbay_gpt_oss.model import GptOss

    return GptOss(config)


@hookimpl
def parameter_map(config: GptOssConfig) -> list[Rule]:
    rules: list[Rule] = [
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
    ]
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        rules += [
            Transpose(name),  # Float experts are [expert, input, output]; MXFP4 is left alone.
            Rename(name, f"{name}.weight"),
            Reshape(f"{name}_bias", (-1,)),
            Rename(f"{name}_bias", f"{name}.bias"),
        ]
    # The checkpoint interleaves each expert's gate and up rows.
    rows = 2 * config.intermediate_size
    gates_first = [*range(0, rows, 2), *range(1, rows, 2)]
    return [
        *rules,
        Reorder("experts.gate_up_proj", gates_first, repeats=config.experts),
        # A GGUF file stores gate and up separately.
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
        Stack("experts"),
    ]


@hookimpl
def conversation_template(vocabulary: Vocabulary, template: ChatTemplate | None) -> Conversation:
    harmony = Channels() if vocabulary.token_id("<|channel|>") is not None else None
    return Conversation(render=template, stop_tokens=("<|return|>", "<|call|>"), thinking=harmony)


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
