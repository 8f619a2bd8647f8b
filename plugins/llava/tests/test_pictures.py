import numpy as np
import pytest
from PIL import Image

from modelbay.plugin import CheckpointError, RequestError, Settings
from modelbay_llava.config import Tower
from modelbay_llava.pictures import prepare

TOWER = Tower.read(Settings({}))


def test_the_central_square_is_kept_with_its_offset_rounded_down():
    values = np.random.default_rng(0).integers(0, 256, (336, 341, 3), np.uint8)
    settings = Settings({"image_mean": [0.5] * 3, "image_std": [0.25] * 3})
    made = prepare(Image.fromarray(values), settings, TOWER)
    expected = (values[:, 2:338].transpose(2, 0, 1) / 255 - 0.5) * 4
    np.testing.assert_allclose(made.arrays["pixels"][0], expected, atol=1e-6)
    assert made.tokens == 576


def test_a_very_thin_picture_is_refused():
    with pytest.raises(RequestError, match="1 x 9000 pixels is too thin"):
        prepare(Image.new("RGB", (1, 9000)), Settings({}), TOWER)


@pytest.mark.parametrize(
    ("key", "value"), [("do_pad", True), ("crop_size", 224), ("resample", 9), ("do_resize", False)]
)
def test_other_preprocessing_is_refused_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        prepare(Image.new("RGB", (9, 9)), Settings({key: value}), TOWER)
