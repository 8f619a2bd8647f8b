"""Copies a checkpoint's small files for a converted folder, without paths or access tokens.

A converted folder may be shared, so it must hold nothing private.
"""

import contextlib
import json
import re
import stat
from collections.abc import Iterator, Mapping

from modelbay.checkpoint.converted import TEMPLATE
from modelbay.checkpoint.folder import CHAT_CONFIG, SMALL_FILES, WEIGHT_FILES, Folder
from modelbay.checkpoint.links import refuse_outside_link
from modelbay.errors import CheckpointError, ModelbayError
from modelbay.json_types import Json, JsonObject
from modelbay.pipeline.source import Source

CONFIG, GENERATION = "config.json", "generation_config.json"
ACCESS_TOKEN = re.compile(r"\b(hf|api_org)_[A-Za-z0-9]{34}\b")
_PATH_KEY = re.compile(r"(.*_)?(path|file|dir|folder)s?")
_TEXT_KEY = re.compile(r".*(tokens?|tokens_decoder|template|stop_strings|stop_str)")
_PATH = re.compile(r"(/[^/\s]+/|~\w*/|\.\.?/|[A-Za-z]:[\\/]|\\\\\w|file://)")


def small_files(folder: Folder) -> dict[str, bytes]:
    """The tokenizer, the template and the settings, except config.json, which `config` gives."""
    files = {}
    for name in sorted(SMALL_FILES - {CONFIG}):
        needless = name.endswith(".bin") and folder.has_file(name.replace(*WEIGHT_FILES[::-1]))
        if folder.has_file(name) and not needless:
            refuse_outside_link(folder.owner_of(name).path, name)
            files[name] = folder.read_bytes(name)
            if name.endswith("_config.json"):
                values = folder.settings(name).values
                if (kept := without_paths(values)) != values:
                    files[name] = as_json(kept)
    if listed := folder.token_list():  # Recognized by its content, so it can be renamed.
        refuse_outside_link(folder.owner_of(listed).path, listed)
        files["vocab.txt"] = folder.read_bytes(listed)
    # MLC keeps the sampling defaults in its chat config. Our own chat config is copied whole.
    if not folder.saved_options().values and (generation := folder.settings(GENERATION).values):
        files[GENERATION] = as_json(without_paths(generation))
    return files


def config(source: Source) -> JsonObject:
    """config.json without local paths.

    If the plugin depends on `_name_or_path`, the one or two words of it that matter are kept.
    """
    values = unquantized(source.folder.settings(CONFIG).values)
    bare, name = without_paths(values), str(values.get("_name_or_path", ""))
    if bare == values:
        return bare
    for each in (bare, *(bare | {"_name_or_path": part} for part in _parts(name))):
        with contextlib.suppress(ModelbayError):
            if _parsed(source, each) == _parsed(source, values):
                return each
    raise CheckpointError(
        f"The plugin {source.family.plugin.name} needs a local path in the config.json of "
        f"{source.name}, and a converted folder would disclose it. Run the checkpoint as it is."
    )


def unquantized(values: Mapping[str, Json]) -> JsonObject:
    """The config without its quantization keys, which the manifest replaces."""
    return {key: value for key, value in values.items() if not key.startswith("quantization")}


def without_paths(values: Mapping[str, Json]) -> JsonObject:
    """The settings without local paths and hub access tokens.

    Trainers leave paths in `_name_or_path`, `tokenizer_file` and keys of their own, and some save
    their access token as `token` or `use_auth_token`.
    """
    return {
        key: value if _TEXT_KEY.fullmatch(key) else _cleaned(value)
        for key, value in values.items()
        if (_TEXT_KEY.fullmatch(key) or not _is_path(key, value))
        and not (isinstance(value, str) and ACCESS_TOKEN.fullmatch(value))
    }


def check_links(folder: Folder) -> None:
    """Refuse links out of the folder, among the files that `small_files` does not check."""
    weights = folder.weight_files() if folder.weights_are_here() else []
    for name in (CONFIG, CHAT_CONFIG, TEMPLATE, *weights):
        refuse_outside_link(folder.owner_of(name).path, name)


def permission_mask(folder: Folder) -> int:
    """A mode mask that makes a copy of the weights no more widely readable than they are."""
    if folder.is_private is not None:
        return 0o700 if folder.is_private else 0o777
    files = folder.weight_files()
    entered = folder.owner_of(files[0]).path.stat().st_mode
    modes = [folder.path_of(name).stat().st_mode for name in files]
    group = entered & stat.S_IXGRP and all(mode & stat.S_IRGRP for mode in modes)
    others = entered & stat.S_IXOTH and all(mode & stat.S_IROTH for mode in modes)
    return 0o700 | (0o070 if group else 0) | (0o007 if others else 0)


def as_json(values: object) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


def _is_path(key: str, value: object) -> bool:
    if isinstance(value, list):
        return any(_is_path(key, each) for each in value)
    return isinstance(value, str) and bool(_PATH_KEY.fullmatch(key) or _PATH.match(value))


def _cleaned(value: Json) -> Json:
    if isinstance(value, list):
        return [_cleaned(each) for each in value]
    return without_paths(value) if isinstance(value, dict) else value


def _parts(path: str) -> Iterator[str]:
    """The words of a path, then pairs of neighbouring words, each starting from the end."""
    yield from reversed(re.findall(r"[^\W_]+", path))
    yield from reversed(re.findall(r"(?<![^\W_])(?=([^\W_]+[-_.][^\W_]+))", path))


def _parsed(source: Source, values: Mapping[str, Json]) -> object:
    return source.folder.with_config(values).parse_config(source.family)
