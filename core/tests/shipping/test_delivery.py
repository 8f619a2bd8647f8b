"""`modelbay deliver`, to folders and to a mock of the hub."""

import collections
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from click.testing import CliRunner
from huggingface_hub import ModelCard

from modelbay import cache
from modelbay.cli import main
from modelbay.pipeline.weights import shards
from modelbay.shipping.delivery import weights

from .mock_hub import TOKEN, running_hub

CHAT, RECORD = "mlc-chat-config.json", "modelbay-delivery.json"
WEIGHTS = "weights-00001.safetensors"
SHARD_BYTES = 100_000
"""The tiny Llama then has three shards in q8, and two in q4."""
THEIR_CARD = b"""---
license: other
license_name: tiny-1
license_link: LICENSE
language: [en, no]
base_model: secret-project/checkpoint-500
datasets: [/home/them/data]
---
Trained in /home/them.
"""


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


class Folder:
    """A destination, as a test reads and changes it."""

    name = "./out"

    def __init__(self, path):
        self.path = path

    def files(self):
        return contents(self.path)

    def put(self, name, data):
        self.path.mkdir(exist_ok=True)
        (self.path / name).unlink() if data is None else (self.path / name).write_bytes(data)


class Repository:
    name = "alice/out"

    def __init__(self, hub):
        self.hub = hub

    def files(self):
        found = self.hub.repositories.get(self.name)
        return {k: v for k, v in found.files.items() if k != ".gitattributes"} if found else {}

    def put(self, name, data):
        found = self.hub.repositories.get(self.name) or self.hub.add(self.name, {}, private=True)
        found.commit({k: v for k, v in (found.files | {name: data}).items() if v is not None})


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "SHARD_BYTES", SHARD_BYTES)
    with running_hub(monkeypatch, tmp_path / "hf") as running:
        yield running


@pytest.fixture
def model(tmp_path):
    """With weights of its own, since conversions wait in a cache that all tests share."""
    folder = tiny.write_llama(tmp_path / "tiny", seed=list(os.urandom(8)))
    (folder / "README.md").write_bytes(THEIR_CARD)
    (folder / "LICENSE").write_text("Be kind.")
    return folder


@pytest.fixture(params=["folder", "hub"])
def place(request, hub, tmp_path):
    return Folder(tmp_path / "out") if request.param == "folder" else Repository(hub)


@pytest.fixture
def conversions(monkeypatch):
    done = []

    def counted(source, quantization, *rest, convert=weights.convert, **options):
        done.append(quantization)
        return convert(source, quantization, *rest, **options)

    monkeypatch.setattr(weights, "convert", counted)
    return done


@pytest.fixture
def spec(model, tmp_path):
    def write(destination, **task):
        task = {"model": "tiny", "quantization": "q8", "destination": destination} | task
        tiny.write_json(tmp_path / "spec.json", {"tasks": [task]})
        return tmp_path / "spec.json"

    return write


@pytest.fixture
def deliver(spec):
    """Delivers one task, and gives its part of the report."""

    def run(destination, *flags, **task):
        done = CliRunner().invoke(
            main, ["deliver", str(spec(destination, **task)), "--json", *flags]
        )
        assert done.stdout and "bug in modelbay" not in done.output, done.output
        [report] = json.loads(done.stdout)["deliveries"]
        assert done.exit_code == (report["status"] == "failed")
        return report

    return run


def test_a_delivery_is_the_converted_folder_and_runs(command, deliver, model, place, tmp_path):
    overrides = {"q8": {"prefill_chunk_size": 64}}
    report = deliver(place.name, conv_template="chatml", overrides=overrides, base_model="org/tiny")
    flags = ["--conv-template", "chatml", "--prefill-chunk-size", 64]
    command("convert", model, "-q", "q8", "-o", tmp_path / "by-hand", *flags)
    files, expected = place.files(), contents(tmp_path / "by-hand")
    assert (
        files.keys() == {*expected, "README.md", "LICENSE", RECORD} == {*report["written"], RECORD}
    )
    assert {name: files[name] for name in expected} == expected
    card = ModelCard(files["README.md"].decode()).data
    assert (card.license, card.base_model) == ("other", "org/tiny")
    asked = ["Hi", "--temperature", 0, "--max-tokens", 6, "--threads", 1, "--json"]
    replies = [
        json.loads(CliRunner().invoke(main, list(map(str, ["run", each, *asked]))).stdout)[
            "choices"
        ]
        for each in (getattr(place, "path", place.name), tmp_path / "by-hand")
    ]
    assert replies[0] == replies[1]


