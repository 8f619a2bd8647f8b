"""A checkpoint to a converted folder, which runs on any target without the original."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from modelbay import cache
from modelbay.checkpoint.converted import SHAPES, TEMPLATE, manifest_of
from modelbay.checkpoint.converted_arrays import Entry
from modelbay.checkpoint.folder import CHAT_CONFIG, SMALL_FILES
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.output import Output, output_folder
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.pipeline.weights.calibrate import Calibrator, calibration_text
from modelbay.pipeline.weights.shards import write_shards
from modelbay.pipeline.weights.tensors import as_stored, quantized_tensors
from modelbay.quantization.schemes import Scheme


@attrs.frozen(kw_only=True)
class ChatConfig:
    """What `gen_config` saves."""

    conv_template: str | None = None
    options: Mapping[str, int] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Weights:
    """How `convert_weight` works."""

    threads: int
    dataset: str | None = None
    adapter: str | None = None


def convert(
    source: Source,
    quantization: str | None,
    folder: Path,
    *,
    chat: ChatConfig | None,
    weights: Weights | None,
    overwrite: bool = False,
) -> Scheme:
    """Write the chat config, the weights or both. Either way the folder gets the small files."""
    scheme = choose_scheme(source, quantization)
    text = calibration_text(source, scheme, weights.dataset) if weights else None
    origin = {"config": cache.key_of(json.dumps(_config(source), sort_keys=True))}
    with output_folder(folder, source.folder.path, overwrite) as output:
        output.claim(scheme.name, origin)
        source = source.fetched(weights=False)
        if chat:
            tokenizer_of(source, chat.conv_template)  # A fault in it should cost no conversion.
        entries: list[Entry] = []
        if weights:
            source = source.fetched(weights=True)
            if weights.adapter is not None:
                source = source.with_adapter(weights.adapter)
            origin["weights"] = cache.key_of(source.weights_stamp(), text)
            output.kept = None
            output.claim(scheme.name, origin)
            scheme = as_stored(source, scheme, list_parameters(source))
            entries = _write_weights(output, source, scheme, weights.threads, text)
        _copy_small_files(output, source)
        if not weights and output.kept and (folder / "config.json").is_file():
            (output.staging / "config.json").unlink()  # An adapter may have untied the head there.
        if chat:
            _write_chat_config(output, source, scheme, chat)
        plugin = source.family.plugin
        manifest = manifest_of(scheme, plugin.name, plugin.version, source.model_type, entries)
        output.commit({"origin": origin} | manifest, new_weights=weights is not None)
    return scheme


def _write_weights(
    output: Output, source: Source, scheme: Scheme, threads: int, text: str | None
) -> list[Entry]:
    parameters = list_parameters(source)
    tensors = quantized_tensors(source, scheme, parameters, {})
    with tempfile.TemporaryDirectory(dir=output.staging) as scratch:
        if text is not None:
            calibrations = Calibrator.for_text(source, scheme, text, threads).measure(Path(scratch))
            tensors = quantized_tensors(source, scheme, parameters, calibrations)
        formats = {each.names[0]: scheme.layout.format_of(each) for each in parameters}
        return write_shards(
            output.staging, tensors, formats, f"Converting to {scheme.name}", threads
        )


def _config(source: Source) -> dict[str, Any]:
    """The manifest says how the weights are stored, so the config no longer does."""
    values = source.folder.settings("config.json").values
    return {key: value for key, value in values.items() if not key.startswith("quantization")}


def _copy_small_files(output: Output, source: Source) -> None:
    for name in SMALL_FILES:
        if source.folder.has_file(name):
            (output.staging / name).parent.mkdir(exist_ok=True)
            (output.staging / name).write_bytes(source.folder.read_bytes(name))
    output.write_json("config.json", _config(source))
    if generation := source.folder.settings("generation_config.json").values:
        output.write_json("generation_config.json", generation)
    if shapes := source.folder.tensor_shapes():
        (output.staging / SHAPES).write_text(json.dumps(dict(shapes)))


def _write_chat_config(output: Output, source: Source, scheme: Scheme, chat: ChatConfig) -> None:
    template: Any = chat.conv_template
    if template is None:
        template = source.folder.settings(CHAT_CONFIG).values.get("conv_template")
        if template == TEMPLATE:
            (output.staging / TEMPLATE).write_bytes(source.folder.read_bytes(TEMPLATE))
    else:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            (output.staging / TEMPLATE).write_bytes(Path(os.path.expanduser(template)).read_bytes())
            template = TEMPLATE
    about = {"model_type": source.model_type, "quantization": scheme.name}
    output.write_json(CHAT_CONFIG, about | {"conv_template": template, **chat.options})
