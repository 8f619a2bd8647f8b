"""Turns any failure inside a plugin into one `PluginError` that names the plugin."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path

from modelbay.errors import ModelbayError, PluginError, RequestError, describe
from modelbay.registry.discovery import PluginInfo
from modelbay.system.child import ChildError


def plugin_timeout() -> float:
    """Seconds that a plugin may take to import, or to build its model."""
    text = os.environ.get("MODELBAY_PLUGIN_TIMEOUT", "60")
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise RequestError(f"MODELBAY_PLUGIN_TIMEOUT is {text!r}; set it to a number of seconds.")
    return min(float(text), 1e6)


def fault(plugin: object, step: str, cause: str) -> PluginError:
    return PluginError(
        f"The plugin {plugin} failed in {step}: {cause}\n"
        "Other plugins are not affected. Upgrade or reinstall this one, or report the fault to "
        "its authors; --debug shows the traceback."
    )


def fault_in_child(plugin: object, step: str, error: ChildError) -> PluginError:
    setting = " (MODELBAY_PLUGIN_TIMEOUT)" if error.reason == "time" else ""
    return fault(plugin, step, f"{error}{setting}")


@contextlib.contextmanager
def guarded(plugin: PluginInfo, step: str) -> Iterator[None]:
    """Blame `plugin` for any exception in the block, except our own errors and Ctrl-C."""
    try:
        yield
    except (ModelbayError, KeyboardInterrupt):
        raise
    except BaseException as error:
        cause = f"it called sys.exit({error.code!r})" if isinstance(error, SystemExit) else None
        raise fault(plugin, step, (cause or describe(error)) + _place(plugin, error)) from error


def _place(plugin: PluginInfo, error: BaseException) -> str:
    """The innermost file and line of the plugin's own code in the error's traceback."""
    packages = {module.split(".")[0] for module in plugin.claims.values()}
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").split(".")[0] in packages:
            place = f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return place
