"""The parameter rules for one block, shared by the model and its draft head."""

from modelbay.plugin import Fuse, Regroup, Reshape, Rule, Transpose, expert_rules
from modelbay_qwen3_5.config import Qwen35Config


def block_rules(config: Qwen35Config) -> list[Rule]:
    delta = config.delta
    group = delta.value_heads // delta.key_heads
    key, values = delta.key_size, group * delta.value_size
    rules: list[Rule] = [
        # Qwen3-Next fuses these two, interleaved by key head. Qwen3.5 stores their parts
        # separately.
        Regroup("in_proj_qkvz", rows=(key, key, values, values)),
        Regroup("in_proj_ba", rows=(group, group)),
        Fuse("in_proj_qkvz", parts=("in_proj_qkv", "in_proj_z")),
        Fuse("in_proj_ba", parts=("in_proj_b", "in_proj_a")),
        Reshape("conv1d.weight", (-1, delta.conv_size)),
        Transpose("conv1d.weight"),
        # Each head's query is followed by its gate.
        Regroup("self_attn.q_proj", rows=(config.head_dim, config.head_dim)),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
    ]
    if config.mixture:
        rules += expert_rules(width=config.hidden_size, inner=config.mixture.inner)
    return rules
