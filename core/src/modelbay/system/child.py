"""Starts, watches and ends child processes, so that a crash or a hang becomes an error message.

A child runs one of modelbay's modules, which answers through `parent`. It and its descendants end
when this process does, however that ends.
"""

import abc
import atexit
import contextlib
import functools
import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self, TypedDict, Unpack

from modelbay import errors
from modelbay.json_types import Json
from modelbay.system import native, resources
from modelbay.system.channel import CallFrame, Channel, Frame

_SECONDS_TO_EXIT = 2
_living: "weakref.WeakSet[Process]" = weakref.WeakSet()


class ChildError(Exception):
    """A call that got no result. The caller turns it into a `ModelbayError` in its own terms.

    `reason` is `time`, `memory` or `stack` if the child seems to have run out of that, `error` for
    an unexpected exception, and `crash` for any other end.
    `step` is `None` if the child never took the call.
    """

    def __init__(self, reason: str, cause: str, step: str | None, traceback: str = "") -> None:
        super().__init__(cause)
        self.reason, self.step, self.traceback = reason, step, traceback


class CallOptions(TypedDict, total=False):
    """The keyword arguments of `ChildCall`."""

    timeout: float | None
    cpu_seconds: float | None
    memory: int | None
    on_step: Callable[[str], object]
    on_question: Callable[[Json], Json]


def command(module: str, *arguments: object, site: bool = True) -> list[str]:
    # -P keeps the working directory, which may be a model's folder, off the import path.
    return [sys.executable, "-P", *([] if site else ["-S"]), "-m", module, *map(str, arguments)]


def environment() -> dict[str, str]:
    """This process's environment and import path, so that the child finds the same plugins."""
    path = dict.fromkeys([*filter(None, sys.path), str(Path(errors.__file__).parents[1])])
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}


def describe_exit(status: int) -> str:
    """How a child ended, with the limit on memory that may have been the cause."""
    return native.describe_exit(status) + resources.memory_limit_hint()


