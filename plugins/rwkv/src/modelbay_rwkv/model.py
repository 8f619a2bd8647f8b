"""RWKV: each block does time mixing and then channel mixing. Both differ between versions."""

from modelbay.layers import (
    Batch,
    Embedding,
    Head,
    LanguageModel,
    LayerNorm,
    Module,
    ModuleList,
    Tensor,
)
from modelbay_rwkv import v4, v6, v7
from modelbay_rwkv.config import RWKVConfig


def mixers(config: RWKVConfig, layer: int) -> tuple[Module, Module]:
    sizes = config.hidden_size, config.intermediate_size
    match config.version:
        case 4:
            time_mixing = v4.TimeMixing(config.hidden_size, config.attention_size)
            return time_mixing, v4.ChannelMixing(*sizes)
        case 5:
            return v6.FixedTimeMixing(config), v4.ChannelMixing(*sizes)
        case 6:
            return v6.TimeMixing(config), v6.ChannelMixing(*sizes)
    return v7.TimeMixing(config, first=layer == 0), v7.ChannelMixing(*sizes)


class Block(Module):
    def __init__(self, config: RWKVConfig, layer: int) -> None:
        self.ln1, self.ln2 = (LayerNorm(config.hidden_size, config.norm_eps) for _ in range(2))
        self.attention, self.feed_forward = mixers(config, layer)
        self.gain = 2.0 ** (layer // config.halved_every) if config.halved_every else 1.0

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        for norm, mixer in ((self.ln1, self.attention), (self.ln2, self.feed_forward)):
            y = mixer(norm(x), batch)
            x = x + (y if self.gain == 1 else y * self.gain)
        return x


class RWKV(LanguageModel):
    def __init__(self, config: RWKVConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.pre_ln = LayerNorm(config.hidden_size, config.norm_eps)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = LayerNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.pre_ln(self.embed_tokens(tokens))