def test_only_what_has_changed_is_done_again(deliver, model, place, conversions):
    assert deliver(place.name, "--dry-run")["status"] == "converted"
    assert (place.files(), conversions) == ({}, [])
    assert "no weights of tiny in q8" in deliver(place.name, "--config-only")["error"]
    assert deliver(place.name)["status"] == "converted"
    first = place.files()
    assert deliver(place.name)["status"] == "up_to_date"

    shorter = {"overrides": {"q8": {"context_window_size": 256}}}
    foreseen = deliver(place.name, "--dry-run", **shorter)
    assert place.files() == first
    assert deliver(place.name, **shorter) == foreseen
    assert (foreseen["status"], foreseen["written"]) == ("renewed", ["README.md", CHAT])
    assert json.loads(place.files()[CHAT])["context_window_size"] == 256
    deliver(place.name)
    assert (place.files(), conversions) == (first, ["q8"])

    place.put(WEIGHTS, None)
    assert deliver(place.name)["written"] == [WEIGHTS]
    assert deliver(place.name, "--reconvert")["status"] == "up_to_date"
    assert (place.files(), conversions) == (first, ["q8"] * 3)


def test_the_config_alone_needs_no_weights(deliver, model, place):
    deliver(place.name)
    first = place.files()
    (model / "model.safetensors").unlink()
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE + "Well, ")
    report = deliver(place.name, gen_config_only=True)
    assert report["written"] == ["chat_template.jinja", "modelbay.json"]
    assert place.files()[WEIGHTS] == first[WEIGHTS]
    assert "has no weights" in deliver(place.name, "--dry-run")["error"]
    tiny.edit_json(model / "config.json", rope_theta=500.0)
    assert "that fit this config" in deliver(place.name, "--config-only")["error"]


def test_our_stale_files_go_and_other_peoples_stay(deliver, model, place):
    place.put("notes.txt", b"Mine")
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE)
    deliver(place.name)
    mine = {"notes.txt": b"Mine", "README.md": b"# Mine", "tokenizer_config.json": b"{}"}
    for name, data in mine.items():
        place.put(name, data)
    (model / "chat_template.jinja").unlink()
    report = deliver(place.name, quantization="q4")
    assert report["removed"] == ["chat_template.jinja", "weights-00003.safetensors"]
    assert report["kept"] == ["README.md", "tokenizer_config.json"]
    assert mine.items() <= (files := place.files()).items()
    assert not files.keys() & report["removed"]

    tiny.edit_json(model / "tokenizer_config.json", model_max_length=99)
    assert "tokenizer_config.json in" in deliver(place.name, quantization="q4")["error"]
    assert place.files() == files
    report = deliver(place.name, "--overwrite", quantization="q4")
    assert (report["written"], report["kept"]) == (
        ["modelbay.json", "tokenizer_config.json"],
        ["README.md"],
    )


def test_another_model_is_not_replaced_unasked(deliver, place, conversions):
    place.put("config.json", b"{}")
    place.put("chat_template.jinja", b"Another model's")
    assert "no delivery put there" in deliver(place.name)["error"]
    assert conversions == []
    assert deliver(place.name, "--overwrite")["removed"] == ["chat_template.jinja"]
    first = place.files()
    assert "holds a delivery of 'tiny'" in deliver(place.name, model_id="other")["error"]
    place.put(WEIGHTS, first[WEIGHTS][::-1])
    assert f"{WEIGHTS} in" in deliver(place.name)["error"]
    assert deliver(place.name, "--overwrite")["written"] == [WEIGHTS]
    place.put(RECORD, first[RECORD].replace(b'"LICENSE"', b'"../LICENSE"'))
    assert "damaged" in deliver(place.name)["error"]
    assert deliver(place.name, "--overwrite")["written"] == []
    assert place.files() == first


