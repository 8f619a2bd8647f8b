"""`modelbay package`: writes a bundle for a browser or an application."""

from pathlib import Path

import click

from modelbay.cli import options
from modelbay.paths import user_path
from modelbay.progress import in_bytes


@click.command()
@options.model()
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="A folder.")
@click.option("-q", "--quantization", help="Default: the folder's own, or by size.")
@click.option(
    "--device", default="cpu", show_default=True, help="Such as webgpu, cpu:avx2 or android."
)
@click.option("--host", default="auto", show_default=True, help="The host's LLVM triple.")
@click.option(
    "--context-window-size",
    type=click.IntRange(2),
    help="The longest prompt and reply together. Default: 8192, or the model's if that is less.",
)
@click.option("--conv-template", help="A chat format's name, or a Jinja file. Default: its own.")
@click.option("--dataset", help="Your own text to calibrate on: a text or .jsonl file.")
@options.plugin
@options.original_config
@options.as_json
def package(
    model: str,
    output: Path,
    quantization: str | None,
    device: str,
    host: str,
    context_window_size: int | None,
    conv_template: str | None,
    dataset: str | None,
    plugin: str | None,
    original_config: str | None,
    as_json: bool,
) -> None:
    """Write a bundle of MODEL, which runs in a browser or an application without Python."""
    from modelbay.pipeline.source import Source
    from modelbay.shipping.bundle import write_bundle
    from modelbay.target import compile_target

    target, output = compile_target(device, host), user_path(output)
    scheme = write_bundle(
        Source.open(model, plugin, original_config),
        quantization,
        target,
        output,
        context=context_window_size,
        conv_template=conv_template,
        dataset=dataset,
    )
    size = sum(file.stat().st_size for file in output.iterdir())
    if as_json:
        about = {"quantization": scheme.name, "target": target.name, "bytes": size}
        options.print_json({"bundle": str(output), **about})
    else:
        click.echo(f"Wrote {output} ({scheme.name} for {target.name}, {in_bytes(size)}).")
