import contextlib
import os
import shutil
import warnings
from pathlib import Path

import pytest
from assistant import KEY, OTHER_KEY, write_assistant
from served import Served


class Faults:
    """The switches of faults/sitecustomize.py."""

    def __init__(self, folder):
        self._folder = folder
        path = [str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH")]
        self.environment = os.environ | {
            "FAULTS": str(folder),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
        }

    @contextlib.contextmanager
    def __call__(self, name):
        (self._folder / name).touch()
        try:
            yield
        finally:
            (self._folder / name).unlink()


@pytest.fixture(autouse=True)
def text_completions_are_wanted():
    """The `openai` package warns, in this one word, at each use of `/v1/completions`."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def fault(tmp_path_factory):
    """`with fault("slow")` acts on every server that was given `fault.environment`."""
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="session")
def server(tiny_llama, fault):
    with Served(tiny_llama, "-q", "q8", "--max-queue", 8, env=fault.environment) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with server.client() as opened:
        yield opened


@pytest.fixture(scope="session")
def assistant(tmp_path_factory, fault):
    """A server of the scripted model, with two keys and a context of 4,096 tokens."""
    folder = write_assistant(tmp_path_factory.mktemp("scripted") / "assistant")
    flags = ["-q", "q0f32", "--overrides", "context_window_size=4096", "--threads", 1]
    keys = ["--api-key", KEY, "--api-key", OTHER_KEY]
    with Served(folder, *flags, *keys, env=fault.environment) as running:
        yield running


@pytest.fixture(scope="module")  # While Playwright runs, no other test can start an event loop.
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def tab(browser):
    """One for a module's tests: opening a window takes longer than most of them."""
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def page(tab):
    """With nothing stored. It must raise no error, and ask nothing of any host but the server."""
    errors, urls = [], []
    listeners = {"pageerror": lambda e: errors.append(e), "request": lambda r: urls.append(r.url)}
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1000, "height": 600})
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    origin = tab.evaluate("sessionStorage.clear(), location.origin")
    tab.context.unroute_all()
    tab.unroute_all()
    tab.goto(f"{origin}/live")  # It ends the page's script, and keeps the browser's process.
    everything = {"origin": origin, "storageTypes": "all"}
    tab.context.new_cdp_session(tab).send("Storage.clearDataForOrigin", everything)
    assert errors == []
    assert [url for url in urls if not url.startswith(("http://127.0.0.1:", "data:"))] == []