def test_nothing_private_is_published(deliver, model, tmp_path):
    tiny.edit_json(model / "config.json", _name_or_path=str(model))
    tiny.edit_json(model / "tokenizer_config.json", use_auth_token=TOKEN, token=TOKEN)
    (model / "license_plates.txt").write_text("/home/them")
    (model / "model.safetensors").chmod(0o600)
    (template := tmp_path / "chat.jinja").write_text(tiny.TEMPLATE)
    assert deliver("./out", conv_template="chat.jinja")["status"] == "converted"
    published = b"".join(contents(tmp_path / "out").values())
    private = (str(tmp_path), "/home/them", "secret-project", TOKEN)
    assert not [each for each in private if each.encode() in published]
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "out").iterdir()} == {0o600}

    template.write_text(f"{{# {TOKEN} #}}{tiny.TEMPLATE}")
    assert "holds an access token" in deliver("./out", conv_template="chat.jinja")["error"]
    (model / "NOTICE").symlink_to(template)
    assert "outside the model's folder" in deliver("./out")["error"]


def test_a_model_from_the_hub_is_credited_and_followed(deliver, hub, model, tmp_path, conversions):
    source, place = hub.add("org/tiny", contents(model)), Repository(hub)
    assert deliver(place.name, "--dry-run", model="HF://org/tiny")["status"] == "converted"
    assert "model.safetensors" not in hub.downloads
    deliver(place.name, model="org/tiny")
    assert ModelCard(place.files()["README.md"].decode()).data.to_dict() == {
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
        "language": ["en", "no"],
        "library_name": "modelbay",
        "license": "other",
        "license_link": "LICENSE",
        "license_name": "tiny-1",
        "tags": ["modelbay", "q8"],
    }
    assert place.files()["LICENSE"] == b"Be kind."

    shutil.rmtree(tmp_path / "hf")  # As on another machine.
    assert deliver(place.name, model="org/tiny")["status"] == "up_to_date"
    assert hub.downloads.count("model.safetensors") == 1
    source.commit(source.files | {"LICENSE": b"Be kinder."})
    assert deliver(place.name, model="org/tiny")["written"] == ["LICENSE"]
    assert conversions == ["q8"]

    hub.lists_sha256 = False  # Then shards of equal size must not pass for equal.
    source.commit(source.files | contents(tiny.write_llama(tmp_path / "tuned", seed=1)))
    assert deliver(place.name, "--config-only", model="org/tiny")["status"] == "up_to_date"
    assert WEIGHTS in deliver(place.name, model="org/tiny")["written"]
    assert deliver(place.name, model="org/tiny")["status"] == "up_to_date"
    hub.refusals["info"] = 418  # The cache still has the first commit as the model's.
    assert "HTTP 418" in deliver("./out", model="org/tiny")["error"]


def test_visibility(deliver, hub, model):
    assert deliver("alice/new")["private"] is hub.repositories["alice/new"].private is True
    assert deliver("alice/new", private=False)["private"] is True
    assert deliver("alice/open", private=False)["private"] is False
    assert deliver("alice/open")["private"] is hub.repositories["alice/open"].private is False
    assert "the spec says private" in deliver("alice/open", private=True)["error"]
    hub.add("org/tiny", contents(model), private=True)
    assert "source is private or gated" in deliver("alice/open", model="org/tiny")["error"]


def test_what_the_hub_refuses_is_explained_and_converted_once(
    deliver, hub, monkeypatch, conversions
):
    place = Repository(hub)
    with monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        assert "hf auth login" in deliver(place.name)["error"]
    assert conversions == []
    hub.refusals["create"] = 403
    assert "a token that may write there" in deliver(place.name)["error"]
    hub.refusals.clear()
    place.put("notes.txt", b"Mine")
    hub.before = lambda route: route == "commit" and place.put("README.md", b"# Mine")
    assert "Someone has changed it meanwhile" in deliver(place.name)["error"]
    hub.before = lambda route: None
    hub.repositories[place.name].ignored = {"tokenizer.json"}
    assert "left tokenizer.json out" in deliver(place.name)["error"]
    hub.repositories[place.name].ignored = set()
    assert deliver(place.name)["written"] == ["tokenizer.json"]
    assert (place.files()["README.md"], conversions) == (b"# Mine", ["q8"])


def test_it_goes_on_after_a_failure(command, hub, model, tmp_path):
    tasks = [{"model": "./missing"}, {"model": "tiny", "quantization": ["q9", "q4"]}]
    tiny.write_json(spec := tmp_path / "all.json", {"default_quantization": "q8", "tasks": tasks})
    said = command("deliver", spec, status=1)
    assert list(hub.repositories) == ["alice/tiny-q8-modelbay", "alice/tiny-q4-modelbay"]
    assert "alice/tiny-q4-modelbay (private)  delivered" in said
    summary = said.partition("Error: 2 of 4 deliveries failed:\n")[2].splitlines()
    assert summary[0].startswith("  missing in q8: ")
    assert summary[1].startswith("  tiny in q9: There is no quantization 'q9'")
    said = command("deliver", spec, "--only", "missing", "--username", "bob", status=1)
    assert "bob/missing-q8-modelbay" in said and "1 of 1" in said
    assert "Give one of missing, tiny" in command("deliver", spec, "--only", "tin", status=1)


