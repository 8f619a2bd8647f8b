"""CLIP's preprocessing: the central square of a picture, at the tower's size."""

from PIL import Image

from modelbay.plugin import PictureInput, Pixels, RequestError, Settings
from modelbay_llava.config import Tower

# The whole picture is resized before it is cropped, so a thin one would take gigabytes.
_MAX_ASPECT_RATIO = 200


def prepare(image: Image.Image, settings: Settings, tower: Tower) -> PictureInput:
    settings.require("do_center_crop", True)
    side = tower.image_size
    settings.require("size", side, {"shortest_edge": side})
    settings.require("crop_size", side, {"height": side, "width": side})
    settings.require("do_pad", False)
    pixels = Pixels.read(settings, "bicubic", *Pixels.CLIP)
    values = pixels.values(_central_square(image, side, pixels))
    return PictureInput({"pixels": values[None]}, (side // tower.patch_size) ** 2)


def _central_square(image: Image.Image, side: int, pixels: Pixels) -> Image.Image:
    shorter = min(image.size)
    if max(image.size) > _MAX_ASPECT_RATIO * shorter:
        raise RequestError(
            f"A picture of {image.width} x {image.height} pixels is too thin for this model, which "
            "sees only its central square. Crop it, or pad its short side."
        )
    width, height = (side * length // shorter for length in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    return pixels.resized(image, width, height).crop((left, top, left + side, top + side))
