"""Imports the compiler once, and forks for each job, so that no plugin meets another's traces.

A line on stdin asks for a job. An empty line on stdout accepts it, and the next has its exit
status. It ends with its input, which is when its parent does, or when it has long been idle.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
from pathlib import Path

from modelbay.compiler import job
from modelbay.imports import without_tvm_extras

_IDLE_SECONDS = 20


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    gc.disable()
    os.environ["TVM_BACKTRACE"] = "1"
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        print(file=answers)
        with contextlib.suppress(Exception):  # Else the job explains it.
            _import_ahead()
        request = json.loads(line)
        if not (worker := os.fork()):
            answers.close()
            _work(Path(request["folder"]), request["environment"])
        print(_wait(worker), file=answers)


def _import_ahead() -> None:
    if "tvm" in sys.modules:  # Only models with constants need it, so a lone job does not wait.
        importlib.import_module("ml_dtypes")
    with without_tvm_extras():
        importlib.import_module("modelbay.compiler.library")


def _work(folder: Path, environment: dict[str, str]) -> None:
    try:
        os.setpgid(0, 0)
        os.environ.clear()
        os.environ.update(environment)
        importlib.invalidate_caches()
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
        for number, file in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
            os.dup2(file, number)
        gc.freeze()
        gc.enable()
        with without_tvm_extras(["torch"]):
            job.main(folder)
    finally:
        os._exit(1)


def _wait(worker: int) -> int:
    while not (ended := os.waitpid(worker, os.WNOHANG))[0]:
        if select.select([sys.stdin], [], [], 0.02)[0]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker, signal.SIGKILL)
            os.kill(worker, signal.SIGKILL)
            os.waitpid(worker, 0)
            os._exit(0)
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    serve()
    os._exit(0)
