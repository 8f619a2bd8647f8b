"""The compiler's process. It imports TVM once and forks for each job, so that nothing from tracing
one plugin's model reaches another job."""

import contextlib
import gc
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from modelbay.compiler import job
from modelbay.imports import without_tvm_extras
from modelbay.system import parent

_IDLE_SECONDS = 20


def _import_ahead() -> None:
    with contextlib.suppress(Exception):  # The job will hit the same error, and explain it.
        # Only models with constants need ml_dtypes, so the first job does not wait for it.
        if "tvm" in sys.modules:
            importlib.import_module("ml_dtypes")
        with without_tvm_extras():
            importlib.import_module("modelbay.compiler.library")


def _compile(folder: str, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    importlib.invalidate_caches()
    log = os.open(Path(folder, "log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    gc.freeze()
    gc.enable()
    with without_tvm_extras(["torch"]):
        job.main(Path(folder))
    for descriptor in (log, 1, 2):  # On Windows, an open file cannot be deleted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _handle(command: str, *arguments: Any) -> None:
    """Handle a message: `import` is sent to this process, and `compile` to a fork of it."""
    if command == "import":
        _import_ahead()
    else:
        _compile(*arguments)


if __name__ == "__main__":
    gc.disable()
    parent.serve(_handle, _IDLE_SECONDS)
