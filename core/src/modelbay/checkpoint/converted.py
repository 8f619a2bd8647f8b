"""Reads a folder that `convert` wrote. Its format, in docs/converting.md, must stay readable."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
from packaging.version import InvalidVersion, Version

from modelbay.checkpoint.checksums import VOCABULARIES, CheckedFile, damaged, small_checksum
from modelbay.checkpoint.converted_arrays import EXPONENTS, ParameterEntry, with_exponents
from modelbay.checkpoint.folder import CHAT_CONFIG, Folder, SavedTemplate
from modelbay.checkpoint.rows import joined_rows
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError, RequestError
from modelbay.json_types import JsonObject
from modelbay.plugin import ModelConfig, Rule, Settings
from modelbay.plugin.mapping import find
from modelbay.quantization.formats import FORMATS, Format, RowRange
from modelbay.quantization.layout import Layout
from modelbay.quantization.schemes import Scheme
from modelbay.registry.discovery import installed_plugins
from modelbay.registry.family import Family

FORMAT_VERSION = 2
"""A folder that needs nothing of version 2 is written as version 1."""
MANIFEST = "modelbay.json"
SHAPES = "checkpoint-shapes.json"
TEMPLATE = "conv_template.jinja"
WEIGHT_FILE = re.compile(r"weights-\d{5}\.safetensors")
_SAMPLING = ("temperature", "top_p", "repetition_penalty")


class ConvertedFolder(Folder):
    takes_adapter = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.manifest = self.settings(MANIFEST)
        if (version := self.manifest.size("format_version")) > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, but this modelbay reads up to "
                f"{FORMAT_VERSION}. Upgrade modelbay, or convert the checkpoint again."
            )
        self._checksums = self.manifest.section("checksums")  # Optional in the format.
        self._checked: dict[str, CheckedFile] = {}

    def read_bytes(self, name: str, count: int | None = None) -> bytes:
        data = super().read_bytes(name, count)
        checked = count is None and name in VOCABULARIES and name in self._checksums
        if checked and small_checksum(data) != self._checksums.text(name):
            raise damaged(self.path / name)
        return data

    def settings(self, name: str) -> Settings:
        """As in MLC, sampling defaults in the chat config override generation_config.json."""
        settings = super().settings(name)
        if name != "generation_config.json":
            return settings
        chat = self.settings(CHAT_CONFIG)
        own = {key: chat.number(key) for key in _SAMPLING if key in chat}
        sampled: JsonObject = {}
        if own.keys() & {"temperature", "top_p"} and not settings.flag("do_sample", False):
            sampled = {"do_sample": True, "top_k": settings.values.get("top_k", 0)}
        return Settings({**settings.values, **own, **sampled}, name)

    def plugin_name(self) -> str | None:
        """The plugin that converted the folder, even if another now claims its model type."""
        name, model_type = self.manifest.section("plugin").text("name"), self.model_type()
        installed = any(p.name == name and model_type in p.modules for p in installed_plugins())
        return name if installed else None

    def saved_options(self) -> Settings:
        return self.settings(CHAT_CONFIG)

    def saved_template(self) -> SavedTemplate | None:
        saved = super().saved_template()
        if saved is None or saved.name is None:  # An inline one came from a folder of MLC's.
            return saved
        if saved.name == TEMPLATE:
            return SavedTemplate(jinja=self.read_text(TEMPLATE), is_fallback=False)
        return SavedTemplate(name=saved.name, is_fallback=False)

    def rules(self, family: Family, config: ModelConfig) -> Sequence[Rule]:
        """The plugin's migrations from the parameter names that it used at conversion."""
        plugin = self.manifest.section("plugin")
        if plugin.text("name") != family.plugin.name:
            return ()
        try:
            version = Version(plugin.text("version"))
        except InvalidVersion as error:
            raise plugin.error("version", "that is no version") from error
        return family.migrate_parameters(config, (*version.release, 0, 0)[:3])

    def mismatch_advice(self, family: Family) -> str:
        plugin = self.manifest.section("plugin")
        return (
            f"\nThe folder was converted with the plugin {plugin.text('name')} "
            f"{plugin.text('version')}, and {family.plugin} is installed. To convert the original "
            f"again:\n  modelbay convert CHECKPOINT -q {self.manifest.text('quantization')} "
            "-o NEW_FOLDER"
        )

    @property
    def has_weights(self) -> bool:
        """False for a folder in which only `gen_config` has run."""
        return bool(self.manifest.section("parameters").values)

    def stored_scheme(self) -> Scheme:
        formats = self.manifest.section("formats")
        exceptions, mixed, known = (
            formats.section("exceptions"),
            formats.section("mixed"),
            self._formats,
        )
        layout = Layout(
            body=_format(formats, "body", known),
            embeddings=_format(formats, "edges", known),
            cache_dtype=formats.choice("cache", ("float16", "float32")),
            float8_arithmetic=formats.flag("float8_arithmetic", False),
            exceptions={name: _format(exceptions, name, known) for name in exceptions.values},
            reordered=_names(formats, "reordered"),
            mixed={name: _ranges(mixed, name, known) for name in mixed.values},
        )
        return Scheme(self.manifest.text("quantization"), layout)

    def keeps_quantization(self, asked: str | None) -> bool:
        if asked not in (None, stored := self.manifest.text("quantization")):
            raise RequestError(
                f"{self.path} holds {stored}, not {asked}. Leave the quantization out, or convert "
                f"the original again:\n  modelbay convert CHECKPOINT -q {asked} -o NEW_FOLDER"
            )
        return True

    def entries(self) -> dict[str, ParameterEntry]:
        listed, reordered = (
            self.manifest.section("parameters"),
            self.stored_scheme().layout.reordered,
        )
        return {
            name: _entry(name, listed.section(name), name in reordered, self._formats)
            for name in listed.values
        }

    def weight_files(self) -> list[str]:
        listed = self.manifest.section("parameters")
        return sorted({_file(listed.section(name)) for name in listed.values})

    def tensors(self) -> dict[str, StoredTensor]:
        if not self.has_weights:
            raise CheckpointError(
                f"{self.path} has a config but no weights. Add them:\n  modelbay convert_weight "
                f"CHECKPOINT -q {self.manifest.text('quantization')} -o {self.path}"
            )
        for name in self.weight_files():
            self.read_bytes(name, 64)  # Explains a missing file or a pointer to one.
        entries = self.entries()
        tensors = {name: self._open(entry) for name, entry in entries.items()}
        for name in [name for name in tensors if name + EXPONENTS in tensors]:
            tensors[name] = with_exponents(tensors[name], tensors.pop(name + EXPONENTS), self.path)
        for name, ranges in self.stored_scheme().layout.mixed.items():
            names, sizes = [f"{name}.{n}" for n in range(len(ranges))], [r.rows for r in ranges]
            if not _are_parts([entries.get(each) for each in names], ranges):
                raise self.manifest.error(
                    "parameters", f"the parts of {name} do not fit its ranges"
                )
            tensors[name] = joined_rows(name, sizes, [tensors.pop(each) for each in names])
        return tensors

    @functools.cached_property
    def _formats(self) -> dict[str, Format]:
        """The weight formats by name: the core's, and those that the manifest describes."""
        described, known = self.manifest.section("formats").section("descriptors"), dict(FORMATS)
        for name in described.values:
            try:
                fields = {"name": name, "floats": False, "rounding": None}
                format = Format(**described.section(name).values, **fields)  # type: ignore[arg-type]
            except (TypeError, ValueError, OverflowError) as error:
                raise described.error(name, f"{error!s:.200}") from error
            if known.setdefault(name, format) != format:
                raise described.error(name, "that is the name of another format")
        return known

    def _open(self, entry: ParameterEntry) -> StoredTensor:
        if entry.file not in self._checksums:
            return entry.open(self.path)
        file = CheckedFile(self.path / entry.file, self._checksums.text(entry.file))
        return self._checked.setdefault(entry.file, file).checked(entry.open(self.path))

    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes in the original checkpoint, which a plugin may read sizes from."""
        shapes = self.settings(SHAPES)
        return {name: tuple(map(int, shapes.numbers(name))) for name in shapes.values}

    def lacks(self, pattern: str) -> bool:
        """Whether no stored parameter matches. Conversion may have left out some tensors."""
        names = self.manifest.section("parameters").values
        return bool(names) and not any(find(pattern, name) for name in names)

    def weights_stamp(self) -> list[object]:
        return [*super().weights_stamp(), self.manifest.values.get("parameters")]


def manifest_of(
    scheme: Scheme, plugin: str, version: str, model_type: str, entries: list[ParameterEntry]
) -> JsonObject:
    """The contents of modelbay.json, apart from its `origin` and `checksums`."""
    layout = scheme.layout
    used = [layout.body, layout.embeddings, *layout.exceptions.values()]
    used += [entry.format for entry in entries]
    used += [each.format for ranges in layout.mixed.values() for each in ranges]
    additions = {
        "descriptors": {f.name: _descriptor(f) for f in used if f.name not in FORMATS},
        "mixed": {
            name: [{"rows": each.rows, "format": each.format.name} for each in ranges]
            for name, ranges in layout.mixed.items()
        },
    }
    additions = {key: value for key, value in additions.items() if value}
    return {
        "format_version": 2 if additions or any(e.name.endswith(EXPONENTS) for e in entries) else 1,
        "model_type": model_type,
        "plugin": {"name": plugin, "version": version},
        "quantization": scheme.name,
        "formats": {
            "body": layout.body.name,
            "edges": layout.embeddings.name,
            "cache": layout.cache_dtype,
            "float8_arithmetic": layout.float8_arithmetic,
            "exceptions": {name: format.name for name, format in layout.exceptions.items()},
            "reordered": list(layout.reordered),
            **additions,
        },
        "parameters": {
            entry.name: {"file": entry.file, "shape": [*entry.shape], "format": entry.format.name}
            | ({"group": entry.group} if entry.format.has_codes else {})
            for entry in entries
        },
    }


def _descriptor(format: Format) -> JsonObject:
    left_out = ("name", "floats", "rounding")
    return attrs.asdict(format, filter=lambda field, _: field.name not in left_out)


def _entry(
    name: str, listed: Settings, reordered: bool, known: Mapping[str, Format]
) -> ParameterEntry:
    shape, format = tuple(map(int, listed.numbers("shape"))), _format(listed, "format", known)
    if min(shape, default=1) < 1 or (format.has_codes and len(shape) != 2):
        raise listed.error("shape", "that is not the shape of such a parameter")
    group = listed.size("group") if format.has_codes else 0
    merged = not format.block and (group % format.group == 0 or group == shape[-1])
    if format.has_codes and group != format.group and not merged:
        raise listed.error("group", f"{format} does not come in such groups")
    return ParameterEntry(name, _file(listed), shape, format, group, reordered)


def _ranges(mixed: Settings, name: str, known: Mapping[str, Format]) -> tuple[RowRange, ...]:
    listed = mixed.values[name]
    if not isinstance(listed, list) or len(listed) < 2 or any(type(r) is not dict for r in listed):
        raise mixed.error(name, "it must be a list of two or more ranges")
    ranges = (Settings(each, mixed.source) for each in listed)
    return tuple(RowRange(each.size("rows"), _format(each, "format", known)) for each in ranges)


def _are_parts(entries: Sequence[ParameterEntry | None], ranges: Sequence[RowRange]) -> bool:
    """Whether the entries are the parts of one mixed-format matrix.

    Each must have its range's format, and all must repeat their range's rows equally often.
    """
    shapes = set()
    for entry, (rows, format) in zip(entries, ((r.rows, r.format) for r in ranges), strict=True):
        if not entry or entry.format != format or entry.reordered or len(entry.shape) != 2:
            return False
        shapes.add((*divmod(entry.shape[0], rows), entry.shape[1]))
    return len(shapes) == 1 and shapes.pop()[1] == 0


def _file(listed: Settings) -> str:
    if not WEIGHT_FILE.fullmatch(name := listed.text("file")):
        raise listed.error("file", "it must be a name like weights-00001.safetensors")
    return name


def _format(settings: Settings, key: str, known: Mapping[str, Format]) -> Format:
    return known[settings.choice(key, list(known))]


def _names(settings: Settings, key: str) -> tuple[str, ...]:
    names = settings.values.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.error(key, "it must be a list of names")
    return tuple(names)
