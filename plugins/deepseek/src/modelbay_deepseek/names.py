"""The parameter rules for one block, shared by the model and its draft head."""

from modelbay.plugin import Fuse, Rule, expert_rules
from modelbay_deepseek.config import DeepSeekConfig


def block_rules(config: DeepSeekConfig) -> list[Rule]:
    return [
        *config.latent.rules(),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
        *expert_rules(width=config.hidden_size, inner=config.expert_size),
    ]
