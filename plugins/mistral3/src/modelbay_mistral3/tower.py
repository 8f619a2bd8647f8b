"""Pixtral's vision tower, which takes pictures of any size: settings, rules and preprocessing."""

import math
from typing import TYPE_CHECKING, Self

import attrs

from modelbay.plugin import (
    PictureInput,
    Pixels,
    Rename,
    Reorder,
    Reshape,
    Rope,
    Rule,
    Settings,
    TowerSizes,
    cut_patches,
    patch_places,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
}
_LOW_SIDE, _LONGEST_SIDE = 448, 4096


@attrs.frozen(kw_only=True)
class TowerConfig:
    sizes: TowerSizes
    rope: Rope
    projector_activation: str
    projector_bias: bool

    @classmethod
    def read(cls, outer: Settings) -> Self:
        outer.require("vision_feature_layer", -1)
        (settings := outer.section("vision_config")).require("model_type", "pixtral")
        sizes = TowerSizes.read(settings, _DEFAULTS, merge=outer.size("spatial_merge_size", 2))
        pairs, rest = divmod(sizes.width // sizes.heads, 2)
        if rest or pairs % 2:
            raise settings.error(
                "num_attention_heads", "the size of a head must be a multiple of 4"
            )
        theta = settings.section("rope_parameters").positive(
            "rope_theta", settings.positive("rope_theta", 1e4)
        )
        # A patch's row gets the even-numbered rope frequencies, and its column the odd ones.
        order = [*range(0, pairs, 2), *range(1, pairs, 2)]
        return cls(
            sizes=sizes,
            rope=Rope(
                dims=2 * pairs,
                theta=theta,
                frequencies=[theta ** (-pair / pairs) for pair in order],
                axes=[pair % 2 for pair in order],
            ),
            projector_activation=outer.activation("projector_hidden_act", "gelu"),
            projector_bias=outer.flag("multimodal_projector_bias", False),
        )

    def rules(self) -> list[Rule]:
        names = {
            "vision_tower.transformer": "vision_tower",
            "attention.o_proj": "attention.out_proj",
            "attention": "self_attn",
            "attention_norm": "layer_norm1",
            "ffn_norm": "layer_norm2",
            "feed_forward": "mlp",
            "multi_modal_projector": "vision_tower",
            "patch_merger.merging_layer": "merger",
            "linear_1": "projector.fc1",
            "linear_2": "projector.fc2",
        }
        width, joined = self.sizes.width, self.sizes.merge**2
        by_patch = [channel * joined + patch for patch in range(joined) for channel in range(width)]
        return [
            *(Rename(old, new) for old, new in names.items()),
            Reshape("patch_conv.weight", (width, -1)),
            # The checkpoint orders the merger's inputs by channel, and the model by patch.
            Reorder("vision_tower.merger", by_patch, columns=True),
        ]

    def prepare(self, image: "Image", settings: Settings, detail: str) -> PictureInput:
        pixels = Pixels.read(settings, "bicubic", *Pixels.CLIP)
        patch = self.sizes.patch_size
        merge = self.sizes.merge
        settings.require("do_center_crop", False)
        longest = settings.section("size").size("longest_edge", 1024)
        ratio = max(
            max(image.size) / min(longest, _LOW_SIDE if detail == "low" else _LONGEST_SIDE), 1
        )
        columns, rows = (
            max(math.ceil(math.floor(side / ratio) / (patch * merge)), 1) for side in image.size
        )
        values = pixels.values(pixels.resized(image, columns * patch * merge, rows * patch * merge))
        places = patch_places(rows * merge, columns * merge, merge)
        arrays = {
            "pixels": cut_patches(values, patch, places).reshape(len(places), -1),
            "patches": places,
        }
        row: list[str | int] = [columns, "[IMG_BREAK]"]
        return PictureInput(
            arrays, rows * columns, layout=[*row * (rows - 1), columns, "[IMG_END]"]
        )
