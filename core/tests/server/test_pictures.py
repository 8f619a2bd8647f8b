"""Pictures through the server, to a vision model that is served beside a text model."""

import base64
import http.server
import io
import json
import threading
from pathlib import Path

import numpy as np
import openai
import pytest
from assistant import post
from PIL import Image
from served import Served

import modelbay
from modelbay.testing import write_example

GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": True}


def png(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_uri(seed):
    return "data:image/png;base64," + base64.b64encode(png(seed)).decode()


def ask(api, model, url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": parts}]
    return api.chat.completions.create(model=model, messages=messages, **GREEDY).choices[0]


def scores(choice):
    return [entry.logprob for entry in choice.logprobs.content]


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    pytest.importorskip("modelbay_phi3v")
    return str(write_example("modelbay-phi3v", tmp_path_factory.mktemp("vision")))


@pytest.fixture(scope="module")
def both(tiny_llama, vision):
    flags = ["--additional-models", vision, "-q", "q8", "--api-key", "k", "--allow-picture-urls"]
    with Served(tiny_llama, *flags) as running:
        yield running


@pytest.fixture
def site():
    """A web server with one picture, and the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{running.server_port}/picture.png", asked
        running.shutdown()


def test_a_picture_reaches_the_model(both, vision):
    with modelbay.Engine(vision, quantization="q8") as engine:
        expected = scores(ask(engine, vision, png(0)))
    assert scores(ask(both.client("k"), vision, data_uri(0))) == expected
    assert scores(ask(both.client("k"), vision, data_uri(1))) != expected


def test_a_picture_reaches_the_model_through_every_api(both, vision):
    def reply(path, **body):
        return post(both, path, "k", model=vision, **body).json()

    data, text = data_uri(0).partition(",")[2], {"type": "text", "text": "What?"}
    expected = ask(both.client("k"), vision, data_uri(0))
    parts = [{"type": "input_image", "image_url": data_uri(0)}, text | {"type": "input_text"}]
    item = {"role": "user", "content": parts}
    response = reply("/v1/responses", input=[item], max_output_tokens=6)
    assert response["output"][0]["content"][0]["text"] == expected.message.content
    options = {"options": {"num_predict": 6}, "stream": False}
    assert (
        reply("/api/generate", prompt="What?", images=[data], **options)["response"]
        == expected.message.content
    )
    picture = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": data},
    }
    messages = [{"role": "user", "content": [picture, text]}]
    message = reply("/v1/messages", messages=messages, max_tokens=6)
    assert message["content"][0]["text"] == expected.message.content

    tokens = response["usage"]["input_tokens"]
    assert reply("/v1/messages/count_tokens", messages=messages)["input_tokens"] == tokens
    later = reply("/v1/responses/input_tokens", input="And?", previous_response_id=response["id"])
    in_a_result = [{"type": "tool_result", "tool_use_id": "a", "content": [picture, text]}]
    result = reply("/v1/messages/count_tokens", messages=[{"role": "user", "content": in_a_result}])
    assert min(later["input_tokens"], result["input_tokens"]) > tokens


def test_urls_need_the_flag_and_files_are_never_read(both, vision, site, tmp_path):
    url, asked = site
    with pytest.raises(openai.BadRequestError, match="leads to a private address"):
        ask(both.client("k"), vision, url)
    assert asked == []
    (file := tmp_path / "picture.png").write_bytes(png(0))
    with Served(vision, "-q", "q8", "--allow-private-picture-urls") as fetching:
        client = fetching.client()
        assert scores(ask(client, vision, url)) == scores(ask(client, vision, data_uri(0)))
        for place in (str(file), file.as_uri()):
            with pytest.raises(openai.BadRequestError, match="files are not read"):
                ask(client, vision, place)
    assert asked == ["/picture.png"]


def test_the_page_takes_a_key_a_model_and_a_picture(both, vision, page):
    from playwright.sync_api import expect

    page.goto(both.url)
    for key, problem in (("wrong", "That API key is wrong."), ("k", "")):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.locator("#problem")).to_have_text(problem)
    expect(page.locator("#attach")).to_be_hidden()
    page.select_option("#model", Path(vision).name)
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": png(0)})
    expect(page.locator("#attached img")).to_have_count(1)
    page.get_by_text("Settings").click()
    page.fill("#temperature", "0")
    page.fill("#max-tokens", "6")
    page.fill("#prompt", "What?")
    page.click("#send")
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()
    expected = ask(both.client("k"), vision, data_uri(0)).message.content
    with page.expect_download() as download:
        page.locator("#chats").get_by_text("Export").click()
    assert json.loads(download.value.path().read_bytes())["messages"][-1]["content"] == expected
    assert page.locator(".user img").get_attribute("src") == data_uri(0)
