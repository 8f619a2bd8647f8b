"""A server that offers the cache's models, and `pull` and `ps`."""

import concurrent.futures
import contextlib
import json
import os
import shutil
import signal
import socket
from unittest import mock

import httpx
import psutil
import pytest
import tiny
from click.testing import CliRunner
from served import Served, wait_for

from modelbay import cache
from modelbay.cli import main

SHORT = {"prompt": "a", "max_tokens": 8, "temperature": 0}
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
SETTINGS = {"max-loaded-models": 2, "api-key": "key", "max-queue": 3}


class Shelf(Served):
    """Its cache holds the folders `a` and `b`, and the download `org/c`."""

    def __init__(self, root, fault):
        self.root, home = root, root / "home"
        home.mkdir()
        for kind in ("libraries", "parameters", "probes"):  # To compile nothing again.
            (cache.home() / kind).mkdir(parents=True, exist_ok=True)
            (home / kind).symlink_to(cache.home() / kind)
        self.variables = {"MODELBAY_HOME": str(home), "HF_HUB_OFFLINE": "1"}
        self.variables["HF_HUB_CACHE"] = str(root / "hub")
        for seed, name in enumerate("ab"):
            self.command("pull", tiny.write_llama(root / "private" / name, seed=seed), "-q", "q8")
        self.download("org/c")
        self.command("pull", "org/c", "-q", "q8")
        self.write()
        environment = fault.environment | self.variables
        super().__init__(None, "--config", root / "serve.toml", env=environment)
        self.model, self.port = "a", httpx.URL(self.url).port
        self.http = httpx.Client(
            base_url=self.url, timeout=300, headers={"authorization": "Bearer key"}
        )

    def command(self, *arguments):
        hub = {"HF_HUB_CACHE": self.variables["HF_HUB_CACHE"], "HF_HUB_OFFLINE": True}
        with mock.patch.multiple("huggingface_hub.constants", **hub):
            done = CliRunner().invoke(main, list(map(str, arguments)), env=self.variables)
        assert done.exit_code == 0, done.output
        return done.stdout

    def download(self, name, without=()):
        """As a run of the model leaves it, with the hub's list of its files."""
        repository, commit = self.root / "hub" / f"models--{name.replace('/', '--')}", "c" * 40
        folder = tiny.write_llama(repository / "snapshots" / commit, seed=2)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
        listing = {"files": [file.name for file in folder.iterdir()]}
        with mock.patch.dict(os.environ, self.variables):
            cache.entry(
                "listings",
                cache.key_of(name, commit),
                lambda out: tiny.write_json(out / "listing.json", listing),
                {"model": name},
            )
        for file in without:
            (folder / file).unlink()
        return repository

    def write(self, **changes):
        lines = [f"{key} = {json.dumps(value)}" for key, value in (SETTINGS | changes).items()]
        (self.root / "serve.toml").write_text("\n".join(lines))

    def reload(self, **changes):
        before = self.metric("reloads_total", model=None, outcome="done")
        self.write(**changes)
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.metric("reloads_total", model=None, outcome="done") > before)

    def post(self, model, **body):
        return self.http.post("/v1/completions", json=SHORT | {"model": model} | body)

    def text(self, model):
        return self.post(model).raise_for_status().json()["choices"][0]["text"]

    def statuses(self):
        return {each["id"]: each["status"] for each in self.http.get("/v1/models").json()["data"]}

    def held(self):
        return {each["id"]: each for each in self.http.get("/ps").json()["models"]}

    def workers(self):
        return len(psutil.Process(self.process.pid).children())


@pytest.fixture(scope="module")
def shelf(tmp_path_factory, fault):
    with Shelf(tmp_path_factory.mktemp("shelf"), fault) as server, contextlib.closing(server.http):
        server.at_first = server.statuses(), server.workers()
        yield server


def test_it_offers_the_cache_and_loads_nothing_until_asked(shelf):
    assert shelf.at_first == (dict.fromkeys(("a", "b", "org/c"), "unloaded"), 0)


def test_requests_share_one_load_and_the_server_stays_ready(shelf, fault, engine):
    shelf.reload(**{"keep-alive": 0})
    wait_for(lambda: not shelf.workers())
    shelf.reload()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with fault("loading"):
            replies = [pool.submit(shelf.text, name) for name in ("a", "a:latest")]
            wait_for(lambda: "purpose" in shelf.http.get("/ready").text, 300)
            assert [shelf.http.get(path).status_code for path in ("/ready", "/health")] == [200] * 2
            assert shelf.http.get("/ready?model=a").status_code == 503
            assert shelf.statuses()["a"] == "loading"
            with socket.create_connection(("127.0.0.1", shelf.port)) as leaving:
                head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 13\r\n"
                leaving.sendall(head + b'Authorization: Bearer key\r\n\r\n{"model":"a"}')
                wait_for(lambda: shelf.held()["a"]["requests"] == 3)
                assert shelf.post("a").status_code == 429
            wait_for(lambda: shelf.held()["a"]["requests"] == 2)
        expected = engine.completions.create(**SHORT).choices[0].text
        assert [reply.result() for reply in replies] == [expected] * 2
    assert shelf.workers() == 1


