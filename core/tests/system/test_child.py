"""Child processes: each way in which one can end is told apart, and none is left behind."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from served import is_alive

from modelbay import RequestError
from modelbay.system import child


class Forking:
    """Makes each call in a new copy of one child."""

    def __init__(self, original):
        self.original = original

    def call(self, *arguments, **options):
        with self.original.fork() as copy:
            return copy.call(*arguments, **options)


@pytest.fixture(params=["in place", "forked"])
def pool(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    made = child.ChildPool("puppet", 1, site=False)
    if request.param == "forked":
        with child.Child("puppet", site=False) as original:
            yield Forking(original)
    else:
        yield made
    for each in made._idle:
        each.stop()


def test_a_child_is_used_again_and_a_forked_call_leaves_no_traces(pool):
    large = "é" * 1_000_000
    first, second = pool.call("echo", large), pool.call("echo", None)
    assert (first[2], second[2]) == (large, None)
    assert (second[0] == first[0], second[1]) == (
        (False, 1) if isinstance(pool, Forking) else (True, 2)
    )


@pytest.mark.parametrize(
    ("order", "limits", "reason", "words"),
    [
        (["sleep"], {}, "time", "did not finish in 0.05 seconds"),
        (["spin"], {"cpu_seconds": 0.05}, "time", "SIGPROF"),
        (["allocate", 200 << 20], {"memory": 100 << 20}, "memory", "out of memory"),
        (["overflow"], {}, "stack", "SIGSEGV"),
        (["exit"], {}, "crash", "exited with status 0"),
        (["raise"], {}, "error", "KeyError: 'x'"),
    ],
)
def test_a_failure_is_explained_and_the_next_call_works(pool, order, limits, reason, words):
    with pytest.raises(child.ChildError, match=words) as caught:
        pool.call(*order, **limits)
    assert caught.value.reason == reason
    assert pool.call("echo", 1)[2] == 1


def test_a_child_tells_its_steps_and_asks_questions(pool):
    assert pool.call("ask", on_question=lambda number: number * 10) == 50
    steps = []
    with pytest.raises(child.ChildError) as caught:
        pool.call("sleep", on_step=steps.append)
    assert (steps, caught.value.step) == (["first", "second"], "second")


def test_sigterm_for_a_whole_service_leaves_the_child_to_its_parent(pool):
    def terminate(_):
        for process in psutil.Process().children(recursive=True):
            if process.status() != psutil.STATUS_ZOMBIE and "puppet" in process.cmdline():
                process.terminate()
        return 1

    assert pool.call("ask", on_question=terminate) == 2


def test_a_limit_holds_for_one_call(pool):
    assert pool.call("allocate", 1, memory=10 << 20) == 1
    assert pool.call("allocate", 50 << 20) == 50 << 20


def test_an_expected_error_keeps_its_class(pool):
    with pytest.raises(RequestError, match=r"^No\.$"):
        pool.call("refuse")


def test_a_frozen_child_and_its_own_child_end_when_the_parent_is_killed():
    # The parent also forks, and that copy, which outlives it, must not keep them alive.
    program = """
import os, sys
from modelbay.system.child import Child
def fork(step):
    if not os.fork():
        print(step, flush=True)
        sys.stdin.read()
        os._exit(0)
Child("puppet").call("freeze", on_step=fork)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, env=environment, stdin=-1, stdout=-1) as parent:
        left = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        assert len(left) == 2 and all(map(is_alive, left))
        parent.kill()
        deadline = time.monotonic() + 60
        while any(map(is_alive, left)):
            assert time.monotonic() < deadline
            time.sleep(0.01)
