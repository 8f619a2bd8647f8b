"""Gemma 4: a decoder with per-layer head sizes, shared KV caches and per-layer embeddings."""

from modelbay.layers import (
    Batch,
    Embedding,
    ExpertMLPs,
    Formula,
    GatedMLP,
    Head,
    KVCache,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    Parameter,
    Patches,
    RMSNorm,
    Tensor,
    attend,
    gather,
    op,
    rotate,
    rowwise,
    spec,
    top_k,
)
from modelbay.plugin import Role
from modelbay_gemma4.config import Gemma4Config, LayerConfig
from modelbay_gemma4.vision import VisionTower

PER_LAYER = "per_layer_inputs"
"""The stream of all layers' per-layer embeddings, concatenated, with the next layer's first."""


class Attention(Module):
    def __init__(self, config: Gemma4Config, layer: LayerConfig, cache: KVCache | bool) -> None:
        self.heads, self.layer, self.cache = config.heads, layer, cache
        self.both_ways = config.pictures_see_both_ways and layer.window is not None
        width, size, bias = config.hidden_size, layer.head_dim, config.attention_bias
        heads = config.heads + (layer.projections - 1) * layer.kv_heads
        self.qkv_proj = Linear(width, heads * size, bias=bias)
        self.q_norm = RMSNorm(size, config.norm_eps)
        if layer.reads is None:
            self.k_norm = RMSNorm(size, config.norm_eps)
            self.v_norm = RMSNorm(size, config.norm_eps, weight=False)
        self.o_proj = Linear(config.heads * size, width, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        layer, k, v = self.layer, None, None
        q = self.qkv_proj(x).reshape(batch.tokens, -1, layer.head_dim)
        if layer.reads is None:
            q, kv = op.split(q, [self.heads], axis=1)
            k, v = (kv, kv) if layer.keys_as_values else op.split(kv, 2, axis=1)
            k, v = rotate(self.k_norm(k), layer.rope, batch), self.v_norm(v)
        q = rotate(self.q_norm(q), layer.rope, batch)
        y = attend(
            q,
            k,
            v,
            batch,
            scale=1.0,
            window=layer.window,
            both_ways=self.both_ways,
            cache=self.cache,
        )
        return self.o_proj(y.reshape(batch.tokens, -1))


class Router(Module):
    def __init__(self, config: Gemma4Config) -> None:
        self.width, self.chosen = config.hidden_size, config.chosen
        self.norm = RMSNorm(self.width, config.norm_eps, weight=False)
        self.scale = Parameter((self.width,), "float32")
        self.proj = Linear(self.width, config.experts, role=Role.ROUTER)
        self.per_expert_scale = Parameter((config.experts,), "float32")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.proj(self.norm(x) * self.scale * self.width**-0.5)
        ids = top_k(logits, self.chosen)
        scales = rowwise(lambda own, all_: all_.gather(own), ids, self.per_expert_scale)
        return ids, op.softmax(gather(logits, ids)) * scales


class Block(Module):
    def __init__(self, config: Gemma4Config, layer: LayerConfig, cache: KVCache | bool) -> None:
        self.config, width, activation = config, config.hidden_size, config.activation

        def norm() -> RMSNorm:
            return RMSNorm(width, config.norm_eps)

        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = Attention(config, layer, cache)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        self.mlp = GatedMLP(width, layer.intermediate_size, activation)
        if config.experts:
            self.router = Router(config)
            self.experts = ExpertMLPs(width, config.expert_size, activation, count=config.experts)
            self.pre_feedforward_layernorm_2 = norm()
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm(), norm()
        if size := config.per_layer_size:
            self.per_layer_input_gate = Linear(width, size, activation=activation)
            self.per_layer_projection = Linear(size, width)
            self.post_per_layer_input_norm = norm()
        self.layer_scalar = Parameter((1,), "float32")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), batch))
        y = self.mlp(self.pre_feedforward_layernorm(x))
        if self.config.experts:
            routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x))
            y = self.post_feedforward_layernorm_1(y) + self.post_feedforward_layernorm_2(routed)
        x = x + self.post_feedforward_layernorm(y)
        if self.config.per_layer_size:
            y = self.per_layer_input_gate(x) * self.next_embedding(batch)
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(y))
        return x * self.layer_scalar

    def next_embedding(self, batch: Batch) -> Tensor:
        """Take this block's per-layer embedding from the front of the stream, and move it to the
        end. All blocks then read the same offset, so equal ones compile once."""
        size, inputs = self.config.per_layer_size, batch.streams[PER_LAYER]
        if self.config.layers > 1:
            batch.streams[PER_LAYER] = rowwise(
                lambda r: Formula.concat([r[size:], r[:size]]), inputs
            )
        return rowwise(lambda row: row[:size], inputs)


class Gemma4(LanguageModel):
    def __init__(self, config: Gemma4Config) -> None:
        self.config, width = config, config.hidden_size
        self.embed_tokens = Embedding(config.vocab_size, width)
        if size := config.per_layer_size:
            self.embed_tokens_per_layer = Embedding(
                config.per_layer_vocab_size, config.layers * size
            )
            self.per_layer_model_projection = Linear(width, config.layers * size)
            self.per_layer_projection_norm = RMSNorm(size, config.norm_eps)
        # A layer that others read shares one KVCache with them. `True` means a private cache.
        caches = {each.reads: KVCache() for each in config.each_layer if each.reads is not None}
        self.layers = ModuleList(
            [
                Block(config, each, caches.get(n if each.reads is None else each.reads, True))
                for n, each in enumerate(config.each_layer)
            ]
        )
        self.norm = RMSNorm(width, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(width, config.vocab_size, tied_to=tied_to)
        self.vision_tower = VisionTower(config.tower, width) if config.tower else None

    def picture_inputs(self) -> dict[str, spec.Tensor | Patches]:
        return self.vision_tower.inputs() if self.vision_tower else {}

    def embed_picture(self, **arrays: Tensor | Batch) -> Tensor:
        assert self.vision_tower is not None
        return self.vision_tower(**arrays)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        scale, size = self.config.hidden_size**0.5, self.config.per_layer_size
        x = self.embed_tokens(tokens) * scale
        if size:
            projected = self.per_layer_model_projection(batch.with_pictures(x) / scale)
            projected = projected.reshape(batch.tokens, -1, size)
            projected = self.per_layer_projection_norm(projected).reshape(batch.tokens, -1)
            own = self.embed_tokens_per_layer(tokens) * size**0.5
            batch.streams[PER_LAYER] = (projected + own) * 0.5**0.5
        return x

    def head(self, x: Tensor) -> Tensor:
        logits, cap = self.lm_head(x), self.config.logit_cap
        return op.tanh(logits / cap) * cap if cap else logits
