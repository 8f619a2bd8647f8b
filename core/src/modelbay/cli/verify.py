"""`modelbay verify`: compares a model's output with that of transformers."""

import math
from pathlib import Path
from typing import Any, BinaryIO

import attrs
import click

from modelbay.cli import options


@click.command()
@options.model()
@click.option("-q", "--quantization", default="q0f32", help="Also measure this quantization.")
@click.option("--dataset", help="The text to calibrate on.")
@click.option("--text", type=click.File("rb"), help="A file to compare on. Default: some prose.")
@click.option(
    "--tokens", type=click.IntRange(2), default=256, show_default=True, help="How much of it."
)
@click.option(
    "--debug-dump",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Keep the IR of each compile stage in this new folder.",
)
@click.option("--threads", type=click.IntRange(1), help="Default: every core.")
@options.plugin
@options.as_json
def verify(model: str, text: BinaryIO | None, as_json: bool, **flags: Any) -> None:
    """Compare MODEL with transformers. It checks token ids, the prompt and the logits.

    If the logits differ, it names the first block and the part of it that does, and exits with 1.
    Needs torch, and memory for the model in float32.
    """
    from modelbay.checkpoint.files import decode_text
    from modelbay.testing.results import verdict
    from modelbay.testing.verify import verify as compare

    found = compare(model, text=decode_text(text.read(), text.name) if text else None, **flags)
    if as_json:
        # JSON has no NaN, which a broken model may well produce.
        figures = {
            key: {name: x if math.isfinite(x) else None for name, x in getattr(found, key).items()}
            for key in ("figures", "rounding_costs")
        }
        options.print_json(attrs.asdict(found) | figures | {"passed": found.passed})
    else:
        click.echo(f"{found.model} with {found.plugin}")
        for result in found.results:
            click.echo(result)
        click.echo(verdict(found.results))
    raise click.exceptions.Exit(0 if found.passed else 1)
