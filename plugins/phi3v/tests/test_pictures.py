import numpy as np
import pytest
from PIL import Image

from modelbay.plugin import CheckpointError, RequestError, Settings
from modelbay_phi3v.pictures import prepare

PLAIN = {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}


@pytest.mark.parametrize(
    ("size", "most", "rows", "columns"),
    [((50, 50), 4, 2, 2), ((50, 50), 16, 4, 4), ((640, 480), 16, 3, 4), ((20, 100), 4, 4, 1)],
)
def test_tiles_and_tokens(size, most, rows, columns):
    made = prepare(Image.new("RGB", size), Settings({"num_crops": most}))
    assert made.arrays["pixels"].shape == (rows * columns + 1, 3, 336, 336)
    assert made.tokens == 144 * (rows * columns + 1) + 12 * (rows + 1) + 1


def test_padding_is_white_with_the_odd_row_below():
    tile = prepare(Image.new("RGB", (336, 101)), Settings(PLAIN)).arrays["pixels"][1]
    np.testing.assert_array_equal(tile[0, :, 0], [1] * 117 + [0] * 101 + [1] * 118)


def test_a_picture_with_no_height_left_is_refused():
    with pytest.raises(RequestError, match="2000 x 1 pixels is too thin"):
        prepare(Image.new("RGB", (2000, 1)), Settings({"num_crops": 4}))


@pytest.mark.parametrize(
    ("key", "value"), [("num_crops", 10**6), ("image_mean", [0]), ("image_std", [1, 0, 1])]
)
def test_bad_settings_are_named(key, value):
    with pytest.raises(CheckpointError, match=key):
        prepare(Image.new("RGB", (9, 9)), Settings({key: value}))
