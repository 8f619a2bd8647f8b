"""Models from a hub, which here is a small server on loopback."""

import hashlib
import http.server
import json
import os
import re
import shutil
import socket
import threading
import time
import urllib.parse
import uuid

import gguf_files
import huggingface_hub
import numpy as np
import pytest
import quantizers
import tiny
from huggingface_hub import close_session, constants
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.cache import inventory
from modelbay.checkpoint.hub.store import HubCache
from modelbay.cli import main
from modelbay.pipeline.source import Source

WEIGHTS = "model.safetensors"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(self.path.partition("?")[0])
        listing = re.fullmatch(r"/api/models/(.*?)(?:/revision/(.*))?()", path)
        name, revision, file = (listing or re.fullmatch(r"/(.*)/resolve/(\w+)/(.*)", path)).groups()
        if name not in hub.revisions:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if refusal := hub.refuse(file, self.headers):
            return self.answer(*refusal)
        if (commit := hub.revisions[name].get(revision or "main", revision)) not in hub.folders:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.folders[commit]
        if listing:
            files = [{"rfilename": each.name} for each in folder.iterdir()]
            about = {"id": name, "sha": commit, "siblings": files, "private": hub.private}
            return self.answer(200, {}, json.dumps(about).encode())
        data = (folder / file).read_bytes()
        digest = hashlib.sha1 if file.endswith(".json") else hashlib.sha256  # Git's, or its LFS's.
        headers = {"X-Repo-Commit": commit, "ETag": digest(data).hexdigest()}
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        breaks = self.command == "GET" and file == WEIGHTS and hub.breaks_at is not None
        hub.sent += [file] * (self.command == "GET")
        hub.starts += [start] * (self.command == "GET")
        cut = max(hub.breaks_at - start, 0) if breaks else None
        return self.answer(206 if start else 200, headers, data[start:], cut)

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
        self.revisions, self.folders, self.sent, self.starts = {}, {}, [], []
        self.breaks_at, self.private, self.refuse = None, False, lambda file, headers: None

    def publish(self, folder, name=None, revision="main"):
        name, commit = name or f"tests/{uuid.uuid4().hex}", uuid.uuid4().hex + "c" * 8
        self.revisions.setdefault(name, {})[revision], self.folders[commit] = commit, folder
        return name

    def snapshot(self, name):
        return HubCache(name).snapshot(self.revisions[name]["main"])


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
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
        monkeypatch.setenv("HF_TOKEN", "a-stranger")
        monkeypatch.setattr(time, "sleep", lambda _, sleep=time.sleep: sleep(0.001))
        yield server
        close_session()
        server.shutdown()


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
    assert not private or HubCache(name).path.stat().st_mode & 0o077 == 0


