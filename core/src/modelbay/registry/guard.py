"""Whatever goes wrong inside a plugin leaves it as one error that names the plugin."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from modelbay.errors import ModelbayError, PluginError, describe
from modelbay.registry.discovery import PluginInfo


def fault(plugin: object, step: str, cause: str) -> PluginError:
    return PluginError(
        f"The plugin {plugin} failed in {step}: {cause}\n"
        "Other plugins are not affected. Upgrade or reinstall this one, or report the fault to "
        "its authors; --debug shows the traceback."
    )


@contextlib.contextmanager
def guarded(plugin: PluginInfo, step: str) -> Iterator[None]:
    try:
        yield
    except (ModelbayError, KeyboardInterrupt):
        raise
    except BaseException as error:
        cause = f"it called sys.exit({error.code!r})" if isinstance(error, SystemExit) else None
        raise fault(plugin, step, (cause or describe(error)) + _place(plugin, error)) from error


def _place(plugin: PluginInfo, error: BaseException) -> str:
    """The last line of the plugin's own code that the error passed."""
    packages = {module.split(".")[0] for module in plugin.modules.values()}
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").split(".")[0] in packages:
            place = f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return place
