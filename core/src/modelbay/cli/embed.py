"""`modelbay embed`: writes an embedding for each line of a file."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import IO, Any

import click

from modelbay.cli import options
from modelbay.paths import user_path
from modelbay.progress import notice


@click.command()
@options.model()
@click.argument("texts", metavar="[FILE]", default="-")
@click.option("-o", "--output", metavar="FILE", help="Default: standard output.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
@click.option(
    "--input-format", type=click.Choice(["jsonl", "text"]), help="Default: as FILE's lines look."
)
@click.option("--field", default="text", show_default=True, help="The key of the text in JSON.")
@click.option("--prompt-name", help="One of the checkpoint's prompts, such as query.")
@click.option("--dimensions", type=click.IntRange(1), help="Keep so many numbers of each vector.")
@click.option("--encoding-format", type=click.Choice(["float", "base64"]))
@click.option("--truncate", is_flag=True, help="Cut a text that is too long. Default: stop there.")
@options.engine
def embed(
    model: str,
    texts: str,
    output: str | None,
    overwrite: bool,
    input_format: str | None,
    field: str,
    **flags: Any,
) -> None:
    """Write a vector for each line of FILE or of standard input: a text, or an object with one.

    Each result is a line of JSON: that object, or the text, with "embedding" added.
    """
    from modelbay.batch.vectors import Texts, write_vectors
    from modelbay.cli import piped
    from modelbay.engine.api.sync import Engine

    if texts == "-" and not piped.is_piped():
        raise click.UsageError("Give a FILE, or texts on standard input.")
    if output not in (None, "-") and os.path.isfile(user_path(str(output))) and not overwrite:
        raise click.UsageError(f"{output} exists. Choose another -o, or add --overwrite.")
    names = ("prompt_name", "dimensions", "encoding_format", "truncate")
    request = {name: flags.pop(name) for name in names}
    with Texts.open(texts, input_format) as lines, _writing(output) as out:
        count = lines.count(field)
        with Engine(model, **options.engine_options(flags)) as engine:
            write_vectors(engine, lines, field, count, request, out)
    if output:
        notice(f"{count:,} vectors are in {output}.")


@contextlib.contextmanager
def _writing(output: str | None) -> Iterator[IO[bytes]]:
    """Open the output. A regular file is staged, and appears only once it is complete."""
    import tempfile

    from modelbay.pipeline.output import writing

    if output in (None, "-"):
        yield sys.stdout.buffer
        return
    path = user_path(str(output))
    with writing(path):
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            with path.open("wb") as out:
                yield out
            return
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
            with open(staged := os.path.join(scratch, path.name), "wb") as out:
                yield out
            if path.exists():
                os.chmod(staged, path.stat().st_mode)
            os.replace(staged, path)
