"""The limits of a container, of systemd and of `ulimit` are heeded, and named when they bite."""

import errno
import os
import resource
import signal
import subprocess
import sys

import pytest
import tiny

from modelbay import CheckpointError, Engine, ModelbayError
from modelbay.system import cgroups, native, resources

MB = 10**6
UNLIMITED = "9223372036854771712"
# name: (/proc/self/cgroup, mounts as (root, folder, type, options), the groups' files)
LAYOUTS = {
    "version 2, in a container": (
        "0::/",
        [("/", "fs", "cgroup2", "rw")],
        {
            "fs/memory.max": 50 * MB,
            "fs/memory.stat": f"anon {15 * MB}\nfile {30 * MB}\nshmem {5 * MB}",
            "fs/cpu.max": "150000 100000",
        },
    ),
    "version 2, on a slice above": (
        "0::/a.slice/b.service",
        [("/", "my fs", "cgroup2", "rw")],
        {
            "my fs/a.slice/memory.max": 50 * MB,
            "my fs/a.slice/memory.stat": f"anon {20 * MB}",
            "my fs/a.slice/cpu.max": "150000 100000",
            "my fs/a.slice/b.service/memory.max": 45 * MB,
            "my fs/a.slice/b.service/memory.stat": f"anon {MB}",
            "my fs/a.slice/b.service/cpu.max": "max 100000",
        },
    ),
    "version 1, with only its own group mounted": (
        "4:memory:/docker/x\n3:cpuset:/\n2:cpu,cpuacct:/docker/x\n0::/",
        [
            ("/docker/x", "memory", "cgroup", "rw,memory"),
            ("/docker/x", "cpu", "cgroup", "rw,cpu,cpuacct"),
            ("/", "unified", "cgroup2", "rw"),
        ],
        {
            "memory/memory.limit_in_bytes": 50 * MB,
            "memory/memory.stat": f"rss 1\ntotal_rss {20 * MB}\ntotal_cache {25 * MB}",
            "cpu/cpu.cfs_quota_us": 75000,
            "cpu/cpu.cfs_period_us": 50000,
        },
    ),
    "version 1, nested": (
        "4:memory:/pod/x\n2:cpu:/pod/x",
        [("/", "memory", "cgroup", "rw,memory"), ("/", "cpu", "cgroup", "rw,cpu")],
        {
            "memory/pod/memory.limit_in_bytes": 50 * MB,
            "memory/pod/memory.stat": f"total_rss {20 * MB}",
            "memory/pod/x/memory.limit_in_bytes": UNLIMITED,
            "memory/pod/x/memory.stat": "total_rss 1",
            "cpu/pod/cpu.cfs_quota_us": 150000,
            "cpu/pod/cpu.cfs_period_us": 100000,
            "cpu/pod/x/cpu.cfs_quota_us": -1,
            "cpu/pod/x/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Makes this process seem to be in a layout's groups, on a machine with 64 cores."""

    def write(membership, mounts, files):
        lines = [
            f"1 0 0:1 {root} {str(tmp_path / folder).replace(' ', chr(92) + '040')} rw shared:1 "
            f"- {kind} cgroup {options}"
            for root, folder, kind, options in mounts
        ]
        for name, text in {**files, "cgroup": membership, "mountinfo": "\n".join(lines)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
        monkeypatch.setattr(native, "allowed_cores", lambda: 64)

    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_group_counts(enter, layout):
    enter(*LAYOUTS[layout])
    assert (resources.free_memory(), resources.usable_cores()) == (30 * MB, 2)
    assert resources.memory_limit() == "its container or cgroup is limited to 50.0 MB"


def test_a_model_that_does_not_fit_names_the_limit(enter, tmp_path):
    model = tiny.write_llama(tmp_path / "model", tensors={}, vocab_size=4_000_000)
    enter(*LAYOUTS["version 1, nested"])
    with pytest.raises(
        ModelbayError, match=r"30.0 MB is free \(its container or cgroup is limited"
    ):
        Engine(model, device="cpu")


def test_groups_without_limits_change_nothing(enter):
    files = {"fs/memory.max": "max", "fs/memory.stat": "anon 1", "fs/cpu.max": "max 100000"}
    enter("0::/", [("/", "fs", "cgroup2", "rw")], files)
    assert (cgroups.memory(), resources.usable_cores()) == (None, 64)


def test_a_limit_is_named_whatever_was_blamed_for_it():
    with pytest.raises(ModelbayError, match="ulimit -n"), resources.limits_explained():
        raise CheckpointError("It is damaged.") from OSError(
            errno.EMFILE, os.strerror(errno.EMFILE)
        )
    with pytest.raises(CheckpointError, match="damaged"), resources.limits_explained():
        raise CheckpointError("It is damaged.") from OSError(errno.EIO, os.strerror(errno.EIO))


def run_limited(model, kind, limit):
    flags = ("-q", "q8", "--device", "cpu", "--max-tokens", 2, "--threads", 2, "--json")
    return tiny.cli(
        "run", model, "Hi", *flags, preexec_fn=lambda: resource.setrlimit(kind, (limit, limit))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_the_kv_cache_is_sized_for_ulimit_v(tmp_path):
    model = tiny.write_llama(tmp_path, max_position_embeddings=1 << 24)
    done = run_limited(model, resource.RLIMIT_AS, 1500 * MB)
    assert done.returncode == 0, done.stderr
    assert "Memory limits the context" in done.stderr


@pytest.mark.parametrize(
    ("kind", "limit", "words"),
    [(resource.RLIMIT_AS, 150 * MB, "ulimit -v"), (resource.RLIMIT_NOFILE, 6, "ulimit -n")],
)
def test_a_limit_that_is_too_low_is_explained(tiny_llama, kind, limit, words):
    done = run_limited(tiny_llama, kind, limit)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (1, True, False)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("command", ["--help", "list"])
def test_output_to_a_full_device_or_a_closed_pipe(command):
    def run(stdout):
        arguments = [sys.executable, "-m", "modelbay", command]
        done = subprocess.run(arguments, stdout=stdout, stderr=subprocess.PIPE, text=True)
        return done.returncode, done.stderr.split(".")[0]

    with open("/dev/full", "w") as full:
        assert run(full) == (1, "Error: There is no space left on the device")
    unread, written = os.pipe()
    os.close(unread)
    with open(written, "w") as pipe:
        assert run(pipe) == (1, "")


INTERRUPTED_IMPORT = """
import signal, sys
from modelbay.__main__ import run

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt as error:
                raise {raised}

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
run()
"""


@pytest.mark.parametrize("raised", ["error", "ImportError('as native modules do')"])
@pytest.mark.parametrize("module", ["click", "tvm_ffi"])
def test_ctrl_c_while_it_starts(tiny_llama, module, raised):
    program = INTERRUPTED_IMPORT.format(module=module, raised=raised)
    command = [sys.executable, "-c", program, "run", tiny_llama, "Hi"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (128 + signal.SIGINT, "Interrupted.")
