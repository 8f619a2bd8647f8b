"""A child process's side: it answers the `child.Child` that started it. Quick to import."""

import faulthandler
import functools
import json
import os
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from modelbay import errors
from modelbay.system import posix
from modelbay.system.channel import Channel, Kind

DESCRIPTORS = "MODELBAY_PARENT"
"""The environment variable with the child's ends of the socket and of the lifeline."""

_ANSWERED = 77
"""A forked call's exit status. It is not 0, which a plugin's `os._exit(0)` would also give."""


@functools.cache
def connect() -> Channel:
    """The channel to the parent. From here on, this process ends when the parent does."""
    descriptor, lifeline = map(int, os.environ.pop(DESCRIPTORS).split())
    posix.end_with_parent(lifeline)
    posix.forbid_core_dumps()
    os.set_inheritable(descriptor, False)
    return Channel(socket.socket(fileno=descriptor))


def begin(step: str, timeout: float | None = None) -> None:
    """Tell the parent what this call does now. The parent ends it after `timeout` seconds."""
    faulthandler.cancel_dump_traceback_later()
    if timeout is not None:  # Leaves in the output where it hung.
        faulthandler.dump_traceback_later(0.95 * timeout)
    connect().send(Kind.STEP, json.dumps([step, timeout]).encode())


def serve(
    function: Callable[..., Any],
    *,
    idle_seconds: float | None = None,
    before_fork: Callable[[], object] | None = None,
) -> NoReturn:
    """Answer calls with `function`, until none has come for `idle_seconds`.

    With `before_fork`, each call runs in a forked copy of this process, and so leaves no traces.
    `before_fork` prepares what the copies share.
    """
    channel = connect()
    try:
        while True:
            request = channel.receive(idle_seconds).payload
            begin("")
            if before_fork is None:
                _answer(function, request)
                continue
            before_fork()
            status = posix.run_forked(functools.partial(_answer_and_exit, function, request))
            if status != _ANSWERED:
                channel.send(Kind.EXIT, b"%d" % status)
    except (EOFError, TimeoutError, ConnectionError):
        os._exit(0)  # A plugin may have started threads that never end.


def _answer_and_exit(function: Callable[..., Any], request: bytes) -> NoReturn:
    _answer(function, request)
    os._exit(_ANSWERED)


def _answer(function: Callable[..., Any], request: bytes) -> None:
    try:
        arguments, cpu_seconds, memory = json.loads(request)
        with posix.limited(cpu_seconds, memory):
            kind, answer = Kind.RESULT, json.dumps(function(*arguments))
    except Exception as error:
        kind, answer = Kind.FAILURE, json.dumps(_report(error))
    connect().send(kind, answer.encode())


def _report(error: Exception) -> dict[str, str | None]:
    import traceback

    expected = isinstance(error, errors.ModelbayError)
    classes = (each for each in type(error).__mro__ if each.__module__ == errors.__name__)
    return {
        "kind": "MemoryError"
        if isinstance(error, MemoryError)
        else next((each.__name__ for each in classes), None),
        "message": str(error) if expected else errors.describe(error),
        "traceback": traceback.format_exc(),
    }
