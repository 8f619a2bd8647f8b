"""A child process's side: it answers the `child.Child` that started it. Quick to import."""

import contextlib
import faulthandler
import json
import os
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from modelbay import errors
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
    """Tell the parent what this call does now. The parent ends it after `timeout` seconds."""
    faulthandler.cancel_dump_traceback_later()
    if timeout is not None:  # Leaves in the output where it hung.
        faulthandler.dump_traceback_later(0.95 * timeout)
    connect().send(CallFrame.STEP, json.dumps([step, timeout]).encode())


def ask(question: Any) -> Any:
    """What the parent's `on_question` returns for it."""
    connect().send(CallFrame.QUESTION, json.dumps(question).encode())
    return json.loads(connect().receive().payload)


def serve(function: Callable[..., Any], idle_seconds: float | None = None) -> NoReturn:
    """Answer calls with `function`, until this process and its copies are idle for that long."""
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


def _fork(forker: native.Forker, function: Callable[..., Any], channel: Channel) -> None:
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


def _answer(function: Callable[..., Any], request: bytes) -> None:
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
