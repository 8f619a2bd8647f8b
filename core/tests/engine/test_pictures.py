import base64
import functools
import http.server
import io
import threading
import time

import numpy as np
import pytest
from PIL import Image

import modelbay
from modelbay.engine.api import pictures
from modelbay.engine.api.pictures import read_picture

RED = Image.new("RGB", (8, 4), (200, 0, 0))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pixels(given, sources=("file", "url")):
    return np.asarray(read_picture(given, "Picture 1", sources)).astype(int)


@pytest.fixture
def site(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_way_of_giving_a_picture(tmp_path, site):
    data, path = saved(RED), tmp_path / "a.png"
    path.write_bytes(data)
    text = base64.b64encode(data).decode()
    uris = [f"data:image/png;base64,{text}", f"data:image/jpg;base64,{text.rstrip('=')}\n"]
    for given in (RED, data, path, str(path), path.as_uri(), f"{site}/a.png", *uris):
        np.testing.assert_array_equal(pixels(given), np.asarray(RED))


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        ("JPEG", "RGB"),
        ("JPEG", "CMYK"),
        ("WEBP", "RGBA"),
        ("GIF", "P"),
        ("PNG", "P"),
        ("PNG", "RGBA"),
    ],
)
def test_formats_and_colour_modes(format, mode):
    image = RED.quantize() if mode == "P" else RED.convert(mode)
    assert np.abs(pixels(saved(image, format)) - (200, 0, 0)).max() <= 3


def test_sixteen_bit_grey_is_scaled():
    assert (pixels(saved(Image.fromarray(np.full((4, 4), 0x8080, np.uint16)))) == 128).all()


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert pixels(saved(RED, "JPEG", exif=exif)).shape == (8, 4, 3)


def test_a_drawing_on_nothing_gets_a_white_page_but_a_masked_photo_keeps_its_colours():
    drawing = np.zeros((1, 3, 4), np.uint8)
    drawing[0, 0, 3] = 255
    assert pixels(saved(Image.fromarray(drawing)))[0, :, 0].tolist() == [0, 255, 255]
    drawing[0, :, 0] = 10, 20, 30
    assert pixels(saved(Image.fromarray(drawing)))[0, :, 0].tolist() == [10, 20, 30]


def test_bad_pictures_are_explained(tmp_path, site, monkeypatch):
    noise = saved(Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)))
    monkeypatch.setattr(pictures, "MAX_BYTES", 100_000)
    for given, message in [
        (noise[:2000], "damaged or cut off"),
        (b"plain text", "not a JPEG, PNG, WebP or GIF"),
        (saved(RED, "BMP"), "not a JPEG, PNG, WebP or GIF"),
        (saved(Image.new("1", (9000, 9000))), "64,000,000 pixels"),
        (bytes(100_001), "larger than"),
        (tmp_path / "absent.png", "No such file"),
        (f"{site}/absent.png", "cannot be fetched.*404"),
        ("data:image/png;base64,A", "base64 is cut off"),
        (7, "must be a URL"),
    ]:
        with pytest.raises(modelbay.RequestError, match=f"Picture 1 .*{message}"):
            pixels(given)


def test_files_and_urls_can_be_switched_off(tmp_path, site):
    (tmp_path / "a.png").write_bytes(saved(RED))
    with pytest.raises(modelbay.RequestError, match="files are not read"):
        pixels(str(tmp_path / "a.png"), ["url"])
    with pytest.raises(modelbay.RequestError, match="fetching is switched off"):
        pixels(f"{site}/a.png", ["file"])


def test_a_text_model_refuses_a_picture(engine):
    content = [{"type": "image_url", "image_url": "data:,"}]
    with pytest.raises(modelbay.RequestError, match="text model and takes no pictures"):
        engine.chat.completions.create(messages=[{"role": "user", "content": content}])


def test_by_default_a_message_reaches_no_file_and_no_private_address(engine, tmp_path):
    Image.new("RGB", (4, 3)).save(file := tmp_path / "private.png")
    sources = engine._model.options.picture_sources
    assert list(sources) == ["public_url"]
    for given in (str(file), file.as_uri()):
        with pytest.raises(modelbay.RequestError, match="files are not read here"):
            read_picture(given, "Picture 1", sources)
    assert read_picture(file, "Picture 1", sources).size == (4, 3)


def test_a_small_file_that_takes_long_or_much_to_decode_is_refused(monkeypatch):
    Image.new("L", (4000, 4000)).save(file := io.BytesIO(), "JPEG", progressive=True)
    plain = file.getvalue()
    # Each scan of a progressive JPEG goes over the whole picture, and there may be any number.
    last_scan = plain[plain.rindex(b"\xff\xc4") : -2]
    monkeypatch.setattr(pictures, "DECODE_SECONDS", 0.3)
    with pytest.raises(modelbay.RequestError, match=r"Picture 1 .* 0\.3 s of CPU time"):
        pictures.read_picture(plain[:-2] + last_scan * 50_000 + plain[-2:], "Picture 1", ())
    monkeypatch.undo()
    monkeypatch.setattr(pictures, "DECODE_MEMORY", 4 << 20)
    with pytest.raises(modelbay.RequestError, match="4 MiB of memory"):
        pictures.read_picture(plain, "Picture 1", ())
    monkeypatch.undo()
    assert pictures.read_picture(plain, "Picture 1", ()).size == (4000, 4000)
    with pytest.raises(modelbay.RequestError, match="comes after the 30 seconds"):
        pictures.read_picture(plain, "Picture 9", (), since=time.monotonic() - 31)
