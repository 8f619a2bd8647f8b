"""Hidden flags that keep MLC-LLM's command lines working. They change nothing here, so one is
accepted only if ignoring it gives the same result."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from modelbay.cli import options
from modelbay.errors import RequestError
from modelbay.progress import notice

if TYPE_CHECKING:
    from modelbay.pipeline.source import Source

model_type = click.option("--model-type", default="auto", hidden=True)
weight_source = options.together(
    click.option("--device", default="auto", hidden=True),
    click.option("--source", "source_file", default="auto", hidden=True),
    click.option(
        "--source-format",
        type=click.Choice(["auto", "huggingface-torch", "huggingface-safetensor", "awq"]),
        default="auto",
        hidden=True,
    ),
)
chat_config = options.together(
    click.option("--max-batch-size", type=click.IntRange(1), hidden=True),
    click.option("--disaggregation", is_flag=False, flag_value="true", type=bool, hidden=True),
)
code_generation = options.together(
    click.option("--opt", hidden=True),
    click.option("--system-lib-prefix", default="auto", hidden=True),
    click.option("--enable-subgroups", is_flag=True, hidden=True),
)

_WITHOUT_EFFECT = {
    "device": "weights are converted on the CPU, and serve every device",
    "enable_subgroups": "the WebGPU kernels do not need subgroups",
    "max_batch_size": "a library takes batches of any size",
    "opt": "the compiler chooses its optimizations",
}


def check(source: "Source", flags: Mapping[str, Any]) -> None:
    """Refuse the flags that would have changed the result, and give a notice for some others."""
    given = {name: value for name, value in flags.items() if value not in (None, False, "auto", "")}
    if "disaggregation" in given and given["disaggregation"] not in ("false", "False"):
        raise RequestError("Disaggregated serving is not supported. See `serve --replicas`.")
    if (asked := given.get("model_type", source.model_type)) != source.model_type:
        raise RequestError(
            f"--model-type is {asked}, but config.json says {source.model_type}, which decides "
            "here. Leave the flag out, or change model_type in that file."
        )
    if given.keys() & {"source_file", "source_format"}:
        _check_source(source.fetched(weights=True), given)
    for name, reason in _WITHOUT_EFFECT.items():
        if name in given:
            notice(f"--{name.replace('_', '-')} has no effect: {reason}.")


def _check_source(source: "Source", given: Mapping[str, Any]) -> None:
    folder, files = source.folder, source.folder.weight_files()
    ending = ".bin" if files and files[0].endswith(".bin") else ".safetensors"
    found = {".bin": "huggingface-torch", ".safetensors": "huggingface-safetensor"}[ending]
    stored = folder.stored_scheme()
    if (asked := given.get("source_format", found)) not in (found, stored and stored.name[-3:]):
        raise RequestError(
            f"--source-format is {asked}, but the weights that are read in {folder.path} are "
            f"{found}. Leave the flag out: the format is found from the files."
        )
    if "source_file" in given:
        parent, name = os.path.split(os.path.abspath(given["source_file"]))
        named = name in files or name.endswith(f"{ending}.index.json")
        inside = named and os.path.realpath(parent) == os.path.realpath(folder.path)
        if not inside and os.path.realpath(given["source_file"]) != os.path.realpath(folder.path):
            raise RequestError(
                f"--source names {given['source_file']}, but weights are read from the folder that "
                "holds config.json. Give that folder, with the weights in it, and no --source."
            )