def test_ps(shelf):
    shelf.text("a")
    flags = ("ps", "--config", shelf.root / "serve.toml", "--port", shelf.port)
    held = {each["id"]: each for each in json.loads(shelf.command(*flags, "--json"))["models"]}["a"]
    assert (held["status"], held["quantization"], held["device"]) == ("ready", "q8", "cpu")
    assert held["memory_bytes"] > 0
    assert shelf.command(*flags).splitlines()[1].split()[:4] == ["a", "ready", "q8", "cpu"]
    assert "--api-key" in CliRunner().invoke(main, ["ps", "--port", str(shelf.port)]).stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = CliRunner().invoke(main, ["ps"], env={"MODELBAY_PORT": str(closed.getsockname()[1])})
    assert (done.exit_code, "No server answers" in done.stderr) == (1, True)


def test_an_idle_model_gives_up_its_place_before_a_busy_one(shelf, fault):
    shelf.text("a"), shelf.text("b")
    with fault("slow"), shelf.http.stream("POST", "/v1/completions", json=LONG | {"model": "a"}):
        shelf.post("b", max_tokens=1)
        assert shelf.post("org/c", max_tokens=1).json()["model"] == "org/c"
        assert (list(shelf.held()), shelf.workers()) == (["a", "org/c"], 2)


def test_a_busy_model_finishes_before_it_gives_up_its_memory(shelf, fault):
    shelf.reload(**{"max-loaded-models": 3})
    shelf.text("a")
    with concurrent.futures.ThreadPoolExecutor() as pool, fault("room for one"):
        with fault("stuck"):
            first = pool.submit(shelf.post, "a", max_tokens=50, ignore_eos=True)
            wait_for(lambda: shelf.held()["a"]["requests"])
            second = pool.submit(shelf.post, "b")
            wait_for(lambda: list(shelf.held()) == ["b"], 300)
            assert shelf.held()["b"]["status"] == "loading"
        assert first.result().json()["usage"]["completion_tokens"] == 50
        assert (second.result().status_code, shelf.workers()) == (200, 1)
    assert "b needs its memory" in shelf.log


def test_ollamas_keep_alive(shelf):
    def generate(**body):
        shelf.http.post("/api/generate", json={"model": "b"} | body).raise_for_status()

    generate(keep_alive=-1)
    assert shelf.held()["b"]["expires_at"] is None
    generate(keep_alive=0)
    wait_for(lambda: "b" not in shelf.held())
    assert [each["name"] for each in shelf.http.get("/api/tags").json()["models"]] == list(
        shelf.statuses()
    )


def test_a_client_can_have_nothing_downloaded_and_no_folder_opened(shelf, tiny_llama):
    shelf.download("org/config-only", without=["model.safetensors"])
    for name in ("org/unknown", "org/config-only", str(tiny_llama), "gpt-4o"):
        error = shelf.post(name).json()["error"]
        assert error["code"] == "model_not_found"
        assert "Choose from: a, b, org/c. " in error["message"]
    assert "Name a model" in shelf.post(None).json()["error"]["message"]
    folder = shelf.download("org/partial", without=["tokenizer.json"])
    error = shelf.post("org/partial").json()["error"]
    assert error["code"] == "model_load_failed"
    assert error["message"].endswith("run: modelbay pull org/partial")
    assert "org/partial" not in shelf.held()
    shutil.rmtree(folder)


def test_what_is_pulled_is_offered_at_once_and_shows_no_path(shelf):
    namesake = tiny.write_llama(shelf.root / "private" / "other" / "a")
    with contextlib.chdir(namesake):
        (namesake / "own.jinja").write_text("{{ messages[0].content }}")
        shelf.command("pull", ".", "-q", "q8", "--conv-template", "own.jinja")
    assert len([name for name in shelf.statuses() if name.startswith("a-")]) == 2
    body = {"model": str(namesake), "messages": [{"role": "user", "content": "abc"}]}
    reply = shelf.http.post("/v1/chat/completions", json=body | {"max_tokens": 1})
    assert reply.json()["usage"]["prompt_tokens"] == 3
    shown = [shelf.http.get(path).text for path in ("/v1/models", "/ps", "/ready", "/metrics")]
    assert "private" not in "".join([reply.text, *shown])
    shutil.rmtree(namesake)
    assert list(shelf.statuses()) == ["a", "b", "org/c"]


def test_a_reload_keeps_what_is_unchanged_and_can_pin_a_model(shelf):
    shelf.reload()
    before, folder = shelf.text("b"), shelf.root / "private" / "b"
    worker = shelf.worker(folder)
    shelf.reload()
    assert (shelf.text("b"), shelf.worker(folder)) == (before, worker)
    os.replace(
        tiny.write_llama(shelf.root / "new", seed=5) / "model.safetensors",
        folder / "model.safetensors",
    )
    shelf.reload(model=str(folder), quantization="q8", **{"on-demand": True, "keep-alive": 0})
    assert shelf.text("b") == shelf.text(None) != before
    wait_for(lambda: shelf.workers() == 1)
    assert shelf.statuses() == {"b": "ready", "a": "unloaded", "org/c": "unloaded"}
    assert shelf.held()["b"]["expires_at"] is None
