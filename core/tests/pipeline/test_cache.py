import concurrent.futures
import errno
import os
import subprocess
import sys
import time
import types

import psutil
import pytest

import modelbay
from modelbay import cache
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.system.child import ChildError


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELBAY_HOME", str(tmp_path))
    return tmp_path


def write(folder):
    (folder / "data").write_text("whole")


def test_an_entry_is_made_once_even_by_several_at_a_time():
    made = []
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        folders = set(
            pool.map(lambda _: cache.entry("k", "x", lambda f: made.append(write(f))), range(4))
        )
    assert len(made) == len(folders) == 1


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "signal.raise_signal(signal.SIGINT)"])
def test_an_interrupted_run_leaves_nothing_that_looks_finished(home, end):
    program = (
        "import os, signal; from modelbay import cache; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"cache.entry('k', 'x', lambda f: [(f / 'data').write_text('ha'), {end}])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode != 0
    assert not (home / "k" / "x").exists()
    assert (cache.entry("k", "x", write) / "data").read_text() == "whole"
    assert not (home / "k" / "x.partial").exists()


@pytest.mark.parametrize("always_read", [0, 1000])
@pytest.mark.parametrize("file", ["data", "entry.json"])
@pytest.mark.parametrize("damage", ["wrong", "", "{}", "[1]", '{"about.json": 1}'])
def test_a_damaged_entry_is_made_again(monkeypatch, always_read, file, damage):
    monkeypatch.setattr(cache.integrity, "ALWAYS_READ", always_read)
    folder, made = cache.entry("k", "x", write), []
    (folder / file).write_text(damage)
    os.utime(folder / file, (1, 1))  # A coarse clock may not have moved yet.
    cache.entry("k", "x", lambda new: made.append(write(new)))
    assert (len(made), (folder / "data").read_text()) == (1, "whole")


def test_a_copied_cache_is_used(monkeypatch):
    monkeypatch.setattr(cache.integrity, "ALWAYS_READ", 0)
    os.utime(cache.entry("k", "x", write) / "data", (1, 1))
    assert (cache.entry("k", "x", pytest.fail) / "data").stat().st_mtime > 1


def test_a_killed_compilation_leaves_no_process_and_the_next_run_works(home, tiny_llama):
    command = [sys.executable, "-m", "modelbay", "run", tiny_llama, "Hi", "-q", "q8"]
    command += ["--max-tokens", "2", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        children = []
        while len(children) < 2 or not any(home.glob("libraries/*.partial/log")):
            assert first.poll() is None
            time.sleep(0.02)
            children = psutil.Process(first.pid).children(recursive=True)
        first.kill()
    both = [subprocess.Popen(command, stdout=-1, stderr=-1, text=True) for _ in range(2)]
    said = [process.communicate()[1] for process in both]
    assert [process.returncode for process in both] == [0, 0], said
    assert "".join(said).count("Compiling") == "".join(said).count("Converting") == 1
    assert not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]
    assert not list(home.glob("*/*.partial"))


def test_a_result_that_a_full_disk_cut_off_is_not_kept(home, tiny_llama, monkeypatch):
    def cut_off(out, _):
        (out / "parameters.json").write_text('[{"names": ["embed')
        raise ChildError("error", "OSError", "build_model")

    source, full = Source.open(tiny_llama), types.SimpleNamespace(free=0)
    with monkeypatch.context() as patch:
        patch.setattr("modelbay.pipeline.library.compile.run_job", cut_off)
        patch.setattr("shutil.disk_usage", lambda _: full)
        with pytest.raises(modelbay.ModelbayError, match=r"No space left.*MODELBAY_HOME"):
            list_parameters(source)
    assert not list(home.glob("parameters/*/"))


def test_a_full_disk_is_explained(home):
    def fill(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(modelbay.ModelbayError, match=r"No space left.*MODELBAY_HOME"):
        cache.entry("k", "x", fill)
    assert [path.name for path in (home / "k").iterdir() if path.is_dir()] == []
