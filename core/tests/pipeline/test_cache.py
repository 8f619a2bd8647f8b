import concurrent.futures
import errno
import subprocess
import sys

import pytest

import modelbay
from modelbay import cache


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


@pytest.mark.parametrize("file", ["data", "entry.json"])
def test_a_damaged_entry_is_made_again(file):
    (cache.entry("k", "x", write) / file).write_text("wrong")
    assert (cache.entry("k", "x", write) / "data").read_text() == "whole"


def test_a_full_disk_is_explained(home):
    def fill(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(modelbay.ModelbayError, match=r"No space left.*MODELBAY_HOME"):
        cache.entry("k", "x", fill)
    assert [path.name for path in (home / "k").iterdir() if path.is_dir()] == []
