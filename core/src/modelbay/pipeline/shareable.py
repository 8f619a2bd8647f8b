"""What a converted folder takes from its checkpoint: nothing private, since it may be shared."""

import contextlib
import json
import re
import stat
from collections.abc import Iterator, Mapping
from typing import Any

from modelbay.checkpoint.converted import TEMPLATE
from modelbay.checkpoint.folder import CHAT_CONFIG, SMALL_FILES, WEIGHT_FILES, Folder
from modelbay.checkpoint.links import refuse_outside_link
from modelbay.errors import CheckpointError, ModelbayError
from modelbay.pipeline.source import Source

CONFIG, GENERATION = "config.json", "generation_config.json"
ACCESS_TOKEN = re.compile(r"\b(hf|api_org)_[A-Za-z0-9]{34}\b")
_PATH_KEY = re.compile(r"(.*_)?(path|file|dir|folder)s?")
_TEXT_KEY = re.compile(r".*(tokens?|tokens_decoder|template|stop_strings|stop_str)")
_PATH = re.compile(r"(/[^/\s]+/|~\w*/|\.\.?/|[A-Za-z]:[\\/]|\\\\\w|file://)")


def small_files(folder: Folder) -> dict[str, bytes]:
    """The tokenizer, the template and the settings. `config` gives the one that is left out."""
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
    if listed := folder.token_list():  # It is known by its content, so one name does for all.
        refuse_outside_link(folder.owner_of(listed).path, listed)
        files["vocab.txt"] = folder.read_bytes(listed)
    # MLC's folders have these in their chat config. Ours pass on their chat config itself.
    if not folder.saved_options().values and (generation := folder.settings(GENERATION).values):
        files[GENERATION] = as_json(without_paths(generation))
    return files


def config(source: Source) -> dict[str, Any]:
    """Without local paths. If the plugin goes by the model's name, the word that it needs stays."""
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


def unquantized(values: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest says how the weights are stored, so the config no longer does."""
    return {key: value for key, value in values.items() if not key.startswith("quantization")}


def without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Trainers leave paths in `_name_or_path`, `tokenizer_file` and keys of their own.

    Some also save their access token to the hub, as `token` or `use_auth_token`. That goes too.
    """
    return {
        key: value if _TEXT_KEY.fullmatch(key) else _cleaned(value)
        for key, value in values.items()
        if (_TEXT_KEY.fullmatch(key) or not _is_path(key, value))
        and not (isinstance(value, str) and ACCESS_TOKEN.fullmatch(value))
    }


def check_links(folder: Folder) -> None:
    """Of the files that `small_files` does not cover."""
    weights = folder.weight_files() if folder.weights_are_here() else []
    for name in (CONFIG, CHAT_CONFIG, TEMPLATE, *weights):
        refuse_outside_link(folder.owner_of(name).path, name)


def readers(folder: Folder) -> int:
    """A mask for the mode of a copy of these weights, which lets in nobody whom they keep out."""
    if folder.is_private is not None:
        return 0o700 if folder.is_private else 0o777
    files = folder.weight_files()
    entered = folder.owner_of(files[0]).path.stat().st_mode
    modes = [folder.path_of(name).stat().st_mode for name in files]
    group = entered & stat.S_IXGRP and all(mode & stat.S_IRGRP for mode in modes)
    others = entered & stat.S_IXOTH and all(mode & stat.S_IROTH for mode in modes)
    return 0o700 | (0o070 if group else 0) | (0o007 if others else 0)


def as_json(values: Any) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


def _is_path(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_path(key, each) for each in value)
    return isinstance(value, str) and bool(_PATH_KEY.fullmatch(key) or _PATH.match(value))


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cleaned(each) for each in value]
    return without_paths(value) if isinstance(value, dict) else value


def _parts(path: str) -> Iterator[str]:
    """Its words, then pairs of neighbouring words, each from the end."""
    yield from reversed(re.findall(r"[^\W_]+", path))
    yield from reversed(re.findall(r"(?<![^\W_])(?=([^\W_]+[-_.][^\W_]+))", path))


def _parsed(source: Source, values: Mapping[str, Any]) -> object:
    return source.folder.with_config(values).parse_config(source.family)
