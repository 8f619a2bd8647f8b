"""GPT-2 and GPT-BigCode for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    GgufImport,
    Ignore,
    Precision,
    Regroup,
    Rename,
    Rule,
    Settings,
    Transpose,
    hookimpl,
)
from modelbay_gpt2.config import GPT2Config
from modelbay_gpt2.gguf import read_gguf

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> GPT2Config:
    return GPT2Config.read(settings)


@hookimpl
def build_model(config: GPT2Config) -> "LanguageModel":
    from modelbay_gpt2.model import GPT2

    return GPT2(config)


@hookimpl
def parameter_map(config: GPT2Config) -> list[Rule]:
    layout: list[Rule] = []
    if not config.bigcode:  # GPT-2 stores its matrices as [inputs, outputs].
        layout = [Transpose("attn"), Transpose("mlp")]
    elif config.kv_heads > 1:  # Without multi_query, the rows go q, k, v for each head.
        layout = [Regroup("c_attn", rows=[config.head_dim] * 3)]
    return [
        Ignore("attn.bias", because="it is the causal mask"),
        Ignore("attn.masked_bias", because="it is the causal mask"),
        *layout,
        Rename("^transformer", ""),
        Rename("^wte", "embed_tokens"),
        Rename("^h", "layers"),
        Rename("attn.c_attn", "attn.qkv_proj"),
        Rename("attn.c_proj", "attn.o_proj"),
        Rename("mlp.c_fc", "mlp.fc1"),
        Rename("mlp.c_proj", "mlp.fc2"),
        Rename("^ln_f", "norm"),
    ]


@hookimpl
def quantization_map(config: GPT2Config) -> dict[str, Precision]:
    # The position table is small and a token reads one row, so quantizing it saves nothing.
    least = {"wpe": Precision.AT_LEAST_16_BITS}
    if not config.bigcode:
        # A few of GPT-2's final channels are huge, and magnify any rounding in the head.
        least["lm_head"] = Precision.AT_LEAST_16_BITS
    return least


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    plain = ChatFormat(stops=["<|endoftext|>"])
    return {"gpt2": plain, "gpt_bigcode": plain}


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
