"""Starting Python processes, in which a crash or a hang can be turned into an error message."""

import os
import signal
import sys

from modelbay.errors import RequestError


def command(module: str, *arguments: object) -> list[str]:
    # -P keeps the working directory, which may be a model's folder, off the import path.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def environment() -> dict[str, str]:
    """This process's environment and import path, so that the child finds the same plugins."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def plugin_timeout() -> float:
    """Seconds that a plugin may take to import, or to build its model."""
    text = os.environ.get("MODELBAY_PLUGIN_TIMEOUT", "60")
    if not text.replace(".", "", 1).isdigit() or not float(text):
        raise RequestError(f"MODELBAY_PLUGIN_TIMEOUT is {text!r}; set it to a number of seconds.")
    return float(text)


def describe_timeout() -> str:
    return f"it did not finish in {plugin_timeout():g} seconds (MODELBAY_PLUGIN_TIMEOUT)"


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"its process was killed by {signal.Signals(-status).name}{hint}"