def test_an_adapter(hub, tiny_llama, tmp_path):
    module = "model.layers.0.self_attn.o_proj"
    pair = {"lora_A": np.ones((1, 96), "f4"), "lora_B": np.ones((96, 1), "f4")}
    tensors = {f"base_model.model.{module}.{part}.weight": t for part, t in pair.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    tiny.write_json(tmp_path / "adapter_config.json", {"r": 1, "lora_alpha": 2})
    merged = Source.open(tiny_llama).with_adapter(hub.publish(tmp_path)).tensors()
    expected = load_file(tiny_llama / WEIGHTS)[f"{module}.weight"] + 2
    np.testing.assert_array_equal(merged[f"{module}.weight"].whole(), expected)


def test_a_download_that_breaks_off_goes_on_where_it_stopped(hub, tiny_llama):
    name, hub.breaks_at = hub.publish(tiny_llama), 50_000
    with pytest.raises(modelbay.CheckpointError, match=r"cannot be downloaded .* arrived is kept"):
        quantizers.parameters(name)
    assert not (hub.snapshot(name) / WEIGHTS).exists()
    hub.breaks_at, hub.starts = None, []
    quantizers.assert_same_weights(name, tiny_llama)
    assert hub.starts == [50_000]
    assert not list(HubCache(name).path.rglob("*.incomplete"))


def test_a_damaged_start_of_a_file_is_discarded(hub, tiny_llama):
    name, hub.breaks_at = hub.publish(tiny_llama), 50_000
    with pytest.raises(modelbay.CheckpointError):
        quantizers.parameters(name)
    next(HubCache(name).path.rglob("*.incomplete")).write_bytes(bytes(50_000))
    hub.breaks_at = None
    with pytest.raises(modelbay.CheckpointError, match="arrived damaged"):
        quantizers.parameters(name)
    quantizers.assert_same_weights(name, tiny_llama)


def test_other_tools_and_modelbay_share_one_copy(hub, tiny_llama):
    name = hub.publish(tiny_llama)
    commit = hub.revisions[name]["main"]
    huggingface_hub.hf_hub_download(name, WEIGHTS, revision=commit)
    quantizers.assert_same_weights(name, tiny_llama)
    assert hub.sent.count(WEIGHTS) == 1
    found = huggingface_hub.try_to_load_from_cache(name, "tokenizer.json")
    assert found == str(hub.snapshot(name) / "tokenizer.json")
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_a_model_stays_at_its_commit_until_it_is_pulled(hub, tiny_llama, tmp_path, command):
    name, newer = hub.publish(tiny_llama), tiny.write_llama(tmp_path / "newer", seed=5)
    quantizers.parameters(name)
    first = hub.revisions[name]["main"]
    hub.publish(newer, name)
    quantizers.assert_same_weights(name, tiny_llama)
    hub.breaks_at = 0
    command("pull", name, "-q", "q8", status=1)
    quantizers.assert_same_weights(name, tiny_llama)
    hub.breaks_at = None
    assert f"at revision {hub.revisions[name]['main'][:12]}" in command("pull", name, "-q", "q8")
    quantizers.assert_same_weights(name, newer)
    quantizers.assert_same_weights(f"{name}@{first}", tiny_llama)


def test_a_revision_by_its_name_and_an_id_without_an_owner(hub, tiny_llama, tmp_path, command):
    name = hub.publish(tiny_llama, uuid.uuid4().hex)
    hub.publish(tiny.write_llama(tmp_path / "v2", rope_theta=5e4), name, "refs/pr/2")
    assert Source.open(name).config.rope.theta == 1e4
    assert Source.open(f"{name}@refs/pr/2").config.rope.theta == 5e4
    report = command("inspect", name, "--revision", "refs/pr/2", "--json")
    assert '"rope_theta": 50000.0' in report
    with pytest.raises(modelbay.CheckpointError, match="does not have that revision"):
        modelbay.Engine(name, revision="v3")
    with pytest.raises(modelbay.RequestError, match="not on the hub"):
        modelbay.Engine(tiny_llama, revision="main")
    with pytest.raises(modelbay.RequestError, match="not the name of a branch"):
        modelbay.Engine(name, revision="../x")


@pytest.mark.parametrize("use", ["convert", "run"])
def test_damage_by_the_disk_is_not_passed_on(hub, tiny_llama, engine, tmp_path, use):
    quantizers.parameters(name := hub.publish(tiny_llama))
    before = (file := hub.snapshot(name) / WEIGHTS).stat()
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
        ((404, {"X-Error-Code": "RevisionNotFound"}), "modelbay pull tests/"),
        ((429, {}), "limits your requests"),
        ((503, {}), "HTTP 503.*Wait a while"),
    ],
)
def test_a_refusal_is_explained(hub, tiny_llama, refusal, message, of_files):
    hub.refuse = lambda file, headers: refusal if bool(file) == of_files else None
    with pytest.raises(modelbay.CheckpointError, match=message):
        modelbay.load_tokenizer(hub.publish(tiny_llama))


def test_one_gguf_file_of_a_repository(hub, tmp_path):
    first, plain = gguf_files.write_pair(tmp_path, parts=2)
    for part in list(first.parent.iterdir()):
        part.rename(part.with_name(part.name.replace("model", "model-F32")))
    for other in ("model-Q8_0.gguf", "config.json"):
        (first.parent / other).write_text("unwanted")
    name = hub.publish(first.parent)
    with pytest.raises(modelbay.CheckpointError, match=f"as in {name}:F32, from F32, Q8_0"):
        Source.open(name)
    quantizers.assert_same_weights(f"{name}:f32", plain)
    assert hub.sent == [f"model-F32-0000{n}-of-00002.gguf" for n in (1, 2)]


@pytest.mark.parametrize("offline", [True, False], ids=["offline", "the hub is down"])
def test_what_other_tools_fetched_runs_without_the_hub(
    hub, tiny_llama, tmp_path, monkeypatch, offline
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    monkeypatch.setenv("MODELBAY_HOME", str(tmp_path / "home"))
    name, hub.refuse = hub.publish(tiny_llama), lambda file, headers: (503, {})
    cause = "Unset HF_HUB_OFFLINE" if offline else "HTTP 503"
    with pytest.raises(modelbay.CheckpointError, match=cause):
        modelbay.load_tokenizer(name)
    shutil.copytree(tiny_llama, hub.snapshot(name))
    HubCache(name).point("main", hub.revisions[name]["main"])
    before = sorted(HubCache(name).path.rglob("*"))
    with modelbay.Engine(name, quantization="q8") as engine:
        assert engine.completions.create(prompt="Hi", max_tokens=1).usage.completion_tokens == 1
    assert sorted(HubCache(name).path.rglob("*")) == before
    large = {entry.kind for entry in inventory.entries() if entry.bytes > 20_000}
    assert large == {"weights", "libraries", "kernels"}
    (hub.snapshot(name) / WEIGHTS).unlink()
    with pytest.raises(modelbay.CheckpointError, match=cause):
        quantizers.parameters(name)


def test_an_original_config_from_the_hub_costs_no_weights(hub, tmp_path):
    folder, plain = quantizers.write_mlc_llama(tmp_path)
    tiny.edit_json(plain / "config.json", rope_theta=5e4)
    assert Source.open(folder, original_config=hub.publish(plain)).config.rope.theta == 5e4
    assert WEIGHTS not in hub.sent
