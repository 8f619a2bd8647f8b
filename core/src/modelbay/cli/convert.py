"""`modelbay convert`, and its halves under MLC-LLM's names: `convert_weight` and `gen_config`."""

from pathlib import Path
from typing import Any

import click

from modelbay.cli import mlc_flags, options
from modelbay.paths import user_path
from modelbay.progress import in_bytes

_SAVED_HELP = {
    "--context-window-size": "The longest prompt and reply together.",
    "--sliding-window-size": "A context that never fills: old tokens are dropped.",
    "--attention-sink-size": "How many first tokens such a window keeps.",
    "--prefill-chunk-size": "Prompt tokens in one step.",
    "--tensor-parallel-shards": "Workers that split each layer.",
    "--pipeline-parallel-stages": "Workers that each hold some layers.",
}

_folder = options.together(
    options.model(),
    click.option(
        "-q", "--quantization", help="Such as q4 or q4f16_1. Default: as stored, or by size."
    ),
    click.option(
        "-o", "--output", required=True, type=click.Path(path_type=Path), help="A folder."
    ),
    click.option("--overwrite", is_flag=True, help="Replace another model there, or your edits."),
    options.plugin,
    options.original_config,
    mlc_flags.model_type,
    options.as_json,
)
_weights = options.together(
    click.option("--lora-adapter", help="Merge this PEFT adapter: a folder or a hub id."),
    click.option("--dataset", help="Your own text to calibrate on: a text or .jsonl file."),
    click.option("--threads", type=click.IntRange(1), help="Default: every core."),
    mlc_flags.weight_source,
)
_chat = options.together(
    click.option(
        "--conv-template", help="A chat format's name, or a Jinja file. Default: its own."
    ),
    *(click.option(flag, type=click.IntRange(-1), help=text) for flag, text in _SAVED_HELP.items()),
    mlc_flags.chat_config,
)


@click.command()
@_folder
@_weights
@_chat
def convert(**flags: Any) -> None:
    """Quantize MODEL into a folder. The folder runs anywhere, without the original."""
    _convert(**flags)


@click.command("convert_weight")
@_folder
@_weights
def convert_weight(**flags: Any) -> None:
    """Write only the weights: one half of `convert`."""
    _convert(**flags)


@click.command("gen_config")
@_folder
@_chat
def gen_config(**flags: Any) -> None:
    """Write only the config: the other half of `convert`.

    That is the tokenizer, the chat format and the default options.
    """
    _convert(**flags)


def _convert(
    model: str,
    quantization: str | None,
    output: Path,
    overwrite: bool,
    plugin: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run any of the three commands. The keys in `flags` tell which halves to write."""
    from modelbay.loading.saved import SAVED, to_save
    from modelbay.pipeline import convert as converting
    from modelbay.pipeline.source import Source
    from modelbay.target import usable_cores

    source = Source.open(model, plugin, flags.pop("original_config"))
    chat, weights = None, None
    mlc_flags.check(source, flags)
    if "conv_template" in flags:
        unset = {name: None for name in SAVED if flags.get(name) == -1}
        saved: dict[str, int | None] = {**unset, **to_save(source, flags)}
        chat = converting.ChatConfig(conv_template=flags["conv_template"], options=saved)
    if "threads" in flags:
        threads, dataset = flags["threads"] or usable_cores(), flags["dataset"]
        weights = converting.WeightOptions(
            threads=threads, dataset=dataset, adapter=flags["lora_adapter"]
        )
    output = user_path(output)
    scheme = converting.convert(
        source, quantization, output, chat=chat, weights=weights, overwrite=overwrite
    )
    size = sum(file.stat().st_size for file in output.iterdir() if file.is_file())
    if as_json:
        options.print_json({"folder": str(output), "quantization": scheme.name, "bytes": size})
    else:
        click.echo(f"Wrote {output} ({scheme.name}, {in_bytes(size)}).")
