"""Writes a checkpoint as a converted folder, which runs on any target without the original."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import attrs

from modelbay.checkpoint.converted import SHAPES, TEMPLATE, manifest_of
from modelbay.checkpoint.converted_arrays import ParameterEntry
from modelbay.checkpoint.files import read_whole
from modelbay.checkpoint.folder import CHAT_CONFIG, SMALL_FILES
from modelbay.checkpoint.kinds import open_adapter
from modelbay.errors import RequestError
from modelbay.json_types import JsonObject
from modelbay.paths import user_path
from modelbay.pipeline import origin, shareable
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.output import OutputFolder, output_folder
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of, uses_saved_template
from modelbay.pipeline.weights.calibrate import Calibrator, calibration_text
from modelbay.pipeline.weights.shards import write_shards
from modelbay.pipeline.weights.tensors import as_stored, rounded_tensors
from modelbay.quantization.schemes import Scheme

_WINDOWS = ("context_window_size", "sliding_window_size")


@attrs.frozen(kw_only=True)
class ChatConfig:
    """What `gen_config` saves."""

    conv_template: str | None = None
    options: Mapping[str, int | None] = attrs.field(factory=dict)
    """Defaults for the engine's options. `None` removes one that was saved earlier."""


@attrs.frozen(kw_only=True)
class WeightOptions:
    """The options of `convert_weight`."""

    threads: int
    dataset: str | None = None
    adapter: str | None = None


def convert(
    source: Source,
    quantization: str | None,
    folder: Path,
    *,
    chat: ChatConfig | None,
    weights: WeightOptions | None,
    overwrite: bool = False,
) -> Scheme:
    """Write the chat config, the weights or both. Either way the folder gets the small files."""
    scheme = choose_scheme(source, quantization)
    text = calibration_text(source, scheme, weights.dataset) if weights else None
    if source.folder.saved_options().values:
        chat = chat or ChatConfig()  # A converted folder's settings go where its weights go.
    shareable.check_links(source.folder)
    digests = {"config": origin.config_digest(source.folder)}
    with output_folder(folder, source.folder.path, overwrite) as output:
        output.claim(scheme.name, digests)  # Before anything is downloaded.
        source = source.fetched(weights=False)
        digests["settings"] = origin.settings_digest(source.folder)
        if chat and not (weights and weights.adapter):
            tokenizer_of(source, chat.conv_template)  # Fail before the weights are downloaded.
        source = source.fetched(weights=weights is not None)
        if source.folder.weights_are_here():
            if source.remote:  # Otherwise the digest would be that of a damaged file.
                source.remote.repair_weights(source.folder)
            digests["checkpoint"] = origin.weights_digest(source.folder)
            output.mode_mask = shareable.permission_mask(source.folder)
        if weights and weights.adapter is not None:
            source, adapter = source.with_adapter(weights.adapter), open_adapter(weights.adapter)
            shareable.check_links(adapter)
            digests["adapter"] = origin.weights_digest(adapter)
            output.mode_mask &= shareable.permission_mask(adapter)
            if chat:
                tokenizer_of(source, chat.conv_template)
        if weights:
            digests["weights"] = origin.inputs_digest(
                digests.get("checkpoint"), digests.get("adapter"), text
            )
        output.claim(scheme.name, digests)

        existing = output.existing or {}
        beside_weights = weights is None and bool(existing.get("parameters"))
        renewed = {*SMALL_FILES, SHAPES}
        if beside_weights:  # Keep the config, and an adapter's tokenizer, that they need.
            renewed = set() if "adapter" in existing["origin"] else SMALL_FILES - {"config.json"}
        files = {name: data for name, data in _small_files(source).items() if name in renewed}
        if chat:
            files |= _chat_files(output, source, scheme, chat)
        entries: list[ParameterEntry] = []
        if weights:
            scheme = as_stored(source, scheme, list_parameters(source))
            entries = _write_weights(output, source, scheme, weights.threads, text)
        plugin = source.family.plugin
        manifest = manifest_of(scheme, plugin.name, plugin.version, source.model_type, entries)
        manifest = {"origin": dict(sorted(digests.items()))} | manifest
        if beside_weights:
            manifest = existing | {"origin": existing["origin"] | {"settings": digests["settings"]}}
        output.commit(manifest, files, renewed)
    return scheme


def config_files(source: Source, scheme: Scheme, chat: ChatConfig) -> dict[str, bytes]:
    """The files of a new folder that do not depend on the weights. Nothing is written."""
    shareable.check_links(source.folder)
    tokenizer_of(source, chat.conv_template)
    return shareable.small_files(source.folder) | _chat_files(None, source, scheme, chat)


def _write_weights(
    output: OutputFolder, source: Source, scheme: Scheme, threads: int, text: str | None
) -> list[ParameterEntry]:
    parameters = list_parameters(source)
    calibrator = None if text is None else Calibrator.for_text(source, scheme, text, threads)
    formats = {each.names[0]: scheme.layout.formats_of(each) for each in parameters}
    with rounded_tensors(source, scheme, parameters, calibrator, output.staging) as tensors:
        return write_shards(
            output.staging, tensors, formats, f"Converting to {scheme.name}", threads
        )


def _small_files(source: Source) -> dict[str, bytes]:
    files = shareable.small_files(source.folder)
    files["config.json"] = shareable.as_json(shareable.config(source))
    if shapes := source.folder.tensor_shapes():
        files[SHAPES] = json.dumps(dict(shapes)).encode()
    return files


def _chat_files(
    output: OutputFolder | None, source: Source, scheme: Scheme, chat: ChatConfig
) -> dict[str, bytes]:
    """The chat config and, if needed, its template file.

    Flags take precedence over what the output has saved already, and that over the source's.
    """
    folder, files = source.folder, {}
    saved: JsonObject
    if output and output.existing and not output.overwrite and output.folder.has_file(CHAT_CONFIG):
        saved = dict(output.folder.settings(CHAT_CONFIG).values)
    else:
        inherited = folder.settings(CHAT_CONFIG).values.get("conv_template")
        if isinstance(inherited, str) and not uses_saved_template(source):
            inherited = None  # MLC's name was only a fallback, but here it would be a choice.
        saved = {"conv_template": inherited} | dict(folder.saved_options().values)
        saved = shareable.without_paths(saved)
        if saved["conv_template"] == TEMPLATE:
            files[TEMPLATE] = folder.read_bytes(TEMPLATE)
    if chat.conv_template is not None:
        saved["conv_template"], files = chat.conv_template, {}
        if os.path.isfile(file := user_path(chat.conv_template)):
            saved["conv_template"], files = TEMPLATE, {TEMPLATE: read_whole(file)}
            if output and output.would_lose_edits(TEMPLATE, files[TEMPLATE]):
                raise RequestError(
                    f"{output.path / TEMPLATE} has been edited, and {file} would replace it. "
                    "Move it away first, or add --overwrite."
                )
    if any(chat.options.get(name) for name in _WINDOWS):  # A model has one kind of window.
        saved = {key: value for key, value in saved.items() if key not in _WINDOWS}
    values = {"model_type": source.model_type, "quantization": scheme.name} | saved
    values.update(chat.options)
    values = {k: v for k, v in values.items() if v is not None or k not in chat.options}
    return files | {CHAT_CONFIG: shareable.as_json(values)}
