"""WebGPU bundles in headless Chromium, whose GPU is SwiftShader, from a plain static server."""

import functools
import http.server
import shutil
import threading

import bundles
import pytest
import tiny
from bundles import ask
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.hosts
LOAD = """async (url) => {
  const { Engine } = await import("/llama/modelbay.js");
  window.progress = [];
  window.engine = await Engine.load(url, { onProgress: (each) => progress.push(each) });
}"""
CREATE = "(request) => engine.chat.completions.create(request)"


class Files(http.server.SimpleHTTPRequestHandler):
    def log_request(self, *_):
        self.server.asked.append(self.path)


@pytest.fixture(scope="module")
def site(tmp_path_factory, command):
    root, models = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("models")
    for kind in ("llama", "hybrid"):
        model = bundles.write_model(kind, models / kind)
        bundles.package(command, model, root / kind, "--device", "webgpu")
    handler = functools.partial(Files, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.root, server.models, server.asked = root, models, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        flags = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser, site):
    errors = []
    with browser.new_page() as opened:
        opened.on("pageerror", lambda error: errors.append(error))
        opened.goto(site.url)
        yield opened
    assert errors == []


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_greedy_tokens_are_the_python_engines(page, site, kind):
    page.evaluate(LOAD, kind)
    replies = [page.evaluate(CREATE, request) for request in bundles.conversation()]
    expected = bundles.from_python(site.models / kind, bundles.conversation())
    assert bundles.tokens_of(map(bundles.essentials, replies)) == bundles.tokens_of(expected)
    assert replies[2]["usage"]["prompt_tokens_details"]["cached_tokens"] > 100


def test_a_reply_streams_and_stops(page):
    page.evaluate(LOAD, "llama")
    whole = page.evaluate(CREATE, ask("Hi"))
    stream = """async ([request, how]) => {
      const [stopper, chunks] = [new AbortController(), []];
      for await (const chunk of await engine.chat.completions.create(request, stopper)) {
        if (chunks.push(chunk) === 3 && how === "break") break;
        if (chunks.length === 3 && how === "abort") stopper.abort();
      }
      return chunks;
    }"""
    endless = ask("Hi", stream=True, max_tokens=None)
    assert page.evaluate(stream, [endless, "abort"])[-1]["choices"][0]["finish_reason"] == "abort"
    assert len(page.evaluate(stream, [endless, "break"])) == 3
    with pytest.raises(Exception, match="temperature must be a number"):
        page.evaluate(CREATE, ask("Hi", temperature="hot"))
    chunks = page.evaluate(stream, [ask("Hi", stream=True), None])
    assert bundles.streamed_text(chunks) == whole["choices"][0]["message"]["content"]


def test_weights_are_checked_and_fetched_once(page, site):
    weights = shutil.copytree(site.root / "llama", site.root / "copy") / "weights-00001.bin"
    bundles.flip_a_bit(weights)
    with pytest.raises(Exception, match=f"{weights.name} is missing or damaged"):
        page.evaluate(LOAD, "copy")
    bundles.flip_a_bit(weights)
    page.evaluate(LOAD, "copy")
    last = page.evaluate("progress.at(-1)")
    assert last["loaded"] == last["total"] > weights.stat().st_size
    page.reload()
    site.asked.clear()
    page.evaluate(LOAD, "copy")
    assert [path for path in site.asked if path.startswith("/copy")] == ["/copy/bundle.json"]


def chat_on_the_page(page, url, text, minutes):
    page.goto(url)
    expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=minutes * 60_000)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant")


def test_the_page_chats(page, site):
    reply = chat_on_the_page(page, f"{site.url}/llama/", "<b>Hi</b>", 1)
    expect(reply).not_to_be_empty(timeout=60_000)
    expect(page.locator(".user")).to_have_text("<b>Hi</b>")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=60_000)


@pytest.mark.slow
def test_a_real_model_answers_on_the_page(page, site, command):
    command("package", tiny.SMOLLM, "--device", "webgpu", "-o", site.root / "real")
    reply = chat_on_the_page(page, f"{site.url}/real/", "What is the capital of France?", 5)
    expect(reply).to_contain_text("Paris", timeout=900_000)