class Process(abc.ABC):
    """A child process, or a fork of one. It answers one call at a time."""

    _confirms = False
    """Whether it acknowledges each call, so that dying before one is not blamed on the call."""

    def __init__(self, end: socket.socket, close: Callable[[], object]) -> None:
        self.channel, self.stopped = Channel(end), False
        self._close = weakref.finalize(self, close)
        _living.add(self)

    def call(self, *arguments: Json, **options: Unpack[CallOptions]) -> Json:
        """Call the function that the process serves. `ChildCall` describes the options."""
        return ChildCall(self, arguments, **options).result()

    def is_idle(self) -> bool:
        """Whether it is still alive and waiting for a call. Ask only between calls."""
        try:
            self.channel.receive(0)
        except TimeoutError:
            return True
        except (EOFError, OSError):
            pass
        return False

    @abc.abstractmethod
    def stop(self, grace: float = 0) -> int:
        """Wait up to `grace` seconds for it to exit, kill what is left, and return its status."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _disown(self) -> None:
        """Let go of the child in a fork of the parent, which must not use it or keep it alive."""
        self.stopped = True
        self._close()


class ChildCall:
    """A call that a process is working on. Arguments and results travel as JSON.

    `timeout` is wall-clock time, and holds until the process begins a step with a timeout of its
    own. `memory` is in bytes, beyond what the process holds already. The callbacks run inside
    `wait`.
    """

    def __init__(
        self,
        process: Process,
        arguments: Sequence[Json],
        *,
        timeout: float | None = None,
        cpu_seconds: float | None = None,
        memory: int | None = None,
        on_step: Callable[[str], object] = lambda _: None,
        on_question: Callable[[Json], Json] = lambda _: None,
    ) -> None:
        self._process, self._on_step, self._on_question = process, on_step, on_question
        self._step: str | None = None
        self._last: Frame | None = None
        self._set_timeout(timeout or native.clock_limit(cpu_seconds))
        request = json.dumps([arguments, cpu_seconds, memory, process._confirms]).encode()
        with self._stopping_on_error(), contextlib.suppress(ConnectionError):  # `wait` reports it.
            process.channel.send(CallFrame.CALL, request)

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether the call has ended, after waiting up to `seconds` for that."""
        until = time.monotonic() + seconds
        with self._stopping_on_error():
            while self._last is None:
                left = max(min(until, self._deadline) - time.monotonic(), 0)
                try:
                    self._read(self._process.channel.receive(left if left < math.inf else None))
                except TimeoutError:
                    if until < self._deadline:
                        return False
                    cause = f"it did not finish in {self._timeout:g} seconds"
                    raise ChildError("time", cause, self._step) from None
                except EOFError:
                    raise self._ended(self._process.stop(_SECONDS_TO_EXIT)) from None
        return True

    def result(self) -> Json:
        """Wait for the result. A `ModelbayError` is re-raised; other failures are `ChildError`s."""
        self.wait()
        assert self._last is not None
        value = json.loads(self._last.payload)
        if self._last.kind == CallFrame.RESULT:
            return value
        if self._last.kind == CallFrame.FAILURE and value["kind"] != "MemoryError":
            raise _raised(value["kind"], value["message"], value["traceback"], self._step)
        self._process.stop()
        if self._last.kind == CallFrame.EXIT:
            raise self._ended(value)
        cause = f"it ran out of memory{resources.memory_limit_hint()}"
        raise ChildError("memory", cause, self._step)

    def _read(self, frame: Frame) -> None:
        if frame.kind == CallFrame.STEP:
            self._step, timeout = json.loads(frame.payload)
            if self._step:
                self._set_timeout(timeout)
                self._on_step(self._step)
        elif frame.kind == CallFrame.QUESTION:
            answer = json.dumps(self._on_question(json.loads(frame.payload))).encode()
            with contextlib.suppress(ConnectionError):
                self._process.channel.send(CallFrame.ANSWER, answer)
        else:
            self._last = frame

    def _set_timeout(self, timeout: float | None) -> None:
        self._timeout, self._deadline = timeout, time.monotonic() + (timeout or math.inf)

    def _ended(self, status: int) -> ChildError:
        return ChildError(native.overrun(status) or "crash", describe_exit(status), self._step)

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Otherwise this call's answer would reach the next caller.
            self._process.stop()
            raise


class Child(Process):
    """A process that runs `module`. Use `call`, or exchange frames over `channel`.

    Its stdout and stderr go to `output`. With `site=False` it starts sooner, but finds no package
    that is installed through an import hook.
    """

    _confirms = True

    def __init__(
        self,
        module: str,
        *arguments: object,
        variables: Mapping[str, str] | None = None,
        output: IO[bytes] | IO[str] | int = subprocess.DEVNULL,
        site: bool = True,
    ) -> None:
        self.import_path = list(sys.path)
        self._another = functools.partial(
            Child, module, *arguments, variables=variables, output=output, site=site
        )
        self._prepare: Callable[[Child], object] = lambda _: None
        with contextlib.ExitStack() as ours:
            try:
                near, far = native.socket_pair()
                ours.enter_context(near)
                with far:
                    program = command(module, *arguments, site=site)
                    spawned = native.Spawned(
                        program, far, environment() | dict(variables or {}), output
                    )
                ours.callback(spawned.close)
            except OSError as error:
                raise _cannot_start(error) from error
            self._spawned, self._process = spawned, spawned.process
            self.pid, self._forking = self._process.pid, threading.Lock()
            super().__init__(near, ours.pop_all().close)

    def call(self, *arguments: Json, **options: Unpack[CallOptions]) -> Json:
        if not native.CAN_FORK:
            self._prepare = lambda copy: Process.call(copy, *arguments, **options)
        return super().call(*arguments, **options)

    @property
    def running(self) -> bool:
        return not self.stopped and self._process.poll() is None

    def fork(self) -> Process:
        """Fork the child, with all that it has imported and built. This takes a millisecond.

        Any thread may call this, but not during a call to the child itself. Where the system cannot
        fork, a new child is started and the last call is replayed in it.
        """
        if not native.CAN_FORK:
            with contextlib.suppress(ChildError):  # The fork's first call reports it.
                self._prepare(copy := self._another())
            return copy
        try:
            near, far = socket.socketpair()
        except OSError as error:
            raise _cannot_start(error) from error
        with self._forking, far, contextlib.suppress(OSError):  # Its first call reports it.
            self.channel.send(CallFrame.FORK, descriptors=[far.fileno()])
        return ForkedChild(near, near.close)

    def kill(self) -> None:
        """End it and its descendants, without waiting."""
        if not self.stopped:
            self._spawned.kill()

    def stop(self, grace: float = 0) -> int:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:
            self.kill()
            self.stopped = True
            self._close()
        return self._process.wait()

    def _disown(self) -> None:
        self._process.returncode = 0
        super()._disown()


