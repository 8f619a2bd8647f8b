"""A plugin's first import happens in a child process, where it can abort or hang without harm."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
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


def probe(plugin: PluginInfo, model_type: str, program: str = __name__) -> str | None:
    """Load a plugin in a child process. Return its error, if any; raise if it crashes or hangs.

    `program` is a module that calls `answer`.
    """
    timeout, quiet = child.plugin_timeout(), subprocess.DEVNULL
    with tempfile.TemporaryDirectory() as scratch:
        verdict, step = Path(scratch, "verdict"), Path(scratch, "step")
        step.write_text("import")
        command = child.command(program, plugin.name, model_type, scratch)
        with subprocess.Popen(
            command, stdin=quiet, stdout=quiet, stderr=quiet, env=child.environment()
        ) as process:
            try:
                status = _wait(process, step, timeout)
            finally:
                process.kill()
        if not verdict.exists():
            cause = child.describe_timeout() if status is None else child.describe_exit(status)
            raise fault(plugin, step.read_text(), cause)
        return verdict.read_text(encoding="utf-8") or None


def _wait(process: subprocess.Popen[bytes], step: Path, timeout: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(timeout)
    # `build_model` runs in the compiler's process, which keeps its own time.
    return process.wait() if step.read_text() == "build_model" else None


def answer(
    name: str, model_type: str, scratch: str, *, then: Callable[..., None] | None = None
) -> None:
    """The child's side. `then(family, model_type, begin)` calls `begin` before each hook."""
    problem = ""
    try:
        family = Family(find_plugin(model_type, name), model_type)
        if then:
            then(family, model_type, Path(scratch, "step").write_text)
    except ModelbayError as error:
        problem = str(error)
    Path(scratch, "verdict").write_text(problem, encoding="utf-8")
    os._exit(0)  # The plugin may have started threads that never end.


if __name__ == "__main__":
    answer(*sys.argv[1:])
