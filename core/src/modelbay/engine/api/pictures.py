"""Loads a picture from a URL, data URI, file, bytes or PIL image, as an upright RGB image."""

import base64
import io
import os
import time
import urllib.parse
import urllib.request
import warnings
from collections.abc import Collection

import numpy as np
from PIL import Image, ImageOps

from modelbay.engine.api.addresses import PrivateAddressError, PublicHttp, PublicHttps
from modelbay.engine.api.picture_trial import FORMATS, wrong_size
from modelbay.errors import ModelbayError, RequestError, describe
from modelbay.paths import user_path
from modelbay.system.child import ChildError, ChildPool

MAX_BYTES = 32 << 20
MAX_PIXELS = 64_000_000
FETCH_SECONDS = 30
"""The time limit for fetching and decoding all of a request's pictures."""
DECODE_SECONDS, DECODE_MEMORY = 5, 1536 << 20

_trials = ChildPool("modelbay.engine.api.picture_trial", size=4, site=False)


def read_picture(
    given: object, name: str, sources: Collection[str], since: float | None = None
) -> Image.Image:
    """`sources` says whether a "file" may be read and a "url" or a "public_url" fetched.

    `name` is for messages. The time for fetching counts from `since`, so that a request's pictures
    share it.
    """
    deadline = (since or time.monotonic()) + FETCH_SECONDS
    try:
        with warnings.catch_warnings(action="ignore"):
            image = (
                given if isinstance(given, Image.Image) else _open(given, name, sources, deadline)
            )
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise _refusal(name, wrong_size(MAX_PIXELS))
            return _as_rgb(ImageOps.exif_transpose(image))
    except ModelbayError:
        raise
    except Exception as error:
        raise _refusal(name, f"is damaged or cut off ({describe(error)})") from error


def _refusal(name: str, reason: str) -> RequestError:
    return RequestError(f"{name} {reason}.", param="messages", code="invalid_image")


def _open(given: object, name: str, sources: Collection[str], deadline: float) -> Image.Image:
    if isinstance(given, bytes | bytearray | memoryview):
        data = bytes(given)
    elif isinstance(given, os.PathLike):  # Only the program can make one; no JSON holds it.
        data = _read_file(os.fspath(given), name)
    elif not isinstance(given, str):
        raise _refusal(name, "must be a URL, a data URI, a path, bytes or a PIL image")
    elif (text := given)[:5].lower() == "data:":
        data = _decode_uri(text, name)
    elif text.lower().startswith(("http://", "https://")):
        if "url" not in sources and "public_url" not in sources:
            raise _refusal(name, "is a URL, and fetching is switched off here. Send a data URI")
        data = _fetch(text, name, deadline, public_only="url" not in sources)
    elif "file" in sources:
        data = _read_file(text, name)
    else:
        reason = "must be a data URI; files are not read here. In Python, give a pathlib.Path"
        raise _refusal(name, reason)
    if len(data) > MAX_BYTES:
        raise _refusal(name, f"is larger than {MAX_BYTES >> 20} MiB. Scale it down")
    if time.monotonic() > deadline:
        reason = f"comes after the {FETCH_SECONDS} seconds that a request's pictures may take"
        raise _refusal(name, f"{reason}. Send fewer or smaller ones")
    if fault := _try_decoding(data):
        raise _refusal(name, fault)
    return Image.open(io.BytesIO(data), formats=FORMATS)


def _try_decoding(data: bytes) -> str | None:
    """Decode in a child process, under limits. Returns what is wrong with the file, if anything."""
    text = base64.b64encode(data).decode()
    try:
        return _trials.call(text, MAX_PIXELS, cpu_seconds=DECODE_SECONDS, memory=DECODE_MEMORY)
    except ChildError as error:
        overruns = {
            "time": f"it takes over the limit of {DECODE_SECONDS:g} s of CPU time",
            "memory": f"it takes over the limit of {DECODE_MEMORY >> 20} MiB of memory",
        }
        return f"cannot be decoded: {overruns.get(error.reason, error)}. Save it again, smaller"


def _decode_uri(uri: str, name: str) -> bytes:
    """The stated media type is not trusted: clients write image/jpg, or the wrong one."""
    head, _, body = uri.partition(",")
    data = urllib.parse.unquote_to_bytes(body)
    if not head.lower().endswith(";base64"):
        return data
    try:
        return base64.b64decode(b"".join(data.split()).rstrip(b"=") + b"==", altchars=b"-_")
    except ValueError as error:
        raise _refusal(name, f"is a data URI whose base64 is cut off ({error})") from error


def _read_file(path: str, name: str) -> bytes:
    if path.startswith("file://"):
        path = urllib.request.url2pathname(path.removeprefix("file://"))
    try:
        with user_path(path).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _refusal(name, f"cannot be read from {path:.200}: {error.strerror}") from error


def _fetch(url: str, name: str, deadline: float, public_only: bool) -> bytes:
    # With no other handlers, a redirect cannot lead to a file or an FTP server.
    opener = urllib.request.OpenerDirector()
    for handler in ("Proxy", "HTTPRedirect", "HTTPDefaultError", "Unknown"):
        opener.add_handler(getattr(urllib.request, f"{handler}Handler")())
    opener.add_handler(urllib.request.HTTPErrorProcessor())
    opener.add_handler(PublicHttp() if public_only else urllib.request.HTTPHandler())
    opener.add_handler(PublicHttps() if public_only else urllib.request.HTTPSHandler())
    data = bytearray()
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "modelbay"})
        with opener.open(request, timeout=max(deadline - time.monotonic(), 0.01)) as response:
            while len(data) <= MAX_BYTES and (piece := response.read1(1 << 16)):
                data += piece
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {FETCH_SECONDS} seconds")
    except PrivateAddressError:
        reason = "leads to a private address, from which nothing is fetched here. Send a data URI"
        raise _refusal(name, reason) from None
    except Exception as error:
        raise _refusal(name, f"cannot be fetched ({describe(error)})") from error
    return bytes(data)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    pixels = np.asarray(image)
    hidden = pixels[pixels[..., 3] == 0]
    # The models were trained with alpha dropped, so that is kept where a picture lies under the
    # transparency. One flat colour there is only filler, often the black of the drawing itself.
    if len(hidden) and (hidden == hidden[0]).all():
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")
