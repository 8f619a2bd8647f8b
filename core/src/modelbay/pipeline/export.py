"""Compiles a library into a file of the user's, for `modelbay compile`."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from modelbay.errors import RequestError
from modelbay.pipeline.library.compatibility import about_library
from modelbay.pipeline.library.compile import compile_library
from modelbay.pipeline.library.package import check_output, write_package
from modelbay.pipeline.output import writing
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.tensors import as_found
from modelbay.progress import notice
from modelbay.quantization.schemes import Scheme
from modelbay.target import Gpu, Target, describe
from modelbay.target.choice import usual_isa


def export_library(
    source: Source,
    quantization: str | None,
    target: Target,
    path: Path,
    options: Mapping[str, int],
    debug_dump: Path | None = None,
    kv_cache_dtype: str = "auto",
) -> Scheme:
    check_output(path, describe(target))
    source = source.with_tying_from_weights()
    scheme = as_found(source, choose_scheme(source, quantization)).with_cache(kv_cache_dtype)
    if debug_dump is not None:
        dump_stages(source, scheme, target, debug_dump)
    library = compile_library(source, scheme, target)
    for_trial = None
    if isinstance(target, Gpu) and target.kind == "cuda" and target.system_lib_prefix is None:
        for_trial = compile_library(source, scheme, usual_isa(target.triple))
    write_package(library, about_library(source, scheme, target, options), path, for_trial)
    return scheme


def dump_stages(source: Source, scheme: Scheme, target: Target, folder: Path) -> None:
    """Write the IR of each compiler stage to `folder`, for `--debug-dump`."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RequestError(f"{folder} exists already. Give --debug-dump a new or an empty folder.")
    library = compile_library(source, scheme, target, extras=["ir"])
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for file in [*library.folder.glob("ir-*"), library.folder / "manifest.json"]:
            shutil.copyfile(file, folder / file.name.removeprefix("ir-"))
    notice(f"The IR of each stage is in {folder}.")
