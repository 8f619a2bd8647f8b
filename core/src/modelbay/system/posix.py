"""The system calls for processes and their limits, on Linux and macOS."""

import contextlib
import fcntl
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

_KERNEL_WATCHES_LIFELINE = hasattr(fcntl, "F_SETSIG")
_MACOS_OPEN_FILES = 10240  # It refuses more, although its hard limit says unlimited.


def spawn_options(descriptors: Sequence[int]) -> dict[str, Any]:
    """For `subprocess.Popen`. In a session of its own, the child does not get the terminal's
    Ctrl-C, and can be ended together with its descendants."""
    return {"pass_fds": descriptors, "start_new_session": True}


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def end_with_parent(lifeline: int) -> None:
    """Kill this process and its descendants when the parent's end of the pipe `lifeline` closes.

    On Linux the kernel does it, so it works even while native code holds the interpreter.
    """
    os.set_inheritable(lifeline, False)

    def watch() -> None:
        os.read(lifeline, 1)
        kill_group(os.getpid())

    if not _KERNEL_WATCHES_LIFELINE:
        threading.Thread(target=watch, name="modelbay-lifeline", daemon=True).start()
        return
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        watch()  # In case the parent has gone already.


def forbid_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def after_fork(forget: Callable[[], object]) -> None:
    """Call `forget` in each forked copy of this process."""
    os.register_at_fork(after_in_child=forget)


def run_forked(work: Callable[[], NoReturn]) -> int:
    """Run `work` in a copy of this process, and return the copy's exit status."""
    if not (copy := os.fork()):
        try:
            work()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(copy, 0)[1])


@contextlib.contextmanager
def limited(cpu_seconds: float | None, memory: int | None) -> Iterator[None]:
    """Within the block, the system ends this process after `cpu_seconds`, even inside native
    code, and refuses it over `memory` more bytes. macOS does not enforce the second."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if memory is not None and sys.platform == "linux":
        cap = address_space() + memory
        if before[0] == resource.RLIM_INFINITY or cap < before[0]:
            resource.setrlimit(resource.RLIMIT_AS, (cap, before[1]))
    if cpu_seconds is not None:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def overrun(status: int) -> str | None:
    """What a process ran out of, where its exit status tells: `time` or `stack`."""
    if status == -signal.SIGPROF:
        return "time"
    return "stack" if -status in (signal.SIGSEGV, signal.SIGBUS) else None


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return f"its process was killed by {name}{hint}"


def address_space() -> int:
    """The bytes that this process has mapped, which is what `ulimit -v` counts."""
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[0]) * resource.getpagesize()
    return 0


def address_space_limit() -> int | None:
    return _limit(resource.RLIMIT_AS)


def open_files_limit() -> int | None:
    return _limit(resource.RLIMIT_NOFILE)


def raise_open_files_limit() -> int | None:
    """Raise the soft limit to the hard one, and return the limit that holds then."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, _MACOS_OPEN_FILES):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            break
    return open_files_limit()


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft


def allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
