"""The system calls on Windows. `posix.py` has the same names, and says what each is for."""

import contextlib
import ctypes
import mmap
import msvcrt
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import wintypes
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import asyncio

assert sys.platform == "win32"

CAN_FORK = REPLACES_OPEN_FILES = False
CUDA_DRIVER, CUDA_RUNTIME = "nvcuda.dll", None  # TVM has the runtime linked in.
C_COMPILERS, C_COMPILER_ADVICE = ("cl",), "Run it from Visual Studio's x64 Native Tools prompt"

_EXTENDED_LIMITS, _PROCESS_MEMORY, _KILL_ON_CLOSE = 9, 0x100, 0x2000
_ALL_ACCESS, _NO_ERROR_DIALOGS = 0x1FFFFF, 0x8003
_EXITS = {
    0xC0000005: ("an access violation", None),
    0xC00000FD: ("a stack overflow", "stack"),
    0xC0000409: ("an abort", "memory"),  # As native code ends when it is refused memory.
    0xC000001D: ("an illegal instruction", None),
}
_CLOCK_FOR_CPU = 3
_LOCKED_BYTE = (1 << 31) - 2  # A locked range is unreadable, so this lies far past the data.

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, for 64 bits."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("scheduling_and_io", ctypes.c_int64 * 11),
        ("process_memory", ctypes.c_size_t),
        ("other_memory", ctypes.c_size_t * 3),
    )


class _Job:
    """A Windows job object, which holds a process and all that it starts."""

    def __init__(self, pid: int) -> None:
        self._handle = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        process = wintypes.HANDLE(_checked(_kernel.OpenProcess(_ALL_ACCESS, False, pid)))
        try:
            _checked(_kernel.AssignProcessToJobObject(self._handle, process))
        finally:
            _kernel.CloseHandle(process)

    def limit(self, flags: int, memory: int = 0) -> None:
        limits = _Limits(flags=flags, process_memory=memory)
        given = _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        _checked(_kernel.SetInformationJobObject(self._handle, *given))

    def kill(self) -> None:
        _kernel.TerminateJobObject(self._handle, 1)

    def close(self) -> None:
        handle, self._handle = self._handle, wintypes.HANDLE()
        _kernel.CloseHandle(handle)


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Spawned:
    """A child process in a job object. Windows closes the job when this process ends, which kills
    all that is in it."""

    def __init__(
        self,
        command: Sequence[str],
        end: socket.socket,
        variables: Mapping[str, str],
        output: IO[bytes] | IO[str] | int,
    ) -> None:
        # A virtual environment's python.exe only starts the real one, which must get the socket.
        python = getattr(sys, "_base_executable", sys.executable)
        launcher = {"__PYVENV_LAUNCHER__": sys.executable} if python != sys.executable else {}
        self.process = subprocess.Popen(
            [python, *command[1:]],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**variables, **launcher},
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Ctrl-C does not reach it.
        )
        assert self.process.stdin is not None
        with self.process.stdin as pipe:  # The child waits for this, so it starts inside the job.
            self._job = _Job(self.process.pid)
            self._job.limit(_KILL_ON_CLOSE)
            pipe.write(end.share(self.process.pid))

    def kill(self) -> None:
        self._job.kill()

    def close(self) -> None:
        self._job.close()


def join_parent() -> socket.socket:
    _kernel.SetErrorMode(_NO_ERROR_DIALOGS)  # A crash dialog would wait for a click.
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    return socket.fromshare(sys.stdin.buffer.read())


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """On Windows the pair is a TCP connection, which would delay small frames by default."""
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ends


@contextlib.contextmanager
def output_to(end: socket.socket) -> Iterator[int]:
    """A program cannot print to a socket, so a thread passes on what it prints to a pipe."""
    (reading, writing), own = os.pipe(), end.dup()

    def pass_on() -> None:
        with contextlib.suppress(OSError), own, open(reading, "rb", 0) as pipe:
            while data := pipe.read(1 << 16):
                own.sendall(data)

    threading.Thread(target=pass_on, name="modelbay-output", daemon=True).start()
    try:
        yield writing
    finally:
        os.close(writing)


def kill_group(leader: int) -> None:
    raise NotImplementedError  # Only Ray's processes are killed as a group.


