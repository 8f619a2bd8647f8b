import pytest
from PIL import Image

from modelbay.plugin import Settings, TowerSizes
from modelbay_idefics3.pictures import prepare

TOWER = TowerSizes(
    width=8,
    inner=8,
    heads=1,
    layers=1,
    patch_size=8,
    activation="gelu",
    norm_eps=1e-6,
    image_size=32,
    merge=2,
)


def written(size, /, detail="auto", **settings):
    made = prepare(Image.new("RGB", size), Settings(settings), TOWER, detail)
    assert made.arrays["pixels"].shape == (made.tiles * 16, 3 * 8 * 8)
    return "".join(part if isinstance(part, str) else "<image>" * part for part in made.layout)


@pytest.mark.parametrize("size", [(40, 30), (30, 40), (1, 1), (900, 7), (7, 900), (33, 32)])
def test_the_marks_are_transformers_own(size):
    from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
    from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    theirs = SmolVLMImageProcessorPil(**sizes)([Image.new("RGB", size)], return_row_col_info=True)
    marks = "<fake_token_around_image>", "<image>", "<global-img>"
    assert written(size, **sizes) == get_image_prompt_string(
        theirs["rows"][0][0], theirs["cols"][0][0], 4, *marks
    )


def test_low_detail_is_the_whole_picture_alone():
    alone = f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>"
    assert written((400, 300), "low") == written((400, 300), do_image_splitting=False) == alone
