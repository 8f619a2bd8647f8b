"""Starts, watches and ends child processes, so that a crash or a hang becomes an error message.

A child runs one of modelbay's modules, which answers through `parent`. It and its descendants end
when this process does, however that ends.
"""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, Self

from modelbay import errors
from modelbay.system import posix, resources
from modelbay.system.channel import Channel, Kind
from modelbay.system.parent import DESCRIPTORS

_SECONDS_TO_EXIT = 2
_living: "weakref.WeakSet[Child]" = weakref.WeakSet()


class ChildError(Exception):
    """A call that got no result. The caller turns it into a `ModelbayError` in its own terms.

    `reason` is `time`, `memory` or `stack` if the child ran out of that, `error` for an unexpected
    exception, and `crash` for any other end. `step` is `None` if the child never took the call.
    """

    def __init__(self, reason: str, cause: str, step: str | None, traceback: str = "") -> None:
        super().__init__(cause)
        self.reason, self.step, self.traceback = reason, step, traceback


def command(module: str, *arguments: object, site: bool = True) -> list[str]:
    # -P keeps the working directory, which may be a model's folder, off the import path.
    return [sys.executable, "-P", *([] if site else ["-S"]), "-m", module, *map(str, arguments)]


def environment() -> dict[str, str]:
    """This process's environment and import path, so that the child finds the same plugins."""
    path = dict.fromkeys([*filter(None, sys.path), str(Path(errors.__file__).parents[1])])
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}


def describe_exit(status: int) -> str:
    """How a child ended, with the limit on memory that may have been the cause."""
    return posix.describe_exit(status) + resources.memory_limit_hint()


class Child:
    """One process that runs `module`. Use `call`, or exchange frames over `channel`.

    What it prints goes to `output`. Without `site` it starts sooner, but finds no package that
    is installed through an import hook.
    """

    def __init__(
        self,
        module: str,
        *arguments: object,
        variables: Mapping[str, str] | None = None,
        output: IO[Any] | int = subprocess.DEVNULL,
        site: bool = True,
    ) -> None:
        self.import_path = list(sys.path)
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            try:
                near, far = socket.socketpair()
                ours.enter_context(near)
                theirs.enter_context(far)
                watched, held = os.pipe()
                ours.callback(os.close, held)
                theirs.callback(os.close, watched)
                passed = {DESCRIPTORS: f"{far.fileno()} {watched}"}
                self._process = subprocess.Popen(
                    command(module, *arguments, site=site),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=environment() | dict(variables or {}) | passed,
                    **posix.spawn_options([far.fileno(), watched]),
                )
            except OSError as error:
                cause = resources.explain(error) or f"{error.strerror}."
                raise errors.ModelbayError(f"Cannot start a child process. {cause}") from error
            self._close = weakref.finalize(self, ours.pop_all().close)
        self.pid, self.channel = self._process.pid, Channel(near)
        self.stopped = False
        _living.add(self)

    def call(
        self,
        *arguments: Any,
        timeout: float | None = None,
        cpu_seconds: float | None = None,
        memory: int | None = None,
        on_step: Callable[[str], object] | None = None,
    ) -> Any:
        """What the child's function returns for these arguments. All of them travel as JSON.

        `timeout` is by the clock, and holds until the child begins a step with a timeout of its
        own. `memory` is in bytes, beyond what the child holds already. A `ModelbayError` of the
        child's is raised here; anything else that goes wrong is a `ChildError`.
        """
        request = json.dumps([arguments, cpu_seconds, memory]).encode()
        step = None
        try:
            self.channel.send(Kind.CALL, request)
            while (answer := self.channel.receive(timeout)).kind == Kind.STEP:
                name, seconds = json.loads(answer.payload)
                step, timeout = name, seconds if name else timeout
                if on_step and name:
                    on_step(name)
        except TimeoutError:
            self.stop()
            raise ChildError("time", f"it did not finish in {timeout:g} seconds", step) from None
        except (EOFError, ConnectionError):
            raise _ended(self.stop(_SECONDS_TO_EXIT), step) from None
        except BaseException:  # After an interruption, its next answer would be to this call.
            self.stop()
            raise
        value = json.loads(answer.payload)
        if answer.kind == Kind.RESULT:
            return value
        if answer.kind == Kind.FAILURE and value["kind"] != "MemoryError":
            raise _raised(value["kind"], value["message"], value["traceback"], step)
        self.stop()
        if answer.kind == Kind.FAILURE:
            raise ChildError("memory", f"it ran out of memory{resources.memory_limit_hint()}", step)
        raise _ended(value, step)

    def kill(self) -> None:
        """End it and its descendants, without waiting."""
        if not self.stopped:
            posix.kill_group(self.pid)

    def stop(self, grace: float = 0) -> int:
        """Give it `grace` seconds to leave, kill what is left, and return its exit status."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:
            self.kill()
            self.stopped = True
            self._close()
        return self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _disown(self) -> None:
        """In a forked copy of the parent, which must neither use the child nor keep it alive."""
        self.stopped, self._process.returncode = True, 0
        self._close()


class Pool:
    """Up to `size` children that answer calls. Each is started when needed, and used again."""

    def __init__(self, module: str, size: int, **options: Any) -> None:
        self._module, self._size, self._options = module, size, options
        self._reset()
        posix.after_fork(self._reset)

    def call(self, *arguments: Any, **limits: Any) -> Any:
        """As `Child.call`. It waits while all children are busy."""
        with self._places:
            while child := self._take_idle():
                try:
                    return self._call(child, arguments, limits)
                except ChildError as error:
                    if error.step is not None:  # Else it had left, or been killed, while idle.
                        raise
            return self._call(Child(self._module, **self._options), arguments, limits)

    def _call(self, child: Child, arguments: tuple[Any, ...], limits: dict[str, Any]) -> Any:
        try:
            return child.call(*arguments, **limits)
        finally:
            if not child.stopped:
                self._idle.append(child)

    def _take_idle(self) -> Child | None:
        with contextlib.suppress(IndexError):
            while (child := self._idle.pop()).import_path != sys.path:
                child.stop()
            return child
        return None

    def _reset(self) -> None:
        self._idle: list[Child] = []
        self._places = threading.Semaphore(self._size)


def _ended(status: int, step: str | None) -> ChildError:
    return ChildError(posix.overrun(status) or "crash", describe_exit(status), step)


def _raised(kind: str | None, message: str, traceback: str, step: str | None) -> Exception:
    known = getattr(errors, kind or "", None)
    if not (isinstance(known, type) and issubclass(known, errors.ModelbayError)):
        return ChildError("error", message, step, traceback)
    error = known(message)
    error.__cause__ = RuntimeError(f"in a child process:\n{traceback}")
    return error


def kill_all() -> None:
    """For Ctrl-C, which does not reach the threads that wait for children."""
    _for_all(Child.kill)


def _for_all(method: Callable[[Child], object]) -> None:
    for child in list(_living):
        method(child)


posix.after_fork(lambda: _for_all(Child._disown))
atexit.register(_for_all, Child.stop)
