import json
from importlib import resources
from types import SimpleNamespace

import pytest

from modelbay.plugin import CheckpointError, Role, Settings
from modelbay_phi3v import parse_config, quantization_map


def read(example="phi3v", without=(), shapes=None, **changes):
    file = resources.files("modelbay_phi3v") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values), SimpleNamespace(tensor_shapes=lambda: shapes or {}))


def test_without_weights_the_tower_is_the_published_one():
    tower = read(img_processor={"image_dim_out": 1024}).tower
    assert (tower.width, tower.inner, tower.heads, tower.layers) == (1024, 4096, 16, 23)


def test_the_tensors_give_the_towers_size():
    name = "model.vision_embed_tokens.img_processor.vision_model.encoder.layers.{}.mlp.fc1.weight"
    tower = read(shapes={name.format(layer): (96, 64) for layer in range(12)}).tower
    assert (tower.inner, tower.layers) == (96, 11)


@pytest.mark.parametrize(("index", "layers"), [(-1, 24), (-3, 22), (5, 5)])
def test_layer_idx_chooses_the_features(index, layers):
    assert read(img_processor={"layer_idx": index}).tower.layers == layers


def test_rope_scaling_may_be_absent():
    assert read(without=("rope_scaling",)).rope.scaling == "default"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"embd_layer": {}}, "use_hd_transform"),
        ({"img_processor": {"layer_idx": 25}}, "layer_idx"),
        ({"img_processor": {"image_dim_out": 100}}, "image_dim_out"),
        ({"img_processor": {"type_feature": "cls_patch"}}, "type_feature"),
    ],
)
def test_refuses_by_name(changes, named):
    with pytest.raises(CheckpointError, match=named):
        read(**changes)


def test_the_tower_keeps_8_bits():
    assert quantization_map() == {Role.VISION: 8}
