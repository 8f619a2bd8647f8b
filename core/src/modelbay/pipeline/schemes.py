"""Which quantizations a model has: the core's, its plugin's, and the one its weights came in."""

import contextlib
from collections.abc import Mapping

import attrs
import numpy as np

from modelbay.errors import CheckpointError, RequestError
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.plugin import Quantization, Role
from modelbay.plugin.mapping import find
from modelbay.plugin.quantization import Storage
from modelbay.progress import notice
from modelbay.quantization.checks import conformed
from modelbay.quantization.formats import (
    FORMATS,
    GROUP,
    INT4,
    INT8,
    Format,
    Quantized,
    RowRange,
    in_groups,
)
from modelbay.quantization.layout import Layout
from modelbay.quantization.rounding import round_nearest
from modelbay.quantization.schemes import SCHEMES, Scheme, default_scheme
from modelbay.registry.discovery import PluginInfo
from modelbay.registry.guard import fault, guarded

_HOOK = "quantizations"


def choose_scheme(source: Source, name: str | None) -> Scheme:
    """The scheme `name`, or else the stored or default one, with the plugin's map applied."""
    stored = source.folder.stored_scheme()
    if stored is not None and source.folder.keeps_quantization(name):
        return _with_map(source, stored, refusable=False)
    if name is None:
        name = default_of(source).name
        notice(f"Quantization: {name}, the default for this model; -q chooses another.")
    offered = _offered(source)
    if name not in offered:
        raise RequestError(f"There is no quantization {name!r}. {_choices(source)}")
    try:
        scheme = _with_map(source, offered[name])
    except CheckpointError as error:
        raise CheckpointError(f"{error}\n{_choices(source)}") from error
    if stored is not None and stored.layout.body.has_codes and scheme.layout.body.has_codes:
        notice(f"The weights are in {stored.name}; {name} rounds them again. Without -q they stay.")
    return scheme


def default_of(source: Source) -> Scheme:
    """The plugin's default quantization, or else the core's for a model of this size."""
    if (name := source.family.default_quantization(source.config)) is not None:
        if name not in (offered := _offered(source)):
            reason = f"there is no quantization {name!r}"
            raise fault(source.family.plugin, "default_quantization", reason)
        return offered[name]
    parameters = list_parameters(source)
    # A head that is tied has the role of the embedding, and a second name.
    has_head = any(
        each.role == Role.HEAD.value or (each.role == Role.EMBEDDING.value and each.names[1:])
        for each in parameters
    )
    size = sum(each.size for each in parameters)
    return default_scheme(size, generates=has_head and not source.is_bare)


def accepted_schemes(source: Source) -> dict[str, Scheme]:
    """The schemes that the plugin's `quantization_map` does not refuse."""
    accepted = {}
    for name, scheme in _offered(source).items():
        with contextlib.suppress(CheckpointError):
            accepted[name] = _with_map(source, scheme)
    return accepted


def weight_sizes(source: Source) -> dict[str, int]:
    """About how much memory the weights take in each quantization that the plugin accepts."""
    parameters = list_parameters(source)
    return {
        name: sum(map(scheme.layout.bytes_of, parameters))
        for name, scheme in accepted_schemes(source).items()
    }


def best_that_fits(sizes: Mapping[str, int], budget: float) -> str | None:
    """The most precise common quantization below `budget` bytes, by `weight_sizes`."""
    usual = ("q8", "q6", "q5", "q4_mixed")
    return next((name for name in usual if sizes.get(name, budget) < budget), None)


def _choices(source: Source) -> str:
    return f"The plugin {source.family.plugin.name} has {', '.join(accepted_schemes(source))}."


def _with_map(source: Source, scheme: Scheme, refusable: bool = True) -> Scheme:
    """Apply the plugin's `quantization_map`, and the scheme's mixture of formats, to its layout."""
    try:
        least = dict(source.family.quantization_map(source.config, scheme.name))
    except CheckpointError:
        if refusable:
            raise
        least = {}  # Weights that are already quantized run as they are.
    layout = attrs.evolve(scheme.layout, least=least)
    if scheme.mixture:
        layout = scheme.mixture.applied(layout, list_parameters(source))
    return attrs.evolve(scheme, layout=layout)


def _offered(source: Source) -> dict[str, Scheme]:
    """The core's schemes and the plugin's own, by name."""
    offered, plugin = dict(SCHEMES), source.family.plugin
    for own in source.family.quantizations(source.config):
        if own.name in offered:
            raise fault(plugin, _HOOK, f"the name {own.name} is taken; choose another")
        known = dict(FORMATS)
        for format in own.formats():
            if isinstance(format, Format) and known.setdefault(format.name, format) != format:
                raise fault(plugin, _HOOK, f"two formats are named {format}; choose another name")
        rounding = _PluginRounding(own, known, plugin, plugin.code_digest())
        offered[own.name] = Scheme(own.name, _layout(source, own), rounding)
    return offered


def _layout(source: Source, own: Quantization) -> Layout:
    def plain(format: Storage) -> Format:
        """The format without the plugin's rounding function, since a layout is pickled."""
        return FORMATS[format] if isinstance(format, str) else attrs.evolve(format, rounding=None)

    exceptions, mixed, unused = {}, {}, set(own.exceptions)
    for parameter in (each for each in list_parameters(source) if each.role) if unused else ():
        patterns = [p for p in own.exceptions if any(find(p, name) for name in parameter.names)]
        if not patterns:
            continue
        unused -= set(patterns)
        chosen, name, rows = own.exceptions[patterns[0]], parameter.names[0], parameter.shape[0]
        if isinstance(chosen, Format | str):
            exceptions[name] = plain(chosen)
            continue
        sizes = [size for size, _ in chosen]
        if not sizes or any(type(n) is not int or n < 1 for n in sizes) or rows % sum(sizes):
            cause = f"{own.name} has ranges of {sizes} rows for {name}, which has {rows}"
            raise fault(source.family.plugin, _HOOK, cause)
        mixed[name] = tuple(RowRange(size, plain(format)) for size, format in chosen)
        if len(sizes) == 1:
            exceptions[name] = mixed.pop(name)[0].format
    if unused:
        raise fault(source.family.plugin, _HOOK, f"no matrix matches {min(unused)} of {own.name}")
    return Layout(plain(own.body), plain(own.embeddings), exceptions=exceptions, mixed=mixed)


@attrs.frozen
class _PluginRounding:
    """Calls a plugin's rounding, and checks the result. Its `repr` is in the weights' cache key."""

    _own: Quantization = attrs.field(repr=lambda own: own.name)
    _formats: Mapping[str, Format] = attrs.field(repr=False)
    _plugin: PluginInfo = attrs.field(repr=str)
    _code: str

    def __call__(self, rows: np.ndarray, format: Format) -> Quantized:
        with guarded(self._plugin, _HOOK):
            if rounding := self._formats.get(format.name, format).rounding:
                rounded = rounding(rows, format)
            elif self._own.rounding and format in (INT4, INT8):
                codes, scales = self._own.rounding(in_groups(rows).reshape(-1, GROUP), format.bits)
                codes = codes.reshape(len(rows), -1)[:, : rows.shape[1]]
                rounded = Quantized(format, codes, scales.reshape(len(rows), -1))
            else:
                return round_nearest(rows, format)
        try:
            return conformed(rounded, format, rows.shape)
        except ValueError as error:
            cause = f"the rounding of {self._own.name} must give {error}"
            raise fault(self._plugin, _HOOK, cause) from error
