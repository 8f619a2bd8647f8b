"""The file that says what to deliver. It has the keys of MLC-LLM's, and a few more."""

import collections
import json
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import attrs

from modelbay import cache
from modelbay.checkpoint.files import decode_text, parse_object
from modelbay.checkpoint.hub.names import HubName
from modelbay.errors import CheckpointError, RequestError
from modelbay.fields import Fields
from modelbay.loading.saved import SAVED
from modelbay.paths import user_path
from modelbay.quantization.schemes import SCHEMES
from modelbay.shipping.delivery.hub import is_repository

DEFAULT_DESTINATION = "{username}/{model_id}-{quantization}-modelbay"
_PATH_START = re.compile(r"\.\.?([/\\]|$)|[/\\~]|[A-Za-z]:[/\\]")
_PLACEHOLDER = re.compile(r"\{(username|model_id|quantization)\}")

Overrides = dict[str, dict[str, int]]
"""The options to save, by quantization."""


@attrs.frozen(kw_only=True)
class Model:
    """What `Source.open` takes. Paths are absolute, and hub ids start with `HF://`."""

    name: str
    plugin: str | None
    original_config: str | None


@attrs.frozen(kw_only=True)
class Delivery:
    """One model in one quantization."""

    model: Model
    model_id: str
    quantization: str
    destination: Path | str
    """A folder, or the id of a repository."""
    private: bool | None
    """`None` if the spec does not say."""
    conv_template: str | None
    overrides: Mapping[str, int]
    dataset: str | None
    base_model: str | None
    config_only: bool

    def __str__(self) -> str:
        return f"{self.model_id} in {self.quantization}"


@attrs.frozen(kw_only=True)
class _Defaults:
    folder: Path
    """The spec's folder, from which relative paths start."""
    destination: str
    quantizations: list[str]
    overrides: Overrides
    private: bool | None
    username: Callable[[], str]


def read_spec(file: Path, username: Callable[[], str]) -> list[Delivery]:
    """`username` is called only if a destination needs it."""
    spec = _fields_of(file)
    try:
        defaults = _Defaults(
            folder=file.absolute().parent,
            destination=_text(spec, "default_destination") or DEFAULT_DESTINATION,
            quantizations=_quantizations(spec, "default_quantization"),
            overrides=_overrides(spec, "default_overrides"),
            private=_private(spec, "default_private", None),
            username=username,
        )
        tasks = spec.sections("tasks")
        _finish(spec)
        if not tasks:
            raise spec.error("tasks", 'must list the models, each as {"model": "org/name"}')
        deliveries = [each for task in tasks for each in _read_task(task, defaults)]
        used = [each.quantization for each in deliveries]
        _check_used(spec.section("default_overrides"), defaults.overrides, used)
        _check_destinations(deliveries)
    except RequestError as error:
        raise RequestError(f"{file}: {error}") from error
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{file} has the path {error.object!a:.200}, which {sys.getfilesystemencoding()} "
            "cannot spell. Set PYTHONUTF8=1, or use a UTF-8 locale."
        ) from error
    return deliveries


def _fields_of(file: Path) -> Fields:
    def refuse_repeats(pairs: list[tuple[str, object]]) -> None:
        for key, count in collections.Counter(key for key, _ in pairs).items():
            if count > 1:
                raise RequestError(
                    f"{file} has the key {key!r:.100} twice in one object. Keep one."
                )

    try:
        text = decode_text(file.read_bytes(), file)
    except OSError as error:
        raise RequestError(
            f"Cannot read the spec {file}: {error.strerror}. Give a JSON file that lists the tasks."
        ) from error
    try:
        values = parse_object(text, file)
    except CheckpointError as error:
        if not isinstance(fault := error.__cause__, json.JSONDecodeError):
            raise
        raise RequestError(
            f"{file} is not valid JSON ({fault}). Correct it: JSON has no comments, and no comma "
            "before a closing bracket."
        ) from error
    json.loads(text, object_pairs_hook=refuse_repeats)
    return Fields(values)


def _read_task(task: Fields, defaults: _Defaults) -> list[Delivery]:
    name, model_id = _text(task, "model"), _text(task, "model_id")
    plugin, original = _text(task, "plugin"), _text(task, "original_config")
    template, dataset = _text(task, "conv_template"), _text(task, "dataset")
    destination = _text(task, "destination") or defaults.destination
    quantizations = [*defaults.quantizations, *_quantizations(task, "quantization")]
    overrides, base_model = _overrides(task, "overrides"), _text(task, "base_model")
    private, config_only = _private(task, "private", defaults.private), task.flag("gen_config_only")
    _finish(task)

    if name is None:
        raise task.error("model", "must be given: a hub id, a folder or a GGUF file")
    if not quantizations:
        raise task.error("quantization", 'must be given, such as ["q8"], or default_quantization')
    _check_used(task.section("overrides"), overrides, quantizations)
    if base_model and not is_repository(base_model := cache.without_hub_prefix(base_model)):
        raise task.error("base_model", "must be a hub id such as org/name")
    folder = defaults.folder
    model = Model(
        name=_locate(name, folder),
        plugin=plugin,
        original_config=original and _locate(original, folder),
    )
    # Systems spell an accent in two ways, and both must lead to the same destination.
    model_id = unicodedata.normalize("NFC", model_id or _default_id(model.name))
    if not re.fullmatch(r"[^/\\{}]*[^/\\{}.][^/\\{}]*", model_id):
        raise task.error("model_id", "must be a name without slashes or braces")
    if template and os.path.isfile(file := folder / user_path(template)):
        template = str(file)
    return [
        Delivery(
            model=model,
            model_id=model_id,
            quantization=quantization,
            destination=_destination(destination, model_id, quantization, defaults),
            private=private,
            conv_template=template,
            overrides=(defaults.overrides | overrides).get(quantization, {}),
            dataset=dataset and str(folder / user_path(dataset)),
            base_model=base_model,
            config_only=config_only,
        )
        for quantization in dict.fromkeys(quantizations)
    ]


