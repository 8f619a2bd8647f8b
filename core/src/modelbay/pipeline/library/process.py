"""Runs the compiler's jobs. Its process stays for a while, since importing TVM takes seconds."""

import contextlib
import json
import os
import select
import subprocess
from collections.abc import Callable
from pathlib import Path

from modelbay import child

_idle: list[tuple[str, subprocess.Popen[bytes]]] = []
os.register_at_fork(after_in_child=_idle.clear)  # Those processes answer to the parent.


def run_job(folder: Path, while_waiting: Callable[[], None]) -> int:
    """The exit status of the process that was forked for the job in `folder`."""
    environment = child.environment() | {"OPENBLAS_NUM_THREADS": "1"}
    request = json.dumps({"folder": str(folder), "environment": environment}).encode() + b"\n"
    process = _hand_over(request, environment)
    assert process.stdout is not None
    try:
        while not select.select([process.stdout], [], [], 0.1)[0]:
            while_waiting()
        status = process.stdout.readline()
    except BaseException:
        _end(process)
        raise
    if not status:
        return _end(process)
    _idle.append((environment["PYTHONPATH"], process))
    return int(status)


def _hand_over(request: bytes, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while True:
            path, process = _idle.pop()
            if path == environment["PYTHONPATH"] and _send(process, request):
                return process
            _end(process)
    pipe, command = subprocess.PIPE, child.command("modelbay.compiler.server")
    process = subprocess.Popen(
        command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
    )
    try:
        _send(process, request)
    except BaseException:
        process.kill()
        _end(process)
        raise
    return process


def _send(process: subprocess.Popen[bytes], request: bytes) -> bool:
    """False if the process has gone."""
    assert process.stdin is not None
    assert process.stdout is not None
    with contextlib.suppress(BrokenPipeError):
        while request:
            request = request[process.stdin.write(request) :]
        return bool(process.stdout.readline())
    return False


def _end(process: subprocess.Popen[bytes]) -> int:
    """At the end of its input it kills its job, and leaves."""
    process.communicate()
    return process.returncode
