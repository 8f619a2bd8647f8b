"""`modelbay pull`: downloads, compiles and converts a model ahead of its first use."""

import os
from typing import Any

import click

from modelbay.cli import options
from modelbay.paths import user_path
from modelbay.progress import in_bytes


@click.command()
@options.model()
@options.quantization
@options.dataset
@options.device
@options.threads
@options.plugin
@options.original_config
@options.conv_template
@options.as_json
def pull(model: str, device: str, threads: int | None, as_json: bool, **flags: Any) -> None:
    """Download or update MODEL, and compile and convert it now.

    It then starts at once and without a network. A server that loads models on demand offers it,
    as these flags describe it.
    """
    from modelbay.checkpoint.cached import record_pull
    from modelbay.pipeline.prepare import prepare
    from modelbay.pipeline.source import Source
    from modelbay.pipeline.tokenizer import tokenizer_of
    from modelbay.target import usable_cores

    given = {name: value for name, value in flags.items() if value is not None}
    source = Source.open(model, flags["plugin"], flags["original_config"], update=True)
    source = source.fetched(weights=False)
    tokenizer_of(source, flags["conv_template"])  # Fail before the slow conversion.
    threads = threads or usable_cores()
    prepared = prepare(source, flags["quantization"], device, threads, dataset=flags["dataset"])
    for name in given.keys() & {"dataset", "original_config", "conv_template"}:
        if os.path.exists(path := user_path(given[name])):  # The server has another working folder.
            given[name] = os.path.abspath(path)
    if source.remote:  # Only now, so that a failure leaves the old commit in use.
        source.remote.keep_commit()
    record_pull(model, given)
    scheme, size = prepared.scheme.name, prepared.library.manifest.weight_bytes
    if as_json:
        report = {"model": model, "quantization": scheme, "device": prepared.device.name}
        commit = source.remote and source.remote.commit
        options.print_json(report | {"weight_bytes": size, "revision": commit})
    else:
        click.echo(f"{model} is ready: {in_bytes(size)} in {scheme} for {prepared.device.name}.")
