"""The keys of a Phi-3-vision `config.json`. The tower's depth is inferred from its tensors."""

import json
import re
from collections.abc import Mapping
from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope

CROP = 336
"""The side in pixels of the tower's square input."""
PATCH = 14
GRID = CROP // PATCH // 2
"""A crop's side in tokens, each of which joins 2 x 2 patches."""

_TOWER_HEAD = 64
_TOWER_MLP = re.compile(r"\.img_processor\..*\.layers\.(\d{1,2})\.mlp\.fc1\.weight$")
ARRANGEMENT = {
    "use_hd_transform": True,
    "with_learnable_separator": True,
    "hd_transform_order": "sub_glb",
    "projection_cls": "mlp",
}
"""The published values of `embd_layer`, which are the only ones supported."""

Shapes = Mapping[str, tuple[int, ...]]


@attrs.frozen(kw_only=True)
class Tower:
    width: int
    inner: int
    heads: int
    layers: int
    """The number of layers that run: those up to the one whose output is the features."""

    @classmethod
    def read(cls, settings: Settings, shapes: Shapes) -> Self:
        """The depth and MLP size come from the tensors, or else from the published CLIP
        ViT-L/14."""
        settings.require("name", "clip_vision_model")
        settings.require("type_feature", "patch")
        width = settings.size("image_dim_out", 1024)
        if width % _TOWER_HEAD:
            raise settings.error("image_dim_out", f"it must be a multiple of {_TOWER_HEAD}")
        inners = {
            int(found[1]): shape[0]
            for name, shape in shapes.items()
            if (found := _TOWER_MLP.search(name)) and shape
        }
        stored = max(inners, default=23) + 1
        index = settings.number("layer_idx", -2)
        if index not in range(-stored - 1, stored + 1):
            raise settings.error("layer_idx", f"the tower has {stored} layers")
        return cls(
            width=width,
            inner=inners.get(0, 4 * width),
            heads=width // _TOWER_HEAD,
            layers=int(index) % (stored + 1),
        )


@attrs.frozen(kw_only=True)
class Phi3VConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    window: int | None
    tied: bool
    tower: Tower

    @classmethod
    def read(cls, settings: Settings, shapes: Shapes) -> Self:
        arrangement = settings.section("embd_layer")
        for key, published in ARRANGEMENT.items():
            # The publisher's defaults are not the published values, so absence is refused too.
            if key not in arrangement:
                raise arrangement.error(key, f"only {json.dumps(published)} is supported")
            arrangement.require(key, published)
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = hidden_size // heads
        context = settings.size("max_position_embeddings", 4096)
        lookback = settings.optional_size("sliding_window")
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(_rope_settings(settings), head_dim=head_dim, context_length=context),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-5),
            # The publisher's window does not count the token itself.
            window=lookback + 1 if lookback and lookback < context else None,
            tied=settings.flag("tie_word_embeddings", False),
            tower=Tower.read(settings.section("img_processor"), shapes),
        )


def _rope_settings(settings: Settings) -> Settings:
    """Add the family's default original context to a longrope section."""
    key = "rope_scaling" if settings.section("rope_scaling").values else "rope_parameters"
    rope = dict(settings.section(key).values)
    if "short_factor" in rope:
        rope.setdefault("original_max_position_embeddings", 4096)
    return Settings({**settings.values, key: rope})
