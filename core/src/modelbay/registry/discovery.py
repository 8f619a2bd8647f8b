"""Finds the installed plugins from their distributions' metadata, without importing them."""

import functools
import importlib.util
import json
import re
import shlex
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

import attrs

from modelbay import cache
from modelbay.errors import PluginError
from modelbay.json_types import JsonObject

GROUP = "modelbay.architectures"
GGUF_GROUP = "modelbay.gguf"
"""Each entry point maps a GGUF architecture to a model type. One named like `acme+expert_count`
applies only to files that set that key, and takes precedence over the plain name."""
HEAD_GROUP = "modelbay.heads"
"""Each entry point is a speculative mode with a draft head. One named like `mtp.acme` is for the
head that is stored inside checkpoints of the model type `acme`."""
HEAD = "head:"
"""The prefix that lets a draft head's name be used in place of a model type."""


@attrs.frozen
class PluginInfo:
    """An installed plugin, as its metadata describes it."""

    name: str
    version: str
    modules: dict[str, str]
    """For each model type that it claims, the module with the hooks."""
    requirements: list[str]
    gguf: dict[str, str] = attrs.field(factory=dict)
    heads: dict[str, str] = attrs.field(factory=dict)

    @property
    def claims(self) -> dict[str, str]:
        """The hook module for each of its model types and draft heads."""
        return self.modules | {HEAD + name: module for name, module in self.heads.items()}

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def is_named(self, name: str) -> bool:
        return self.name in (_normalized(name), f"modelbay-{_normalized(name)}")

    def incompatibility(self) -> str | None:
        """Why this plugin does not accept the installed core, if it does not."""
        from packaging.requirements import InvalidRequirement, Requirement

        core = metadata.version("modelbay")
        for text in self.requirements:
            try:
                needs = Requirement(text)
            except InvalidRequirement:
                continue
            applies = needs.marker is None or needs.marker.evaluate({"extra": ""})
            ours = applies and _normalized(needs.name) == "modelbay"
            if ours and not needs.specifier.contains(core, prereleases=True):
                return (
                    f"The plugin {self} needs modelbay{needs.specifier}, but this is modelbay "
                    f"{core}. Upgrade whichever of the two is older."
                )
        return None

    def places(self) -> list[Path]:
        """The folders or files of the plugin's source, found without importing it."""
        places: list[Path] = []
        for package in sorted({module.split(".")[0] for module in self.claims.values()}):
            if spec := importlib.util.find_spec(package):
                places += map(Path, spec.submodule_search_locations or [spec.origin or ""])
        return places

    def code_digest(self) -> str:
        return cache.key_of(str(self), self.claims, cache.code_digest(*self.places()))


def installed_plugins() -> list[PluginInfo]:
    found: dict[str, PluginInfo] = {}
    for distribution in metadata.distributions():
        try:
            entries = distribution.entry_points
            modules, gguf, heads = (
                {entry.name: entry.value for entry in entries.select(group=group)}
                for group in (GROUP, GGUF_GROUP, HEAD_GROUP)
            )
            if modules or heads:
                name, needs = _normalized(distribution.name), distribution.requires or []
                plugin = PluginInfo(name, distribution.version, modules, needs, gguf, heads)
                found.setdefault(name, plugin)
        except Exception:  # Another package's damaged metadata must not hide the plugins.
            continue
    return sorted(found.values(), key=lambda plugin: plugin.name)


def find_plugin(model_type: str, choice: str | None = None, model: str = "MODEL") -> PluginInfo:
    """The one plugin that claims `model_type`, or the one named by `choice`. `model` is what the
    user called the checkpoint, for the advice if there is none."""
    plugins = installed_plugins()
    claims = [plugin for plugin in plugins if model_type in plugin.claims]
    if not claims:
        raise PluginError(_unclaimed(model_type, model))
    if choice is not None:
        for plugin in claims:
            if plugin.is_named(choice):
                return plugin
        raise PluginError(
            f"No plugin named {choice!r} runs the model type {model_type!r}. "
            f"Choose from: {', '.join(plugin.name for plugin in claims)}."
        )
    if len(claims) > 1:
        raise PluginError(conflict(model_type, claims))
    return claims[0]


def conflict(model_type: str, claims: list[PluginInfo]) -> str:
    return (
        f"The plugins {' and '.join(map(str, claims))} each claim the model type {model_type!r}. "
        f"Choose one with --plugin {claims[0].name}, or uninstall the other."
    )


def gguf_model_type(architecture: str, keys: Collection[str]) -> str:
    """The model type of a GGUF file with this architecture and these keys.

    The project's own plugins are known from the catalogue, even if they are not installed.
    """
    claims = {name: kind for entry in _catalogue().values() for name, kind in entry["gguf"].items()}
    installed = {name: kind for plugin in installed_plugins() for name, kind in plugin.gguf.items()}
    claims |= installed
    for name in [*(f"{architecture}+{key}" for key in sorted(keys)), architecture]:
        if name in claims:
            return str(claims[name])
    known = ", ".join(sorted({name.partition("+")[0] for name in installed})) or "none"
    raise PluginError(
        f"No installed plugin reads the GGUF architecture {architecture!r:.80} (installed: "
        f"{known}). Install a plugin for it, or write one: see docs/plugins.md."
    )


def head_names() -> set[str]:
    """The names of the draft heads in the installed plugins and in the project's catalogue."""
    ours = (name for entry in _catalogue().values() for name in entry.get("heads", ()))
    return {*ours, *(name for plugin in installed_plugins() for name in plugin.heads)}


def catalogue() -> dict[str, list[str]]:
    """The project's own plugins and their model types, installed or not."""
    return {name: entry["types"] for name, entry in _catalogue().items()}


def _catalogue() -> dict[str, JsonObject]:
    return json.loads(Path(__file__).with_name("catalogue.json").read_bytes())


@functools.cache
def transformers_types() -> set[str]:
    """The model types that transformers knows.

    They are read from its source, since importing it imports torch, which takes seconds.
    """
    spec = importlib.util.find_spec("transformers")
    files = Path(spec.origin).parent.glob("models/auto/*.py") if spec and spec.origin else ()
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    return set(re.findall(r'\(\s*"([\w-]+)",\s*"\w+Config"', text))


def _unclaimed(model_type: str, model: str) -> str:
    """The error message for a model type that no installed plugin claims."""
    for name, entry in _catalogue().items():
        if model_type in [*entry["types"], *(HEAD + head for head in entry.get("heads", ()))]:
            kind = "draft head" if model_type.startswith(HEAD) else "model type"
            return (
                f"The {kind} {model_type.removeprefix(HEAD)!r} needs the plugin {name}, which is "
                "not installed. "
                "In a clone of the repository, and in the environment that holds modelbay, run: "
                f"pip install ./plugins/{name.removeprefix('modelbay-').replace('-', '_')}"
            )
    reference = (
        "transformers has a reference for it, against which a new plugin is checked"
        if model_type in transformers_types()
        else "transformers has no reference for it, so a new plugin must bring its own"
    )
    words = re.search(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", model_type.lower()[:80])
    command = shlex.join(
        ["modelbay", "plugin", "new", words[0] if words else "NAME", "--from", model]
    )
    return (
        f"No installed plugin runs the model type {model_type!r:.80}. "
        f"{reference}. Install a plugin for it, or start one (see docs/plugins.md):\n  {command}"
    )


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
