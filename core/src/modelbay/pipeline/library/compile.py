"""Compiles a model in a child process, so that a crash of the compiler becomes an error message."""

import errno
import json
import os
import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import attrs

from modelbay import cache, errors, progress
from modelbay.imports import has_compiler, tvm_versions
from modelbay.json_types import Json
from modelbay.manifest import Manifest, ParameterInfo
from modelbay.manifest.states import StateSize
from modelbay.pipeline.library.process import run_job
from modelbay.pipeline.source import Source
from modelbay.plugin import ModelConfig
from modelbay.quantization.schemes import Scheme
from modelbay.registry.family import Family
from modelbay.registry.guard import fault_in_child, guarded
from modelbay.system import resources
from modelbay.system.child import ChildError
from modelbay.target import Isa, Target, check_capabilities, check_compiler, machine

if TYPE_CHECKING:
    from modelbay.compiler.job import CompileJob

_CORE = Path(__file__).parents[2]
_LIBRARY_CODE = ("compiler", "layers", "plugin", "quantization", "manifest", "target")
"""The code that a library depends on. Its digest is part of the cache key."""
_MIN_FREE_BYTES = 1 << 20
"""With fewer free bytes than this, a failure of the compiler is blamed on the disk."""
_STAGES = ("import", "build_model", "lower", "generate")


@attrs.frozen
class Library:
    folder: Path
    manifest: Manifest


class Architecture(Protocol):
    """All that a library depends on, beside the quantization and the target."""

    @property
    def name(self) -> str: ...
    @property
    def model_type(self) -> str: ...
    @property
    def family(self) -> Family: ...
    @property
    def config(self) -> ModelConfig: ...


def compile_library(
    source: Architecture,
    scheme: Scheme,
    target: Target,
    extras: Sequence[str] = (),
    shard: tuple[int, int] | None = None,
) -> Library:
    """The model's library, from the cache or newly compiled.

    `shard` is (index, count) for tensor parallelism. `extras` are for debugging: `ir` keeps each
    stage, and `taps` the values inside blocks.
    """
    check_capabilities(target, scheme.name, float8_arithmetic=scheme.layout.float8_arithmetic)
    scheme.layout.cache_on(cpu=isinstance(target, Isa))  # Refuses before the compiler starts.
    job: CompileJob = {
        "layout": scheme.layout,
        "target": target,
        "extras": list(extras),
        "shard": shard,
    }
    key = cache.key_of(_identity(source), machine(), job)
    about = {"model": source.name, "form": f"{scheme.name} for {target.name}"}
    title = f"Compiling for {target.name}"

    def make(out: Path) -> None:
        _run_job(source, job | {"kept": _kernel_cache(target)}, out, title)

    folder = cache.entry("libraries", key, make, about)
    manifest = Manifest.from_json((folder / "manifest.json").read_bytes())
    return Library(folder, attrs.evolve(manifest, quantization=scheme.name))


def _kernel_cache(target: Target) -> Path | None:
    """The cache folder of compiled CPU kernels. A GPU has none: its kernels compile together."""
    if not isinstance(target, Isa):
        return None
    key = cache.key_of(cache.code_digest(_CORE / "compiler"), tvm_versions(), machine(), target)
    return cache.entry("kernels", key, lambda _: None, {"form": f"for {target.name}"})


def list_parameters(source: Architecture) -> list[ParameterInfo]:
    """The model's parameters, from its config alone."""
    if isinstance(source, Source) and source.parameters:
        return list(source.parameters)
    return [ParameterInfo(**each) for each in _traced(source, "parameters.json")]


def state_size(source: Architecture) -> StateSize:
    return StateSize(**_traced(source, "state.json"))


def _traced(source: Architecture, name: str) -> Json:
    """Read a JSON file that results from tracing the model, which is done once and cached."""

    def make(out: Path) -> None:
        _run_job(source, {"extras": [], "shard": None}, out, "Reading the architecture")

    folder = cache.entry(
        "parameters", cache.key_of(_identity(source)), make, {"model": source.name}
    )
    return json.loads((folder / name).read_bytes())


def _identity(source: Architecture) -> tuple[object, ...]:
    """The part of a cache key that stands for the model and for the code that builds it."""
    core = cache.code_digest(*(_CORE / part for part in _LIBRARY_CODE))
    plugin = source.family.plugin.code_digest()
    return source.model_type, source.config, plugin, core, tvm_versions()


def _run_job(source: Architecture, job: "CompileJob", out: Path, title: str) -> None:
    if not has_compiler():
        raise errors.ModelbayError(
            f"{source.name} needs the compiler, which this installation lacks. Run `modelbay "
            "convert` and `modelbay compile` where it is installed, and give this one that folder "
            "with --model-lib."
        )
    if "target" in job:
        check_compiler(job["target"])
    with guarded(source.family.plugin, "parse_config"):
        config = pickle.dumps(source.config)  # Separately: unpickling it imports the plugin.
    names = {"model_type": source.model_type, "plugin": source.family.plugin.name}
    (out / "job").write_bytes(pickle.dumps(job | names | {"config": config}))
    (out / "log").touch()
    with progress.bar(title, len(_STAGES), bar_format="{l_bar}{bar}") as bar:
        try:
            run_job(out, lambda stage: bar.update(_STAGES.index(stage) - bar.n))
        except ChildError as error:
            if shutil.disk_usage(out).free < _MIN_FREE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            details = error.traceback or (out / "log").read_text(errors="replace")[-4000:]
            report = RuntimeError(f"in the compiler's process:\n{details}")
            raise _failure(source, error) from report
    for name in ("job", "log"):
        (out / name).unlink()


def _failure(source: Architecture, error: ChildError) -> errors.ModelbayError:
    if error.step == "build_model":
        return fault_in_child(source.family.plugin, error.step, error)
    if error.reason in ("memory", "crash") and resources.memory_limit():
        return errors.ModelbayError(
            f"The compiler stopped: {error}. It needs about 600 MB, so raise that limit, or run "
            "`modelbay compile` elsewhere. --debug shows the compiler's own report."
        )
    return errors.ModelbayError(
        f"TVM could not compile the model that the plugin {source.family.plugin} built: "
        f"{error}\n--debug shows the compiler's own report; please send it with a bug report."
    )
