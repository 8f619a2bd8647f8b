"""CLIP's preprocessing: the central square of a picture, at the tower's size."""

import numpy as np
from PIL import Image

from modelbay.plugin import PictureInput, RequestError, Settings
from modelbay_llava.config import Tower

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
# The whole picture is resized before it is cropped, so a thin one would take gigabytes.
_MOST_OBLONG = 200


def prepare(image: Image.Image, settings: Settings, tower: Tower) -> PictureInput:
    for key in ("do_resize", "do_center_crop", "do_rescale", "do_normalize"):
        settings.require(key, True)
    side = tower.image_size
    settings.require("size", side, {"shortest_edge": side})
    settings.require("crop_size", side, {"height": side, "width": side})
    settings.require("resample", *(each.value for each in Image.Resampling))
    mean, std = settings.numbers("image_mean", _CLIP_MEAN), settings.numbers("image_std", _CLIP_STD)
    if len(mean) != 3:
        raise settings.error("image_mean", "it must hold three numbers")
    if len(std) != 3 or min(std) <= 0:
        raise settings.error("image_std", "it must hold three numbers above 0")
    settings.require("do_pad", False)

    resample = Image.Resampling(int(settings.number("resample", Image.Resampling.BICUBIC)))
    square = np.asarray(_central_square(image, side, resample))
    values = (square * settings.positive("rescale_factor", 1 / 255) - mean) / std
    pixels = np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float32)
    return PictureInput({"pixels": pixels}, (side // tower.patch_size) ** 2)


def _central_square(image: Image.Image, side: int, resample: Image.Resampling) -> Image.Image:
    shorter = min(image.size)
    if max(image.size) > _MOST_OBLONG * shorter:
        raise RequestError(
            f"A picture of {image.width} x {image.height} pixels is too thin for this model, which "
            "sees only its central square. Crop it, or pad its short side."
        )
    width, height = (side * length // shorter for length in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    return image.resize((width, height), resample).crop((left, top, left + side, top + side))
