"""The rules that map each version's tensors to the model's parameters."""

from modelbay.plugin import Fuse, Rename, Reshape, Rule, Transpose
from modelbay_rwkv.config import RWKVConfig

_UP_TO_SIX = {
    "^rwkv": "",
    # Moved out of the first block, so that all blocks are alike.
    "^blocks.0.pre_ln": "pre_ln",
    "^blocks": "layers",
    "^ln_out": "norm",
    "^head": "lm_head",
}
_SIX = {
    "time_maa_w1": "shares_down.weight",
    "time_maa_w2": "shares_up.weight",
    "time_decay_w1": "decay_down.weight",
    "time_decay_w2": "decay_up.weight",
}
_SEVEN = {
    "^layers.0.pre_norm": "pre_ln",
    "attn_norm": "ln1",
    "ffn_norm": "ln2",
    "attn": "attention",
    "ffn": "feed_forward",
    "lora.0": "down",
    "lora.2": "up",
    "x_x": "shares",
}


def rules_for(config: RWKVConfig) -> list[Rule]:
    names = _SEVEN if config.version == 7 else _UP_TO_SIX
    rules: list[Rule] = [Rename("^model", ""), *(Rename(*pair) for pair in names.items())]
    rules.append(Rename("^embeddings", "embed_tokens"))
    if config.version == 7:
        shares = [f"x_{name}" for name in "rwkvag"]
        return [*rules, *_flat("shares", "r_k", *shares), Fuse("attention.shares", parts=shares)]
    if config.version == 6:
        shares = [f"time_maa_{name}" for name in "wkvrg"]
        rules += [rule for pair in _SIX.items() for rule in (Transpose(pair[0]), Rename(*pair))]
        rules += _flat("time_maa_x", "time_decay", *shares)
        return [*rules, Fuse("attention.shares", parts=shares)]
    return rules + _flat(*(f"time_mix_{name}" for name in ("key", "value", "receptance", "gate")))


def _flat(*names: str) -> list[Rule]:
    return [Reshape(name, (-1,)) for name in names]
