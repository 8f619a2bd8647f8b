"""Has a model compiled in a child process, so that a crash of the compiler is an error message."""

import json
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import attrs

from modelbay import cache, child, errors, progress
from modelbay.manifest import Manifest, ParameterInfo
from modelbay.pipeline.source import Source
from modelbay.quantization.schemes import Scheme
from modelbay.registry.guard import fault
from modelbay.target import Isa, machine

_CORE = Path(__file__).parent.parent
_SHAPES_A_LIBRARY = ("compiler", "layers", "plugin", "quantization", "manifest.py", "target.py")
_STAGES = ("import", "build_model", "lower", "generate")


@attrs.frozen
class Library:
    folder: Path
    manifest: Manifest


def compile_library(
    source: Source, scheme: Scheme, isa: Isa, extras: Sequence[str] = ()
) -> Library:
    """`extras` are for debugging: `ir` keeps each stage, and `taps` the values inside blocks."""
    key = cache.key_of(_identity(source), scheme, isa, machine(), *extras)
    folder = cache.entry("libraries", key, lambda out: _run_job(source, scheme, isa, out, extras))
    return Library(folder, Manifest.from_json(json.loads((folder / "manifest.json").read_bytes())))


def list_parameters(source: Source) -> list[ParameterInfo]:
    """The model's parameters, from its config alone."""
    key = cache.key_of(_identity(source))
    folder = cache.entry("parameters", key, lambda out: _run_job(source, None, None, out))
    return [ParameterInfo(**p) for p in json.loads((folder / "parameters.json").read_bytes())]


def _identity(source: Source) -> tuple[object, ...]:
    core = cache.code_digest(*(_CORE / part for part in _SHAPES_A_LIBRARY))
    try:
        tvm = [metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")]
    except metadata.PackageNotFoundError:
        tvm = []  # The job says what to install.
    return source.model_type, source.config, source.family.plugin.code_digest(), core, tvm


def _run_job(
    source: Source, scheme: Scheme | None, isa: Isa | None, out: Path, extras: Sequence[str] = ()
) -> None:
    job = {
        "folder": str(source.folder.path),
        "model_type": source.model_type,
        "plugin": source.family.plugin.name,
        "quantization": scheme and scheme.name,
        "isa": isa and attrs.asdict(isa),
        "extras": list(extras),
    }
    (out / "job.json").write_text(json.dumps(job))
    (out / "stage").write_text(_STAGES[0])
    title = f"Compiling for {isa.name}" if isa else "Reading the architecture"
    command = child.command("modelbay.compiler.job", out)
    with (
        (out / "log").open("wb") as log,
        progress.bar(title, len(_STAGES), bar_format="{l_bar}{bar}| {elapsed}") as bar,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=child.environment()
        ) as process,
    ):
        try:
            while not _has_ended(process):
                if (stage := (out / "stage").read_text()) in _STAGES:
                    bar.update(_STAGES.index(stage) - bar.n)
        finally:
            process.kill()
    if not (out / ("manifest.json" if scheme else "parameters.json")).exists():
        raise _failure(source, out, process.returncode)
    for name in ("job.json", "stage", "log"):
        (out / name).unlink()


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(0.1)
    except subprocess.TimeoutExpired:
        return False
    return True


def _failure(source: Source, out: Path, status: int) -> errors.ModelbayError:
    details = (out / "log").read_text(errors="replace")[-4000:]
    kind, cause = None, child.describe_exit(status)
    if (out / "error.json").exists():
        report = json.loads((out / "error.json").read_bytes())
        kind, cause, details = report["kind"], report["message"], report["traceback"]
    elif "Timeout (" in details:
        cause = child.describe_timeout()
    if kind:
        error = getattr(errors, kind, errors.ModelbayError)(cause)
    elif (out / "stage").read_text() == "build_model":
        error = fault(source.family.plugin, "build_model", cause)
    else:
        error = errors.ModelbayError(
            f"TVM could not compile the model that the plugin {source.family.plugin} built: "
            f"{cause}\n--debug shows the compiler's own report; please send it with a bug report."
        )
    error.__cause__ = RuntimeError(f"in the compiler's process:\n{details}")
    return error
