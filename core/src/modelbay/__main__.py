"""The `modelbay` program: runs the command, and turns failures into messages and exit codes."""

import contextlib
import os
import signal
import sys
from typing import NoReturn


def run() -> None:
    try:
        try:
            from modelbay.system.resources import prepare_libraries

            prepare_libraries()
            from modelbay.cli import main

            main()
        except SystemExit:
            if sys.stdout is not None:
                sys.stdout.flush()  # Otherwise a full disk fails only during Python's exit.
            try:
                print(end="", file=sys.stderr, flush=True)
            except OSError:
                _discard_output()
            raise
        finally:  # From here on there is nothing left to clean up after a Ctrl-C.
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
    except (KeyboardInterrupt, Exception) as error:
        _exit_with(error)


def _exit_with(error: BaseException) -> NoReturn:
    """Exit with a message for an expected failure. An unexpected one is raised again."""
    from modelbay.errors import ModelbayError, was_interrupted
    from modelbay.system.resources import explain

    if was_interrupted(error):
        message, status = "\nInterrupted.\n", 130
    elif isinstance(error, BrokenPipeError):
        message, status = "", 1
    elif "--debug" in sys.argv:
        raise error
    elif isinstance(error, ModelbayError):
        message, status = f"Error: {error}\n", 1
    elif explanation := explain(error):
        message, status = f"Error: {explanation}\n", 1
    else:
        raise error
    with contextlib.suppress(OSError):
        os.write(2, message.encode())
    _discard_output()
    sys.exit(status)


def _discard_output() -> None:
    """Send stdout and stderr to the null device, so that the flush at exit cannot fail."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


if __name__ == "__main__":
    run()
