"""The process that holds one model: its engine, its tokenizer and its plugin.

It never outlives the front process.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import threading
from typing import Any, NoReturn

from modelbay.server.failure import HttpError
from modelbay.server.wire import Kind, frame

_PR_SET_PDEATHSIG = 1


def _main(descriptor: str, name: str, options: str, debug: str) -> None:
    # A service manager signals every process; this one must see its requests to their end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    link = socket.socket(fileno=int(descriptor))
    link.set_inheritable(False)
    threading.Thread(target=_watch_while_loading, args=[link], daemon=True).start()
    try:
        _serve(link, name, json.loads(options), debug == "True")
    except Exception as error:
        with contextlib.suppress(OSError):
            link.sendall(frame(Kind.FAILURE, 0, HttpError.of(error, debug == "True").pack()))
    _leave()


def _serve(link: socket.socket, name: str, options: dict[str, Any], debug: bool) -> None:
    # Imported here, so that a missing TVM is reported like any other failure to load.
    from modelbay.engine.model import LoadedModel
    from modelbay.server.dispatcher import Dispatcher

    model = LoadedModel(name, options)
    if sys.platform == "linux":  # This works even if the interpreter is stuck.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    Dispatcher(link, model, debug).serve()


def _watch_while_loading(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        if link.recv(1, socket.MSG_PEEK):  # A request, so the dispatcher is reading by now.
            return
    _leave()


def _leave() -> NoReturn:
    """End this process, and a compiler that it may have started."""
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
