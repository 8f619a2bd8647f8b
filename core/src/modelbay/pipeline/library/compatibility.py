"""Whether a packaged library is compatible with a model and a device, from the manifests alone."""

import json
import shlex
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

import attrs

from modelbay import cache
from modelbay.errors import RequestError
from modelbay.imports import tvm_versions
from modelbay.json_types import JsonObject
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.source import Source
from modelbay.quantization.panels import Packing
from modelbay.quantization.schemes import Scheme
from modelbay.target import Target, cannot_run, describe

_CORE = Path(__file__).parents[2]
_RUNTIME_CODE = ("manifest", "quantization/panels.py", "quantization/records.py", "runtime")
"""The code that loads and runs a library. A package fits only the same code."""


def about_library(
    source: Source, scheme: Scheme, target: Target, options: Mapping[str, int]
) -> JsonObject:
    """The content of `library.json`. `options` are the defaults that `compile` was given."""
    return {
        "runtime": _runtime(),
        "plugin": str(source.family.plugin),
        "model_type": source.model_type,
        "architecture": _architecture(source),
        "quantization": scheme.name,
        "target": describe(target),
        "options": dict(options),
    }


def implied_quantization(package: Package, source: Source) -> str | None:
    """The library's quantization, unless the checkpoint has one of its own."""
    return None if source.folder.stored_scheme() else package.about.text("quantization")


def check_compatible(package: Package, source: Source, scheme: Scheme, target: Target) -> None:
    if differences := list(_differences(package, source, scheme, target)):
        raise _mismatch(package, source, scheme, differences)


def check_formats(package: Package, source: Source, scheme: Scheme) -> None:
    """Refuse a library that reads any matrix in another format than the weights have.

    This needs the weights, since a quantized checkpoint may leave any matrix unquantized.
    """
    manifest, layout = package.manifest, scheme.layout
    parameters = {parameter.names[0]: parameter for parameter in manifest.parameters}
    reordered = {weight.parameter for weight in manifest.weights if weight.layout == "order"}

    def form(packing: Packing, ordered: bool) -> str:
        return " and ".join(map(str, packing.formats)) + (" in activation order" if ordered else "")

    for weight in (each for each in manifest.weights if each.layout == "panels"):
        name = weight.parameter
        packing = layout.packing_of(parameters[name], weight.gated, weight.stack)
        theirs, ours = (Packing.of(weight), name in reordered), (packing, name in layout.reordered)
        if theirs != ours:
            difference = f"it reads {name} as {form(*theirs)}, but the weights hold {form(*ours)}"
            raise _mismatch(package, source, scheme, [difference])


def _differences(package: Package, source: Source, scheme: Scheme, target: Target) -> Iterator[str]:
    about = package.about
    if (theirs := about.text("runtime")) != _runtime():
        yield f"it was compiled for {theirs}, but this is {_runtime()}"
        return  # What else it says may be in another version's terms.
    if (theirs := about.text("model_type")) != source.model_type:
        yield f"its architecture is {theirs}, but the model's is {source.model_type}"
    elif (theirs := about.text("plugin")) != str(source.family.plugin):
        yield f"it was built by the plugin {theirs}, but {source.family.plugin} is installed"
    else:
        built, ours = about.section("architecture").values, _architecture(source)
        for key in [key for key in ours if built.get(key) != ours[key]][:3]:
            yield f"its {key} is {built.get(key)!s:.60}, but the model's is {ours[key]!s:.60}"
    if (theirs := about.text("quantization")) != scheme.name:
        yield f"it was compiled for {theirs}, but the weights are {scheme.name}"
    if reason := cannot_run(dict(about.section("target").values), target):
        yield reason


def _mismatch(
    package: Package, source: Source, scheme: Scheme, differences: list[str]
) -> RequestError:
    chosen = [] if source.folder.stored_scheme() else ["-q", scheme.name]
    command = shlex.join(["modelbay", "compile", source.name, *chosen, "-o", str(package.path)])
    return RequestError(
        f"The library {package.path} does not fit {source.name}: {'; '.join(differences)}.\n"
        f"Leave out --model-lib, or compile it again:\n  {command}"
    )


def _runtime() -> str:
    """The runtime's version, with a digest that tells apart checkouts of one version number."""
    build = cache.code_digest(*(_CORE / part for part in _RUNTIME_CODE))[:8]
    tvm = ", ".join(f"{name} {version}" for name, version in tvm_versions().items())
    return f"modelbay {metadata.version('modelbay')} (runtime {build}, {tvm})"


def _architecture(source: Source) -> JsonObject:
    """Each setting that shapes the library, with nested ones as `rope.theta`."""
    flat: JsonObject = {}
    for key, value in json.loads(json.dumps(attrs.asdict(source.config), default=repr)).items():
        nested = value.items() if isinstance(value, dict) else ()
        flat |= {f"{key}.{inner}": each for inner, each in nested} or {key: value}
    del flat["context_length"]
    return flat