KILLABLE = f"""
import os, re, signal, sys
from modelbay.cli import main
from modelbay.pipeline.weights import shards
from modelbay.shipping.delivery import run

shards.SHARD_BYTES = {SHARD_BYTES}

def watch(event, arguments):
    if event in ("os.rename", "os.remove", "shutil.copyfile"):
        if re.search(fatal, " ".join(map(str, [event, *arguments]))):
            os.kill(os.getpid(), signal.SIGKILL)
        if event == "shutil.copyfile":
            print("copies", os.path.basename(arguments[0]), flush=True)

for line in sys.stdin:
    if (child := os.fork()) == 0:
        fatal = line.strip()
        print("started", os.getpid(), flush=True)
        sys.addaudithook(watch)
        main()
    print("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


class Killable:
    """Runs one command many times, each in a process that is forked after the slow imports."""

    def __init__(self, parent):
        self._parent, self.process, self.copies = parent, None, collections.Counter()

    def is_killed(self, before="^never"):
        """It kills itself before the first rename, removal or copy that matches this pattern."""
        print(before, file=self._parent.stdin, flush=True)
        for line in self._parent.stdout:
            match line.split():
                case ["started", process]:
                    self.process = int(process)
                case ["copies", name]:
                    self.copies[name] += 1
                case ["ended", status]:
                    assert int(status) in (0, -signal.SIGKILL)
                    return int(status) != 0
        pytest.fail("The parent of the deliveries has ended.")


@pytest.fixture
def killable(hub, tmp_path):
    command = [sys.executable, "-c", KILLABLE, "deliver", tmp_path / "spec.json", "--threads", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield Killable(it)


def waiting_conversions(model):
    entries = (cache.home() / "deliveries").glob("*/about.json")
    return [each for each in entries if str(model) in each.read_text()]


def test_a_killed_delivery_to_a_folder_is_finished(
    command, deliver, spec, killable, model, tmp_path
):
    """It replaces an earlier one. Each kill meets what the last one left."""
    deliver("./whole", quantization="q4")
    deliver("./out")
    out, earlier = tmp_path / "out", contents(tmp_path / "out")
    spec("./out", quantization="q4")

    assert killable.is_killed("rename .*/converted/weights-00002")
    assert killable.is_killed("copyfile .*weights-00002")
    assert killable.is_killed(f"rename .*/out/{RECORD}")
    assert earlier.items() <= contents(out).items()
    for step in (
        "remove .*/out/weights-00003",
        "/out/weights-00002",
        "rename .*/out/modelbay.json",
    ):
        assert killable.is_killed(step)
        assert "has no weights" in command("run", out, "Hi", status=1)
    assert killable.is_killed("remove .*/out/.modelbay-lock")
    assert not killable.is_killed()
    assert contents(out) == contents(tmp_path / "whole")
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "whole"))
    assert killable.copies == {WEIGHTS: 1, "weights-00002.safetensors": 1}
    assert waiting_conversions(model) == []


def test_a_killed_delivery_to_the_hub_uploads_nothing_twice(deliver, hub, killable, model):
    place = Repository(hub)
    deliver(place.name)
    whole, once = place.files(), sorted(hub.uploads)
    for each in (hub.repositories, hub.storage, hub.uploads):
        each.clear()

    def kill_after(route):
        def kill(done):
            if done == route:
                hub.after = lambda _: None
                hub.tickets.clear()  # Uploads that are still on the way break off.
                os.kill(killable.process, signal.SIGKILL)

        hub.after = kill
        assert killable.is_killed()

    kill_after("create")
    kill_after("put")
    assert (place.files(), len(hub.uploads), len(waiting_conversions(model))) == ({}, 1, 1)
    kill_after("put")
    kill_after("commit")  # It never learns that the commit was made.
    assert not killable.is_killed()
    assert (place.files(), sorted(hub.uploads)) == (whole, once)
    assert len(hub.repositories[place.name].commits) == 2
    assert waiting_conversions(model) == []
