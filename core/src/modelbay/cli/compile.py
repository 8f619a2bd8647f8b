"""`modelbay compile`: exports a model's compiled library, without its weights."""

from pathlib import Path
from typing import Any

import click

from modelbay.cli import mlc_flags, options
from modelbay.errors import RequestError
from modelbay.paths import user_path
from modelbay.progress import in_bytes


@click.command("compile")
@options.model()
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help=".so or .tar.")
@click.option("-q", "--quantization", help="Default: the folder's own, or by size.")
@click.option(
    "--device", default="auto", show_default=True, help="Such as cpu, cuda:sm_86 or metal."
)
@click.option("--host", default="auto", show_default=True, help="The host's LLVM triple.")
@click.option(
    "--overrides",
    default="",
    callback=options.read_overrides,
    help='Default options, as "context_window_size=4096".',
)
@click.option("--debug-dump", type=click.Path(path_type=Path), help="Keep each stage's IR here.")
@options.kv_cache_dtype
@options.plugin
@options.original_config
@mlc_flags.model_type
@mlc_flags.code_generation
@options.as_json
def compile_model(
    model: str,
    output: Path,
    quantization: str | None,
    device: str,
    host: str,
    overrides: dict[str, int | float | str],
    debug_dump: Path | None,
    kv_cache_dtype: str | None,
    plugin: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Compile MODEL into a library. Use it with --model-lib or in an application.

    No weights are needed.
    """
    from modelbay.loading.saved import to_save
    from modelbay.pipeline.export import export_library
    from modelbay.pipeline.source import Source
    from modelbay.target import compile_target

    _check_overrides(overrides)
    prefix = flags.pop("system_lib_prefix")
    target = compile_target(device, host, None if prefix == "auto" else prefix)
    source = Source.open(model, plugin, flags.pop("original_config"))
    mlc_flags.check(source, flags | overrides)
    output, saved = user_path(output), to_save(source, overrides)
    scheme = export_library(
        source, quantization, target, output, saved, debug_dump, kv_cache_dtype or "auto"
    )
    size = output.stat().st_size
    if as_json:
        about = {"quantization": scheme.name, "target": target.name, "bytes": size}
        options.print_json({"library": str(output), **about})
    else:
        click.echo(f"Wrote {output} ({scheme.name} for {target.name}, {in_bytes(size)}).")


def _check_overrides(given: dict[str, int | float | str]) -> None:
    from modelbay.loading.saved import SAVED

    known = (*SAVED, "max_batch_size", "disaggregation")
    if unknown := given.keys() - set(known):
        raise RequestError(f"compile cannot override {min(unknown)}, only {', '.join(known)}.")
