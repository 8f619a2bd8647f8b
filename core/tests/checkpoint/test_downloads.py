"""Models from a hub, which here is a small server on loopback."""

import contextlib
import hashlib
import http.server
import json
import os
import shutil
import socket
import threading
import time
import uuid

import numpy as np
import pytest
import quantizers
import tiny
from huggingface_hub import close_session, constants
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.checkpoint.hub import HubModel
from modelbay.cli import main
from modelbay.pipeline.source import Source

COMMIT = "c" * 40
WEIGHTS = "model.safetensors"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        listing = path.startswith("/api/models/")
        name, _, file = (
            path.removeprefix("/api/models").lstrip("/").partition(f"/resolve/{COMMIT}/")
        )
        if name not in hub.folders:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if refusal := hub.refuse(file, self.headers):
            return self.answer(*refusal)
        folder = hub.folders[name]
        if listing:
            files = [{"rfilename": each.name} for each in folder.iterdir()]
            about = {"id": name, "sha": COMMIT, "siblings": files, "private": hub.private}
            return self.answer(200, {}, json.dumps(about).encode())
        data = (folder / file).read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        breaks = self.command == "GET" and file == WEIGHTS and hub.breaks > 0
        hub.breaks -= breaks
        hub.sent += [file] * (self.command == "GET")
        return self.answer(200, headers, data, len(data) // 2 if breaks else None)

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, headers, data=b"", cut=None):
        self.send_response(status)
        for header in (*headers.items(), ("Content-Length", len(data))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data[:cut] if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders, self.sent, self.breaks, self.refuse = {}, [], 0, lambda file, headers: None
        self.private = False

    def publish(self, folder):
        self.folders[name := f"tests/{uuid.uuid4().hex}"] = folder
        return name


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:

        def only_here(host, port, *rest, resolve=socket.getaddrinfo, **options):
            if (host, port) != server.server_address:
                pytest.fail(f"The hub's client turned to {host}:{port}.")
            return resolve(host, port, *rest, **options)

        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        close_session()  # A connection that is open already would pass the guard.
        monkeypatch.setattr(socket, "getaddrinfo", only_here)
        monkeypatch.setenv("no_proxy", "*")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "a-stranger")
        monkeypatch.setattr(time, "sleep", lambda _, sleep=time.sleep: sleep(0.001))
        yield server
        close_session()
        server.shutdown()
    for name in server.folders:
        shutil.rmtree(HubModel(name).path, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            HubModel(name).path.with_suffix(".lock").unlink()


def test_only_what_is_needed_is_fetched_and_only_once(hub, tmp_path, monkeypatch):
    folder = tiny.write_llama(tmp_path / "model")
    for unwanted in ("modeling.py", "pytorch_model.bin", "model.gguf"):
        (folder / unwanted).write_text("unwanted")
    modelbay.load_tokenizer(name := hub.publish(folder))
    assert hub.sent == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    quantizers.assert_same_weights(name, folder)
    assert hub.sent[3:] == [WEIGHTS]
    hub.refuse = lambda file, headers: pytest.fail("The hub was asked again.")
    quantizers.assert_same_weights(f"HF://{name}", folder)


def early_gptq(folder):
    coded, plain = quantizers.write_pair(folder, quantizers.gptq, None)
    tiny.write_json(coded / "quantize_config.json", {"bits": 4, "group_size": 32})
    (coded / WEIGHTS).rename(coded / "gptq_model-4bit-32g.safetensors")
    return coded, plain


@pytest.mark.parametrize("write", [early_gptq, quantizers.write_mlc_llama])
def test_quantized_and_converted_folders(hub, tmp_path, write):
    coded, plain = write(tmp_path)
    name, out = hub.publish(coded), tmp_path / "out"
    assert quantizers.assert_same_weights(name, plain) == {"int4"}
    main(["convert", name, "-o", str(out)], standalone_mode=False)
    assert quantizers.assert_same_weights(hub.publish(out), plain) == {"int4"}


@pytest.mark.parametrize("private", [False, True])
def test_a_private_repository_gives_a_private_folder(hub, tiny_llama, tmp_path, private):
    hub.private, name = private, hub.publish(tiny_llama)
    main(["convert", name, "-q", "q8", "-o", str(tmp_path / "out")], standalone_mode=False)
    (usual := tmp_path / "usual").touch()
    modes = {file.stat().st_mode & 0o777 for file in (tmp_path / "out").iterdir()}
    assert modes == {0o600 if private else usual.stat().st_mode & 0o777}
    assert HubModel(name).path.stat().st_mode & 0o077 == 0


def test_an_adapter(hub, tiny_llama, tmp_path):
    module = "model.layers.0.self_attn.o_proj"
    pair = {"lora_A": np.ones((1, 96), "f4"), "lora_B": np.ones((96, 1), "f4")}
    tensors = {f"base_model.model.{module}.{part}.weight": t for part, t in pair.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    tiny.write_json(tmp_path / "adapter_config.json", {"r": 1, "lora_alpha": 2})
    merged = Source.open(tiny_llama).with_adapter(hub.publish(tmp_path)).tensors()
    expected = load_file(tiny_llama / WEIGHTS)[f"{module}.weight"] + 2
    np.testing.assert_array_equal(merged[f"{module}.weight"].whole(), expected)


def test_a_download_that_breaks_off(hub, tiny_llama):
    name, hub.breaks = hub.publish(tiny_llama), 1000
    with pytest.raises(modelbay.CheckpointError, match=r"Cannot download .* arrived are kept"):
        quantizers.parameters(name)
    assert not (HubModel(name).path / WEIGHTS).exists()
    (killed := HubModel(name).path / ".cache/huggingface/download/x.incomplete").touch()
    hub.breaks, hub.sent = 2, []
    quantizers.assert_same_weights(name, tiny_llama)
    assert hub.sent == [WEIGHTS] * 3
    assert not killed.exists()


@pytest.mark.parametrize("file", [WEIGHTS, "config.json", ".listing.json", ".marks.json"])
def test_a_damaged_download_is_fetched_again(hub, tiny_llama, file):
    quantizers.parameters(name := hub.publish(tiny_llama))
    damaged, hub.sent = HubModel(name).path / file, []
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    quantizers.assert_same_weights(name, tiny_llama)
    assert file.startswith(".") or hub.sent == [file]


@pytest.mark.parametrize("use", ["convert", "run"])
def test_damage_by_the_disk_is_not_passed_on(hub, tiny_llama, engine, tmp_path, monkeypatch, use):
    monkeypatch.setattr("modelbay.cache.integrity.ALWAYS_READ", 0)
    quantizers.parameters(name := hub.publish(tiny_llama))
    before = (file := HubModel(name).path / WEIGHTS).stat()
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    if use == "convert":
        main(
            ["convert", name, "-q", "q8", "-o", name := str(tmp_path / "out")],
            standalone_mode=False,
        )
    with modelbay.Engine(name, quantization="q8") as mended:
        ids = tiny.random_ids(9)
        assert list(tiny.prompt_logprobs(mended, ids)) == list(tiny.prompt_logprobs(engine, ids))


def test_a_gated_model_works_once_the_user_has_logged_in(hub, tiny_llama, monkeypatch):
    def refuse(file, headers):
        known = headers["Authorization"] == "Bearer a-member"
        return (403, {"X-Error-Code": "GatedRepo"}) if file and not known else None

    name, hub.refuse = hub.publish(tiny_llama), refuse
    with pytest.raises(modelbay.CheckpointError, match=f"is gated.*{name}.*HF_TOKEN"):
        modelbay.load_tokenizer(name)
    monkeypatch.setenv("HF_TOKEN", "a-member")
    assert modelbay.load_tokenizer(name).encode("a") == [97]


@pytest.mark.parametrize("of_files", [False, True])
@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, {"X-Error-Code": "RepoNotFound"}), "not a folder here.*HTTP 401"),
        ((403, {}), "does not give it to you .HTTP 403"),
        ((404, {"X-Error-Code": "RevisionNotFound"}), "modelbay cache remove tests/"),
        ((429, {}), "limits your requests"),
        ((503, {}), "HTTP 503.*Wait a while"),
    ],
)
def test_a_refusal_is_explained(hub, tiny_llama, refusal, message, of_files):
    hub.refuse = lambda file, headers: refusal if bool(file) == of_files else None
    with pytest.raises(modelbay.CheckpointError, match=message):
        modelbay.load_tokenizer(hub.publish(tiny_llama))


def test_a_repository_of_gguf_files(hub, tmp_path):
    (tmp_path / "model.Q4_0.gguf").touch()
    with pytest.raises(modelbay.CheckpointError, match="as GGUF"):
        modelbay.load_tokenizer(hub.publish(tmp_path))


def test_offline_the_hubs_own_cache_serves(hub, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    name = hub.publish(tiny_llama)
    with pytest.raises(modelbay.CheckpointError, match=r"not in the cache.*Unset HF_HUB_OFFLINE"):
        modelbay.load_tokenizer(name)
    cached = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
    shutil.copytree(tiny_llama, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    quantizers.assert_same_weights(name, tiny_llama)
    assert not hub.sent


def test_an_original_config_from_the_hub_costs_no_weights(hub, tmp_path):
    folder, plain = quantizers.write_mlc_llama(tmp_path)
    tiny.edit_json(plain / "config.json", rope_theta=5e4)
    assert Source.open(folder, original_config=hub.publish(plain)).config.rope.theta == 5e4
    assert WEIGHTS not in hub.sent
