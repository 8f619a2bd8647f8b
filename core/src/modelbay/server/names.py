"""The ids and aliases by which clients name a model, and the hiding of local paths from them."""

import collections
import hashlib
import os
import re
import sys
from collections.abc import Sequence

import attrs

from modelbay import cache
from modelbay.checkpoint.hub.names import hub_id
from modelbay.checkpoint.hub.store import hub_cache
from modelbay.errors import RequestError
from modelbay.paths import user_path
from modelbay.server.settings import ServedModel

FILE_OPTIONS = (
    "conv_template",
    "dataset",
    "draft_model",
    "draft_model_lib",
    "model_lib",
    "original_config",
)
"""The engine options whose value may be a path."""


def local_path(source: str) -> str | None:
    """The absolute path of a model's folder or file; `None` for a hub id. Links are not resolved,
    so that a link such as `current` keeps its name when it is pointed elsewhere."""
    path = os.path.abspath(user_path(source))
    if not os.path.exists(path) and hub_id(source):
        return None
    return os.path.dirname(path) if path.endswith(".json") and os.path.isfile(path) else path


def name_models(models: Sequence[ServedModel], served_names: Sequence[str]) -> list[ServedModel]:
    """`models` with their ids and aliases. Each of `served_names` is `NAME`, for the first model,
    or `NAME=MODEL`. A model's first name is its id."""
    places = [local_path(model.source) or hub_id(model.source) for model in models]
    for model, place in zip(models, places, strict=True):
        if places.count(place) > 1:
            raise RequestError(f"{model.source} is given twice. Once serves it on every route.")
    chosen = _chosen_names(models, served_names)
    defaults = [_default_name(model.source) for model in models]
    unnamed = [name for name, own in zip(defaults, chosen, strict=True) if not own]
    named = []
    for model, place, name, own in zip(models, places, defaults, chosen, strict=True):
        if unnamed.count(name) > 1:
            name += _suffix(str(place))
        name = own[0] if own else name
        aliases = frozenset({*own, model.source, str(place)} - {name})
        named.append(attrs.evolve(model, name=name, aliases=aliases))
    uses = collections.Counter(name for m in named for name in (m.name, *m.aliases, *m.adapters))
    if shared := [name for name, count in uses.items() if count > 1]:
        raise RequestError(
            f"Two models would answer to the name {shared[0]}. Give each its own with "
            "--served-model-name NAME=MODEL, or --lora-modules NAME=PATH."
        )
    return named


def name_cached(cached: Sequence[ServedModel], given: Sequence[ServedModel]) -> list[ServedModel]:
    """The `cached` models with their ids, leaving out any that is among the `given` ones."""
    taken = {name for model in given for name in model.names}
    places = {local_path(model.source) or hub_id(model.source) for model in given}
    others = [model for model in cached if model.source not in places]
    defaults = [_default_name(model.source) for model in others]
    uses = collections.Counter([*defaults, *taken])
    named = []
    for model, name in zip(others, defaults, strict=True):
        name += _suffix(model.source) if uses[name] > 1 else ""
        named.append(attrs.evolve(model, name=name, aliases=frozenset({model.source} - {name})))
    return named


def _suffix(place: str) -> str:
    """Tells apart models of one name. It is a hash of the path, so reordering cannot swap ids."""
    return "-" + hashlib.sha256(os.fsencode(place)).hexdigest()[:6]


def _default_name(source: str) -> str:
    if (path := local_path(source)) is None:
        return source
    name = re.sub(r"(?i)(-00001-of-\d{5})?\.gguf$", "", os.path.basename(path))
    return os.fsencode(name).decode(errors="replace") or "model"


def _chosen_names(models: Sequence[ServedModel], served_names: Sequence[str]) -> list[list[str]]:
    chosen: dict[str, list[str]] = {model.source: [] for model in models}
    for text in served_names:
        name, equals, source = text.partition("=")
        if not name.strip() or not name.isprintable():
            raise RequestError(f"--served-model-name needs a printable name, but got {text!r}.")
        if not models:
            raise RequestError("--served-model-name needs a MODEL to name.")
        if equals and source not in chosen:
            raise RequestError(
                f"--served-model-name {text}: {source} is not served. After the '=', write one "
                f"of: {', '.join(chosen)}."
            )
        chosen[source if equals else models[0].source].append(name)
    return list(chosen.values())


def hide_paths(message: str, model: ServedModel) -> str:
    """Replace the model's path in `message` by its id, and other known paths by labels."""
    shown = {str(cache.home()): "MODELBAY_HOME", sys.prefix: "the Python environment"}
    shown[str(hub_cache())] = "HF_HUB_CACHE"
    files = [str(given) for option in FILE_OPTIONS if (given := model.options.get(option))]
    for given in (*files, model.source):
        if path := local_path(given):
            name = model.name if given == model.source else os.path.basename(path)
            shown |= dict.fromkeys((given, path, os.path.realpath(path)), name)
    for name, given in model.adapters.items():
        if path := local_path(given):
            shown |= dict.fromkeys((given, path, os.path.realpath(path)), name)
    paths = sorted((path for path in shown if os.sep in path.strip(os.sep)), key=len, reverse=True)
    if not paths:
        return message
    pattern = rf"(?<![\w.])(?:{'|'.join(map(re.escape, paths))})(?![\w-])"
    return re.sub(pattern, lambda match: shown[match[0]], message)
