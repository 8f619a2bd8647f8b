"""The vision towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL, as settings of the core's `GridTower`."""

import attrs

from modelbay.plugin import GridSizes, Rename, Rule, Settings


def read_tower(outer: Settings) -> GridSizes:
    settings, model_type = outer.section("vision_config"), outer.text("model_type")
    readers = {"qwen2_vl": _qwen2_vl, "qwen2_5_vl": _qwen2_5_vl, "qwen3_vl": _qwen3_vl}
    return readers[model_type](settings)


def tower_rules(tower: GridSizes) -> list[Rule]:
    names = {"ln_q": "norm", "mlp.0": "fc1", "mlp.2": "fc2"}
    return [
        *tower.rules("visual"),
        *(Rename(f"merger.{a}", f"merger.{b}") for a, b in names.items()),
    ]


def _qwen2_vl(settings: Settings) -> GridSizes:
    # In this version, the section's `hidden_size` is the decoder's width.
    width = settings.size("embed_dim", 1280)
    sizes = {
        "hidden_size": width,
        "intermediate_size": int(width * settings.positive("mlp_ratio", 4)),
    }
    defaults = {"depth": 32, "patch_size": 14, "hidden_act": "quick_gelu"}
    return GridSizes.read(
        Settings({**settings.values, **sizes}, settings.source), defaults, patch_bias=False
    )


def _qwen2_5_vl(settings: Settings) -> GridSizes:
    defaults = {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}
    tower = GridSizes.read(
        settings, defaults | {"hidden_act": "silu"}, gated=True, patch_bias=False
    )
    if not (window := settings.size("window_size", 112) // (tower.merge * tower.patch_size)):
        raise settings.error("window_size", "it must hold at least one token")
    whole = tuple(map(int, settings.numbers("fullatt_block_indexes", (7, 15, 23, 31))))
    return attrs.evolve(tower, window=window, whole_layers=whole)


def _qwen3_vl(settings: Settings) -> GridSizes:
    defaults = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    deep = tuple(map(int, settings.numbers("deepstack_visual_indexes", (8, 16, 24))))
    tower = GridSizes.read(settings, defaults | {"num_position_embeddings": 2304}, deep_layers=deep)
    if sorted(set(deep) & set(range(tower.layers))) != list(deep):
        raise settings.error(
            "deepstack_visual_indexes", f"it must list some of {tower.layers} layers in order"
        )
    return tower
