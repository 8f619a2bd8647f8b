"""A plugin's first import happens in a child process, where it can abort or hang without harm."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from modelbay import cache, child
from modelbay.errors import ModelbayError, PluginError
from modelbay.registry.discovery import PluginInfo, find_plugin
from modelbay.registry.family import Family
from modelbay.registry.guard import fault


def load_family(model_type: str, choice: str | None = None) -> Family:
    plugin = find_plugin(model_type, choice)
    if reason := plugin.incompatibility():
        raise PluginError(reason)
    # Only the verdict that it is safe is kept: a failure may be the environment's, and pass.
    key = cache.key_of(plugin.code_digest(), model_type, sys.prefix)

    def check(_: Path) -> None:
        if probe(plugin, model_type):
            Family(plugin, model_type)  # An ordinary error: raise it here, with its traceback.

    cache.entry("probes", key, check)
    return Family(plugin, model_type)


def probe(plugin: PluginInfo, model_type: str) -> str | None:
    """Load a plugin in a child process. Return its error, if any; raise if it crashes or hangs."""
    timeout = child.plugin_timeout()
    with tempfile.TemporaryDirectory() as scratch:
        verdict = Path(scratch, "verdict")
        quiet = subprocess.DEVNULL
        command = child.command(__name__, plugin.name, model_type, verdict)
        try:
            done = subprocess.run(
                command, stdin=quiet, stdout=quiet, stderr=quiet, env=child.environment(),
                timeout=timeout, check=False,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            cause = f"it did not finish in {timeout:g} seconds (MODELBAY_PLUGIN_TIMEOUT)"
            raise fault(plugin, "import", cause) from None
        if not verdict.exists():
            raise fault(plugin, "import", child.describe_exit(done.returncode))
        return verdict.read_text(encoding="utf-8") or None


def _main(name: str, model_type: str, verdict: str) -> None:
    problem = ""
    try:
        Family(find_plugin(model_type, name), model_type)
    except ModelbayError as error:
        problem = str(error)
    Path(verdict).write_text(problem, encoding="utf-8")
    os._exit(0)  # The plugin may have started threads that never end.


if __name__ == "__main__":
    _main(*sys.argv[1:])
