"""The process in which a picture is decoded first, under limits on time and memory.

The decoders are native code, and a small file can keep one busy for hours. They do the same work
for the same file, so a picture that passes here is safe to decode in the engine's process.
"""

import base64
import io

from PIL import Image, UnidentifiedImageError

from modelbay.errors import describe
from modelbay.system import parent

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")


def wrong_size(most_pixels: int) -> str:
    return f"must have 1 to {most_pixels:,} pixels. Scale it down"


def _find_fault(data: str, most_pixels: int) -> str | None:
    """What is wrong with a file in base64, as the end of a sentence about it."""
    try:
        image = Image.open(io.BytesIO(base64.b64decode(data)), formats=FORMATS)
        if not 0 < image.width * image.height <= most_pixels:
            return wrong_size(most_pixels)
        image.load()
        image.getexif()
    except MemoryError:
        raise
    except Image.DecompressionBombError:
        return wrong_size(most_pixels)
    except UnidentifiedImageError:
        return "is not a JPEG, PNG, WebP or GIF file. Convert it to one"
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        return f"is damaged or cut off ({describe(error)})"
    return None


if __name__ == "__main__":
    parent.serve(_find_fault)
