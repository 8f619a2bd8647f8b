import json
import os

import pytest

from modelbay import cache


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELBAY_HOME", str(home := tmp_path / "home"))
    (tmp_path / "local").mkdir()
    monkeypatch.chdir(tmp_path)
    for model, size in (("HF://org/name", 2_000_000), ("./local", 5000)):
        write = lambda folder, size=size: (folder / "data").write_bytes(bytes(size))  # noqa: E731
        cache.entry("weights", cache.key_of(model), write, {"model": model, "form": "q8"})
    (home / "downloads/org--name").mkdir(parents=True)
    (home / "downloads/org--name/.listing.json").write_text("{}")
    (home / "weights/my own").mkdir()
    return home


def listed(command):
    return [
        (e["kind"], e["model"]) for e in json.loads(command("cache", "list", "--json"))["entries"]
    ]


def test_entries_are_listed_with_their_sizes(command, home, tmp_path):
    assert command("cache", "path").strip() == str(home)
    assert listed(command) == [
        ("weights", str(tmp_path / "local")), ("downloads", "org/name"), ("weights", "org/name"),
    ]  # fmt: skip
    assert command("cache", "list").splitlines()[3].split()[1:6] == [
        "weights", "org/name", "q8", "2.0", "MB",
    ]  # fmt: skip


def test_remove_takes_a_model_an_id_or_an_age(command, home):
    assert "nothing of absent" in command("cache", "remove", "local", "absent", status=1)
    os.utime(home / "downloads/org--name", (0, 0))
    command("cache", "remove", "--unused-for", 30)
    assert [kind for kind, _ in listed(command)] == ["weights", "weights"]
    command("cache", "remove", "local/")
    assert listed(command) == [("weights", "org/name")]
    assert "2.0 MB" in command("cache", "remove", cache.key_of("HF://org/name")[:8])


def test_clear_leaves_what_is_not_modelbays(command, home):
    command("cache", "clear")
    assert [path.name for path in home.glob("*/*/")] == ["my own"]