def after_fork(forget: Callable[[], object]) -> None:
    pass


def send(end: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    end.sendall(data)


def receive(end: socket.socket) -> tuple[bytes, list[int]]:
    return end.recv(1 << 16), []


class Forker:
    def __init__(self) -> None:
        self.running: dict[int, Callable[[int], object]] = {}

    def start(self, work: Callable[[], NoReturn], on_exit: Callable[[int], object]) -> None:
        raise NotImplementedError  # See `CAN_FORK`.


def confine(memory: int, stack: int) -> None:
    """Only memory is limited, since the stack's size is fixed in Python's executable."""
    _Job(os.getpid()).limit(_PROCESS_MEMORY, address_space() + memory)


def clock_limit(cpu_seconds: float | None) -> float | None:
    """Windows checks a job's CPU time only every few seconds, so wall-clock time is used."""
    return cpu_seconds and _CLOCK_FOR_CPU * cpu_seconds


@contextlib.contextmanager
def limited(cpu_seconds: float | None, memory: int | None) -> Iterator[None]:
    if memory is None:
        yield
        return
    if not _own_job:  # A process can never leave a job, so one serves every call.
        _own_job.append(_Job(os.getpid()))
    _own_job[0].limit(_PROCESS_MEMORY, address_space() + memory)
    try:
        yield
    finally:
        _own_job[0].limit(0)


_own_job: list[_Job] = []


def overrun(status: int) -> str | None:
    return _EXITS.get(status, (None, None))[1]


def describe_exit(status: int) -> str:
    if status in _EXITS:
        return f"its process was ended by {_EXITS[status][0]}"
    return f"its process exited with status {status if status < 256 else hex(status)}"


def _memory() -> Any:
    import psutil

    return psutil.Process().memory_info()


def address_space() -> int:
    """The committed bytes, which is what a job's limit counts."""
    return int(_memory().vms)


def reset_peak_memory() -> None:
    pass


def peak_memory() -> int:
    return int(_memory().peak_wset)


def untouched_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def address_space_limit() -> int | None:
    return None


def open_files_limit() -> int | None:
    return None


def raise_open_files_limit() -> int | None:
    return None


def try_lock(file: IO[bytes]) -> bool:
    place = file.tell()
    try:
        os.lseek(file.fileno(), _LOCKED_BYTE, os.SEEK_SET)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    except OSError as error:
        return not isinstance(error, PermissionError)
    finally:
        os.lseek(file.fileno(), place, os.SEEK_SET)
    return True


def flush_to_disk(file: Path) -> None:
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())


def library_file(name: str) -> str:
    return f"{name}.dll"


def load_library(file: Path) -> ctypes.CDLL:
    """Its dependencies are looked for where Python's own loader looks, and in its folder."""
    return ctypes.CDLL(str(file))


def allowed_cores() -> int:
    import psutil

    return len(psutil.Process().cpu_affinity())


def has_avx_vnni() -> bool:
    """Always false, since Windows has no call that reports AVX-VNNI."""
    return False


def on_signals(
    loop: "asyncio.AbstractEventLoop", stop: Callable[[], object], hang_up: Callable[[], object]
) -> None:
    """There is no SIGHUP."""
    for number in (signal.SIGINT, signal.SIGBREAK, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))


def claim_port(listener: socket.socket) -> None:
    """Here SO_REUSEADDR would let another program listen on the same port."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)


def output_encoding() -> str | None:
    """UTF-8 by default. A pipe would otherwise get the code page, which lacks most characters."""
    return None if os.environ.get("PYTHONIOENCODING") else "utf-8"


def has_input(descriptor: int, seconds: float) -> bool:
    """Polls a pipe. Peeking fails on a closed pipe or on anything else, which counts as input."""
    handle, waiting = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor)), wintypes.DWORD()
    deadline = time.monotonic() + seconds
    while _kernel.PeekNamedPipe(handle, None, 0, None, ctypes.byref(waiting), None):
        if waiting.value or time.monotonic() > deadline:
            return bool(waiting.value)
        time.sleep(0.01)
    return True


def held_open_by_caller(descriptor: int) -> bool:
    """Always false: Windows cannot tell, and waiting for the input loses nothing."""
    return False
