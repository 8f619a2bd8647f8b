"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import GgufImport, Ignore, Rename, Reshape, Rule, Settings
from modelbay_rwkv.config import HALVED_EVERY

_KEYS = {
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "wkv.head_size": "head_size",
    "rescale_every_n_layers": HALVED_EVERY,
    "time_mix_extra_dim": "time_mix_extra_dim",
    "time_decay_extra_dim": "time_decay_extra_dim",
    "attention.decay_lora_rank": "decay_low_rank_dim",
    "attention.iclr_lora_rank": "a_low_rank_dim",
    "attention.value_residual_mix_lora_rank": "v_low_rank_dim",
    "attention.gate_lora_rank": "gate_low_rank_dim",
}
_BOTH = {
    "^token_embd_norm": "pre_ln",
    "input_layernorm": "ln1",
    "attn_norm_2": "ln2",
    "time_mix_lerp_fused.weight": "attention.shares",
    **{f"channel_mix_{name}": f"feed_forward.{name}" for name in ("key", "value", "receptance")},
}
_SIX = {
    **{f"time_mix_{n}": f"attention.{n}" for n in ("key", "value", "receptance", "gate", "output")},
    **{f"time_mix_lerp_{n}.weight": f"attention.time_maa_{n}" for n in "xwkvrg"},
    **{f"channel_mix_lerp_{n}.weight": f"feed_forward.time_maa_{n}" for n in "kr"},
    "time_mix_first.weight": "attention.time_faaaa",
    "time_mix_decay.weight": "attention.time_decay",
    "time_mix_w1": "attention.shares_down",
    "time_mix_w2": "attention.shares_up",
    "time_mix_decay_w1": "attention.decay_down",
    "time_mix_decay_w2": "attention.decay_up",
    "time_mix_ln": "attention.ln_x",
}
_SEVEN = {
    **{f"time_mix_{n}": f"attention.{n[0]}_proj" for n in ("key", "value", "receptance", "output")},
    **{f"time_mix_{n}0.weight": f"attention.{n}_lora.up.bias" for n in "wav"},
    **{f"time_mix_{n}1": f"attention.{n}_lora.down" for n in "wavg"},
    **{f"time_mix_{n}2": f"attention.{n}_lora.up" for n in "wavg"},
    **{f"time_mix_{n}.weight": f"attention.{n}" for n in ("k_k", "k_a", "r_k")},
    "channel_mix_lerp_k.weight": "feed_forward.x_k",
    "time_mix_ln": "attention.g_norm",
}


def read_gguf(settings: Settings) -> GgufImport:
    sixth = settings.text("model_type") == "rwkv6"
    rules: list[Rule] = [Rename(*pair) for pair in (_BOTH | (_SIX if sixth else _SEVEN)).items()]
    rules.append(Reshape("shares", (-1,)))
    if sixth:
        rules.append(Reshape("shares_up", (-1, settings.size("time_mix_extra_dim"))))
    else:
        rules.append(Ignore("layers.0.attention.v_lora", because="it only fills a place"))
    return GgufImport(keys=_KEYS, rules=rules)
