"""The system calls on Linux and macOS."""

import contextlib
import ctypes
import fcntl
import glob
import mmap
import os
import re
import resource
import select
import signal
import socket
import stat
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    import asyncio

assert sys.platform != "win32"

CAN_FORK = REPLACES_OPEN_FILES = True
CUDA_DRIVER, CUDA_RUNTIME = "libcuda.so.1", "libcudart.so.13"
C_COMPILERS, C_COMPILER_ADVICE = ("gcc", "g++"), "Install it, as with: apt install g++"
"""The host compilers that nvcc needs, and how to install them."""

_PARENT = "MODELBAY_PARENT"  # Passes the child its descriptors: the socket and the lifeline.
_KERNEL_WATCHES_LIFELINE = hasattr(fcntl, "F_SETSIG")
_MACOS_OPEN_FILES = 10240  # macOS refuses more, although its hard limit says unlimited.

socket_pair = socket.socketpair


class Spawned:
    """A child process, to which `join_parent` gives the socket `end`.

    It and its descendants end on `close`, or when this process does. For that it watches the
    lifeline, a pipe whose write end only this process holds. The terminal's Ctrl-C does not reach
    it.
    """

    def __init__(
        self,
        command: Sequence[str],
        end: socket.socket,
        variables: Mapping[str, str],
        output: IO[bytes] | IO[str] | int,
    ) -> None:
        watched, held = os.pipe()
        self._lifeline = open(held, "wb", 0)  # noqa: SIM115
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**variables, _PARENT: f"{end.fileno()} {watched}"},
                pass_fds=[end.fileno(), watched],
                start_new_session=True,
            )
        except BaseException:
            self.close()
            raise
        finally:
            os.close(watched)

    def kill(self) -> None:
        kill_group(self.process.pid)

    def close(self) -> None:
        self._lifeline.close()


