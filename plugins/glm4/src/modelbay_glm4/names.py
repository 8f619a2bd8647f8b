"""The parameter rules for one block, shared by the model and its draft head."""

from modelbay.plugin import Fuse, Rule, expert_rules
from modelbay_glm4.config import Glm4Config


def block_rules(config: Glm4Config) -> list[Rule]:
    qkv = Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj"))
    return [
        *(config.latent.rules() if config.latent else [qkv]),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
        *expert_rules(width=config.hidden_size, inner=config.expert_size),
    ]