class ForkedChild(Process):
    """A fork of a child. It ends with that child, or when it finds its channel closed."""

    def stop(self, grace: float = 0) -> int:
        """Close its channel. If it is busy, it first finishes its call.

        The status returned is always 1: only a `ChildCall` receives the real one.
        """
        self.stopped = True
        self._close()
        return 1


class ChildPool:
    """Up to `size` children that answer calls. Each is started when needed, and then reused."""

    def __init__(self, module: str, size: int, **options: Any) -> None:
        self._module, self._size, self._options = module, size, options
        self._reset()
        native.after_fork(self._reset)

    def call(self, *arguments: Json, **options: Unpack[CallOptions]) -> Json:
        """As `Process.call`. It waits while all children are busy."""
        with self.lease(*arguments, **options) as (_, result):
            return result

    @contextlib.contextmanager
    def lease(
        self, *arguments: Json, **options: Unpack[CallOptions]
    ) -> Iterator[tuple[Child, Json]]:
        """Make a call, and yield the child with the result. The block has that child to itself."""
        with self._slots:
            while True:
                idle = self._take_idle()
                child = idle or Child(self._module, **self._options)
                try:
                    try:
                        result = child.call(*arguments, **options)
                    except ChildError as error:
                        if idle and error.step is None:  # It had exited while idle: try another.
                            continue
                        raise
                    yield child, result
                    return
                finally:
                    if not child.stopped:
                        self._idle.append(child)

    def _take_idle(self) -> Child | None:
        """An idle child, if there is one. Those started with another `sys.path` are stopped."""
        with contextlib.suppress(IndexError):
            while (child := self._idle.pop()).import_path != sys.path:
                child.stop()
            return child
        return None

    def _reset(self) -> None:
        self._idle: list[Child] = []
        self._slots = threading.Semaphore(self._size)


def _cannot_start(error: OSError) -> errors.ModelbayError:
    cause = resources.explain(error) or f"{error.strerror}."
    return errors.ModelbayError(f"Cannot start a child process. {cause}")


def _raised(kind: str | None, message: str, traceback: str, step: str | None) -> Exception:
    """Rebuild a child's exception: one of modelbay's own errors, or else a `ChildError`."""
    known = getattr(errors, kind or "", None)
    if not (isinstance(known, type) and issubclass(known, errors.ModelbayError)):
        return ChildError("error", message, step, traceback)
    error = known(message)
    error.__cause__ = RuntimeError(f"in a child process:\n{traceback}")
    return error


def kill_all() -> None:
    """Kill every child. This is for Ctrl-C, which does not reach the threads that wait for them."""
    for process in list(_living):
        if isinstance(process, Child):
            process.kill()


def _disown_all() -> None:
    for process in list(_living):
        process._disown()


native.after_fork(_disown_all)
atexit.register(kill_all)
