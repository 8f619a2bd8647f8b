import json
import os
import subprocess
import sys

import pytest

from modelbay import cache
from modelbay.cache import integrity


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELBAY_HOME", str(home := tmp_path / "home"))
    (tmp_path / "local").mkdir()
    monkeypatch.chdir(tmp_path)
    for model, size in (("HF://org/name", 2_000_000), ("./local", 5000)):
        write = lambda folder, size=size: (folder / "data").write_bytes(bytes(size))  # noqa: E731
        cache.entry("weights", cache.key_of(model), write, {"model": model, "form": "q8"})
    cache.entry("listings", "0" * 24, lambda folder: None, {"model": "org/name"})
    (home / "weights/my own").mkdir()
    return home


def listed(command):
    return [
        (e["kind"], e["model"]) for e in json.loads(command("cache", "list", "--json"))["entries"]
    ]


def test_entries_are_listed_with_their_sizes(command, home, tmp_path):
    assert command("cache", "path").strip() == str(home)
    assert listed(command) == [
        ("weights", str(tmp_path / "local")), ("listings", "org/name"), ("weights", "org/name"),
    ]  # fmt: skip
    assert command("cache", "list").splitlines()[2].split()[1:6] == [
        "weights", "org/name", "q8", "2.0", "MB",
    ]  # fmt: skip


def test_remove_takes_a_model_an_id_or_an_age(command, home):
    assert "nothing of absent" in command("cache", "remove", "local", "absent", status=1)
    os.utime(home / "listings" / ("0" * 24), (0, 0))
    command("cache", "remove", "--unused-for", 30)
    assert [kind for kind, _ in listed(command)] == ["weights", "weights"]
    command("cache", "remove", "local/")
    assert listed(command) == [("weights", "org/name")]
    assert "2.0 MB" in command("cache", "remove", cache.key_of("HF://org/name")[:8])


def test_clear_leaves_what_is_not_modelbays(command, home):
    command("cache", "clear")
    assert [path.name for path in home.glob("*/*/")] == ["my own"]
    assert not list(home.glob("[wd]*/*.lock"))


def test_clear_takes_the_chats_history_which_is_private(command, home):
    (home / "chat-history").write_text("+my secret")
    assert cache.history_file().stat().st_mode & 0o777 == 0o600
    assert ("history", "") in listed(command)
    command("cache", "clear")
    assert not (home / "chat-history").exists()
    assert cache.history_file().stat().st_mode & 0o777 == 0o600


USER = """
from modelbay import cache

def pause(*_):
    print(flush=True)
    input()

cache.entry("weights", cache.key_of("./local"), None)
with (holds := cache.Holds()).collecting():
    folder = cache.entry("weights", cache.key_of("new"), pause, {"model": "new"})
    assert folder.exists()
pause()
holds.release()
pause()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_what_a_process_makes_or_uses_stays_until_it_is_done(command, home, tmp_path, killed):
    local = ("weights", str(tmp_path / "local"))
    with subprocess.Popen([sys.executable, "-c", USER], stdin=-1, stdout=-1, bufsize=0) as user:
        user.stdout.readline()
        assert f"in use by process {user.pid}" in command("cache", "clear")
        assert listed(command) == [("weights", ""), local]
        for left in ([local, ("weights", "new")], [local]):
            user.stdin.write(b"\n")
            assert user.stdout.readline()
            for folder in home.glob("weights/*/"):
                os.utime(folder, (0, 0))
            report = json.loads(command("cache", "remove", "--unused-for", 30, "--json"))
            assert [each["processes"] for each in report["in_use"]] == [[user.pid]] * len(left)
            assert listed(command) == left
        user.kill() if killed else user.stdin.write(b"\n")
    if not killed:  # It was in use until just now.
        command("cache", "remove", "--unused-for", 30)
        assert listed(command) == [local]
    assert "in use" not in command("cache", "clear")
    assert listed(command) == []
    assert not list(home.glob(f"holds/{user.pid}-*"))


def test_verify_finds_damage_that_left_the_size_and_the_time(command, home, monkeypatch):
    monkeypatch.setattr(integrity, "ALWAYS_READ", 0)
    file = home / "weights" / cache.key_of("./local") / "data"
    before, used = file.stat(), file.parent.stat().st_mtime_ns
    assert "Nothing is damaged" in command("cache", "verify")
    assert file.parent.stat().st_mtime_ns == used
    with file.open("r+b") as opened:
        opened.write(b"\1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert command("cache", "verify", status=1).split(":\n")[1].split() == [str(file)]
    assert not file.exists()
    command("cache", "verify")


def test_only_its_owner_can_read_the_cache(home):
    (home / "weights").chmod(0o755)
    folder = cache.entry("weights", "x", lambda new: (new / "weights.bin").touch(0o644))
    for path in (folder / "weights.bin", folder, home / "weights"):
        assert path.stat().st_mode & 0o077 == 0


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have other places.")
def test_the_cache_is_where_users_have_it(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MODELBAY_HOME", "~/chosen")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.home() == tmp_path / "chosen"
    monkeypatch.delenv("MODELBAY_HOME")
    assert cache.home() == tmp_path / "xdg/modelbay"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.home() == tmp_path / ".cache/modelbay"
