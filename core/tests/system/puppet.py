"""A child process that does as it is told."""

import ctypes
import os
import subprocess
import time

from modelbay import RequestError
from modelbay.system import parent

calls = []


def obey(order, *arguments):
    calls.append(order)
    match order:
        case "echo":
            return [os.getpid(), len(calls), *arguments]
        case "ask":
            return parent.ask(2) + parent.ask(3)
        case "sleep":
            parent.begin("first", 60)
            parent.begin("second", 0.05)
            time.sleep(600)
        case "spin":
            return 9 ** (9**9)
        case "allocate":
            return len(bytearray(arguments[0]))
        case "overflow":
            ctypes.string_at(0)
        case "exit":
            os._exit(0)
        case "refuse":
            raise RequestError("No.")
        case "raise":
            raise KeyError("x")
        case "freeze":  # With the interpreter's lock held, and a child of its own.
            sleeper = subprocess.Popen(["sleep", "600"])
            parent.begin(f"{os.getpid()} {sleeper.pid}")
            ctypes.PyDLL(None).sleep(600)


if __name__ == "__main__":
    parent.serve(obey)
