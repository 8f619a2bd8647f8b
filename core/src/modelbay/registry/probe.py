"""A plugin's first import happens in a child process, where it can abort or hang without harm."""

import sys
from pathlib import Path

from modelbay import cache
from modelbay.errors import ModelbayError, PluginError
from modelbay.registry.discovery import PluginInfo, find_plugin
from modelbay.registry.family import Family
from modelbay.registry.guard import fault_in_child, plugin_timeout
from modelbay.system import parent
from modelbay.system.child import Child, ChildError


def load_family(model_type: str, choice: str | None = None, model: str = "MODEL") -> Family:
    """Find and load the plugin for a model type. Its first import is tried in a child process."""
    plugin = find_plugin(model_type, choice, model)
    if reason := plugin.incompatibility():
        raise PluginError(reason)
    # Only success is cached: a failure may be due to the environment, and go away.
    key = cache.key_of(plugin.code_digest(), model_type, sys.prefix)

    def check(_: Path) -> None:
        if probe(plugin, model_type):
            Family(plugin, model_type)  # An ordinary error: raise it here, with its traceback.

    cache.entry("probes", key, check)
    return Family(plugin, model_type)


def probe(plugin: PluginInfo, model_type: str, program: str = __name__) -> str | None:
    """Load a plugin in a child process. Return its error, if any; raise if it crashes or hangs.

    `program` is a module that serves a function like `import_plugin`.
    """
    timeout = plugin_timeout()
    with Child(program) as child:
        try:
            child.call(plugin.name, model_type, timeout=timeout)
        except ModelbayError as error:
            return str(error)
        except ChildError as error:
            raise fault_in_child(plugin, error.step or "import", error) from error
    return None


def import_plugin(name: str, model_type: str) -> None:
    Family(find_plugin(model_type, name), model_type)


if __name__ == "__main__":
    parent.serve(import_plugin)
