"""What a child process uses to answer the `child.Child` that started it. It is quick to import."""

import contextlib
import faulthandler
import json
import os
import socket
from collections.abc import Callable
from typing import NoReturn

from modelbay import errors
from modelbay.json_types import Json
from modelbay.system import native
from modelbay.system.channel import CallFrame, Channel

_channel: Channel | None = None
_channels: set[Channel] = set()


def connect() -> Channel:
    """The channel to the parent. From the first call on, this process ends when the parent does."""
    global _channel
    if _channel is None:
        _channel = _open(native.join_parent())
    return _channel


def begin(step: str, timeout: float | None = None) -> None:
    """Report the step that this call now begins. The parent kills it after `timeout` seconds."""
    faulthandler.cancel_dump_traceback_later()
    if timeout is not None:  # If it hangs, print a traceback just before it is killed.
        faulthandler.dump_traceback_later(0.95 * timeout)
    connect().send(CallFrame.STEP, json.dumps([step, timeout]).encode())


def ask(question: Json) -> Json:
    """Send a question to the parent, and return what its `on_question` answers."""
    connect().send(CallFrame.QUESTION, json.dumps(question).encode())
    return json.loads(connect().receive().payload)


def serve(function: Callable[..., Json], idle_seconds: float | None = None) -> NoReturn:
    """Answer calls with `function`. Exits when the channel closes, or after `idle_seconds` without
    a call if no fork is running."""
    channel, forker = connect(), native.Forker()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            try:
                kind, _, payload = channel.receive(idle_seconds)
            except TimeoutError:
                if forker.running:
                    continue
                break
            if kind == CallFrame.FORK:
                _fork(forker, function, _open(socket.socket(fileno=channel.descriptors.popleft())))
            else:
                _answer(function, payload)
    os._exit(0)  # A plugin may have started threads that never end.


def _open(end: socket.socket) -> Channel:
    end.set_inheritable(False)
    _channels.add(channel := Channel(end))
    return channel


def _fork(forker: native.Forker, function: Callable[..., Json], channel: Channel) -> None:
    def work() -> NoReturn:
        global _channel
        _channel = channel
        for other in _channels - {channel}:
            other.socket.close()
        serve(function)

    def report(status: int) -> None:
        _channels.discard(channel)
        with contextlib.suppress(OSError), channel.socket:
            channel.send(CallFrame.EXIT, b"%d" % status)

    try:
        forker.start(work, report)
    except OSError as error:  # The system allows no more processes.
        with contextlib.suppress(OSError):
            channel.send(CallFrame.FAILURE, json.dumps(_report(error)).encode())
        report(1)


def _answer(function: Callable[..., Json], request: bytes) -> None:
    try:
        arguments, cpu_seconds, memory, confirm = json.loads(request)
        if confirm:
            begin("")
        with native.limited(cpu_seconds, memory):
            kind, answer = CallFrame.RESULT, json.dumps(function(*arguments))
    except Exception as error:
        kind, answer = CallFrame.FAILURE, json.dumps(_report(error))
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