def _ignore_comments(fields: Fields) -> None:
    """JSON has no comments, so people write them as keys."""
    fields.ignore(*(key for key in fields.unread() if key.startswith(("_", "$", "//"))))


def _finish(fields: Fields) -> None:
    _ignore_comments(fields)
    fields.finish()


def _text(fields: Fields, key: str) -> str | None:
    if (text := fields.text(key)) is None:
        return None
    if not text.strip() or re.search(r"[\x00-\x1f]", text.strip()):
        raise fields.error(key, "must be one line of text, or be left out")
    return str(text).strip()


def _private(fields: Fields, key: str, default: bool | None) -> bool | None:
    return default if fields.get(key) is None else fields.flag(key)


def _quantizations(fields: Fields, key: str) -> list[str]:
    given = fields.get(key, [])
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) and re.fullmatch(r"\w[\w.+-]*", name) for name in names):
        raise fields.error(key, 'must be a name or a list of names, such as ["q4", "q8"]')
    return names


def _overrides(fields: Fields, key: str) -> Overrides:
    section, overrides = fields.section(key), {}
    _ignore_comments(section)
    for quantization in section.unread():
        if quantization in SAVED:
            raise section.error(quantization, 'must stand under a quantization, as in {"q8": {…}}')
        options = section.section(quantization)
        values = {name: _integer(options, name) for name in SAVED}
        _finish(options)
        overrides[quantization] = {k: value for k, value in values.items() if value is not None}
    return overrides


def _integer(fields: Fields, key: str) -> int | None:
    """MLC-LLM takes "512" and 512.0 too."""
    if whole := re.fullmatch(r"(-1|[0-9]{1,18})(\.0)?", str(fields.get(key))):
        return int(whole[1])
    return fields.integer(key, None, -1)


def _check_used(section: Fields, overrides: Overrides, quantizations: Sequence[str]) -> None:
    """Refuse overrides for a misspelt quantization. A known one that is unused is allowed."""
    if unknown := overrides.keys() - {*quantizations, *SCHEMES}:
        raise RequestError(
            f"{section.place} names {min(unknown)!r:.100}, which is no quantization that is "
            f"delivered. Use one of {', '.join(dict.fromkeys(quantizations))}."
        )


def _locate(name: str, folder: Path) -> str:
    """An absolute path, or a hub id with `HF://`, which keeps it from being taken for a path."""
    if os.path.exists(path := folder / user_path(name)) or not (on_hub := HubName.parse(name)):
        return os.path.abspath(path)
    return f"HF://{on_hub}"


def _default_id(model: str) -> str:
    if on_hub := HubName.parse(model):
        return on_hub.repository.rpartition("/")[2]
    path = Path(model)
    return path.parent.name if path.suffix == ".json" else path.name.removesuffix(".gguf")


def _destination(pattern: str, model_id: str, quantization: str, defaults: _Defaults) -> Path | str:
    if re.search("[{}]", _PLACEHOLDER.sub("", pattern)):
        raise RequestError(
            f"The destination {pattern} has an unknown placeholder. Use {{username}}, "
            "{model_id} and {quantization}."
        )
    known = {"model_id": model_id, "quantization": quantization}
    name = _PLACEHOLDER.sub(lambda found: known.get(found[1]) or defaults.username(), pattern)
    if _PATH_START.match(pattern):
        return Path(os.path.abspath(defaults.folder / user_path(name.replace("\\", os.sep))))
    if not is_repository(repository := cache.without_hub_prefix(name)):
        raise RequestError(
            f"The destination {name} is not the id of a repository, such as org/name. For a "
            "folder, start it with ./"
        )
    surely_on_hub = repository != name.rstrip("/") or pattern.startswith("{username}")
    if not surely_on_hub and os.path.isdir(defaults.folder / repository.partition("/")[0]):
        raise RequestError(
            f"The destination {name} could be a folder or a repository. Start it with ./ for "
            "the one, or with HF:// for the other."
        )
    return repository


def _check_destinations(deliveries: Sequence[Delivery]) -> None:
    sources = {_identity(_place_of(each.model)): each for each in deliveries}
    taken: dict[str, Delivery] = {}
    for delivery in deliveries:
        place = _identity(delivery.destination)
        if (first := taken.setdefault(place, delivery)) is not delivery:
            raise RequestError(
                f"{first} and {delivery} both go to {delivery.destination}. Give each its own "
                "destination, as {model_id} and {quantization} in it do."
            )
        if place in sources:
            raise RequestError(
                f"{delivery} would go to {delivery.destination}, which is the checkpoint of "
                f"{sources[place].model_id}. Give it another destination."
            )


def _place_of(model: Model) -> Path | str:
    if on_hub := HubName.parse(model.name):
        return on_hub.repository
    path = Path(model.name)
    return path.parent if path.suffix == ".json" else path


def _identity(place: Path | str) -> str:
    """A key for comparing places. The hub ignores case, and so do many file systems."""
    return (os.path.realpath(place) if isinstance(place, Path) else place).casefold()
