"""Runs the compiler's jobs. Its process stays for a while, since importing TVM takes seconds."""

from collections.abc import Callable
from pathlib import Path

from modelbay.errors import ModelbayError
from modelbay.system import child

_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "TVM_BACKTRACE": "1"}
_compilers = child.ChildPool("modelbay.compiler.server", size=64, variables=_VARIABLES)


def run_job(folder: Path, on_stage: Callable[[str], object]) -> None:
    """Run the job in `folder`. It fails as a `child.ChildCall` does."""
    with _compilers.lease("import") as (compiler, _), compiler.fork() as copy:
        try:
            # The compiler's process may be older than a change to this one's environment.
            copy.call("compile", str(folder), child.environment() | _VARIABLES, on_step=on_stage)
        except BaseException as error:
            if not isinstance(error, ModelbayError):  # The job may still be running.
                compiler.stop()
            raise