def join_parent() -> socket.socket:
    """The child's side of `Spawned`."""
    descriptor, lifeline = map(int, os.environ.pop(_PARENT).split())
    _end_with_parent(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A service manager signals every process, but a child must serve until its parent ends.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, programs do not inherit it.
    return socket.socket(fileno=descriptor)


@contextlib.contextmanager
def output_to(end: socket.socket) -> Iterator[int]:
    """A descriptor to use as a new process's output, which then arrives at the socket's peer."""
    yield end.fileno()


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _end_with_parent(lifeline: int) -> None:
    """Kill this process and its descendants when the parent's end of the pipe `lifeline` closes.

    On Linux the kernel does it, so it works even while native code holds the GIL.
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


def after_fork(forget: Callable[[], object]) -> None:
    """Call `forget` in each forked copy of this process."""
    os.register_at_fork(after_in_child=forget)


def send(end: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    sent = socket.send_fds(end, [data], descriptors) if descriptors else 0
    if sent < len(data):
        end.sendall(memoryview(data)[sent:])


def receive(end: socket.socket) -> tuple[bytes, list[int]]:
    data, descriptors, _, _ = socket.recv_fds(end, 1 << 16, 1)
    return data, descriptors


class Forker:
    """Forks this process, which must have no other threads, and reports each fork's exit."""

    def __init__(self) -> None:
        self.running: dict[int, Callable[[int], object]] = {}

    def start(self, work: Callable[[], NoReturn], on_exit: Callable[[int], object]) -> None:
        """Run `work` in a fork. `on_exit` gets its exit status, in a signal handler."""
        signal.signal(signal.SIGCHLD, self._reap)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        try:
            if not (copy := os.fork()):
                _run_in_fork(work)
            self.running[copy] = on_exit
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def _reap(self, *_: object) -> None:
        for copy in list(self.running):
            with contextlib.suppress(ChildProcessError):  # A nested signal has reaped it.
                ended, status = os.waitpid(copy, os.WNOHANG)
                if ended:
                    self.running.pop(copy)(os.waitstatus_to_exitcode(status))


def _run_in_fork(work: Callable[[], NoReturn]) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        work()
    finally:
        os._exit(1)


def confine(memory: int, stack: int) -> None:
    """Permanently limit this process to `memory` more bytes, and its stack to `stack` bytes.

    If the machine runs out of memory, the kernel kills this process before any other.
    """
    _lower(resource.RLIMIT_STACK, stack)
    _cap_memory(memory)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def clock_limit(cpu_seconds: float | None) -> float | None:
    """The wall-clock timeout that a parent must enforce where `limited` cannot limit CPU time."""
    return None


@contextlib.contextmanager
def limited(cpu_seconds: float | None, memory: int | None) -> Iterator[None]:
    """Limit the block to `cpu_seconds` of CPU time, and to `memory` more bytes.

    The system kills the process when the time is up, even inside native code. macOS does not
    enforce the memory limit.
    """
    before = resource.getrlimit(resource.RLIMIT_AS)
    if memory is not None:
        _cap_memory(memory)
    if cpu_seconds is not None:
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _cap_memory(more: int) -> None:
    if sys.platform == "linux":
        _lower(resource.RLIMIT_AS, address_space() + more)


def _lower(kind: int, limit: int) -> None:
    if (present := _limit(kind)) is None or limit < present:
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


def overrun(status: int) -> str | None:
    """What a process ran out of (`time`, `memory` or `stack`), if its exit status tells.

    Native code that is refused memory aborts, and a stack overflow is a segmentation fault.
    """
    reasons = {signal.SIGPROF: "time", signal.SIGABRT: "memory", signal.SIGSEGV: "stack"}
    return next((reason for number, reason in reasons.items() if status == -number), None)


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


def reset_peak_memory() -> None:
    """Let `peak_memory` count from now, where the system can."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")


def peak_memory() -> int:
    """The peak resident memory in bytes, including memory-mapped weights."""
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status", "rb") as file:
        return int(re.findall(rb"VmHWM:\s*(\d+)", file.read())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def untouched_memory(size: int) -> mmap.mmap:
    """A zero-filled mapping whose pages take memory only once they are written."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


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


def try_lock(file: IO[bytes]) -> bool:
    """Lock an open file against other processes, until it is closed or this process ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks.
        return not isinstance(error, BlockingIOError)
    return True


def flush_to_disk(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())


def library_file(name: str) -> str:
    return f"lib{name}.{'dylib' if sys.platform == 'darwin' else 'so'}"


def load_library(file: Path) -> ctypes.CDLL:
    """Load a shared library globally, so that code which is loaded later finds its symbols."""
    return ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL)


def allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_avx_vnni() -> bool:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as file:
        return (
            b"avx_vnni" in next((line for line in file if line.startswith(b"flags")), b"").split()
        )
    return False


def on_signals(
    loop: "asyncio.AbstractEventLoop", stop: Callable[[], object], hang_up: Callable[[], object]
) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    loop.add_signal_handler(signal.SIGHUP, hang_up)


def claim_port(listener: socket.socket) -> None:
    """Call this before `bind`. A server can then restart at once, but never share its port."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def output_encoding() -> str | None:
    """The encoding for standard output, or `None` to keep Python's choice."""
    return None


def has_input(descriptor: int, seconds: float) -> bool:
    """Whether data or end-of-file arrives on the descriptor within `seconds`."""
    return bool(select.select([descriptor], [], [], seconds)[0])


def held_open_by_caller(descriptor: int) -> bool:
    """Whether an ancestor process holds the write end of this input, as far as can be told.

    A shell never does that with the pipes of a pipeline. Editors and job runners do, and often
    write nothing.
    """
    import psutil

    status = os.fstat(descriptor)
    if not stat.S_ISFIFO(status.st_mode):
        return stat.S_ISSOCK(status.st_mode)
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            for link in glob.glob(f"/proc/{parent.pid}/fd/*"):
                with contextlib.suppress(OSError):  # A link's own mode is that of the descriptor.
                    writes = os.lstat(link).st_mode & stat.S_IWUSR
                    if writes and os.readlink(link) == f"pipe:[{status.st_ino}]":
                        return True
    return False
