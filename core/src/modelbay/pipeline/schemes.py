"""Which quantizations a model has: the core's, its plugin's, and the one its weights came in."""

import contextlib

import attrs
import numpy as np

from modelbay.errors import CheckpointError, RequestError
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.plugin import Quantization
from modelbay.progress import notice
from modelbay.quantization.formats import GROUP, Format, Quantized, in_groups
from modelbay.quantization.layout import Layout
from modelbay.quantization.rounding import round_nearest
from modelbay.quantization.schemes import SCHEMES, Scheme, default_scheme
from modelbay.registry.guard import fault


def choose_scheme(source: Source, name: str | None) -> Scheme:
    """With the plugin's quantization map in its layout."""
    stored = source.folder.stored_scheme()
    if stored is not None and source.folder.keeps_quantization(name):
        return _with_map(source, stored, refusable=False)
    if name is None:
        name = default_scheme(sum(parameter.size for parameter in list_parameters(source))).name
        notice(f"Quantization: {name}, the default for this size; -q chooses another.")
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


def accepted_schemes(source: Source) -> dict[str, Scheme]:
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


def _choices(source: Source) -> str:
    return f"The plugin {source.family.plugin.name} has {', '.join(accepted_schemes(source))}."


def _with_map(source: Source, scheme: Scheme, refusable: bool = True) -> Scheme:
    try:
        least = dict(source.family.quantization_map(source.config, scheme.name))
    except CheckpointError:
        if refusable:
            raise
        least = {}  # Weights that exist are run as they are.
    return attrs.evolve(scheme, layout=attrs.evolve(scheme.layout, least=least))


def _offered(source: Source) -> dict[str, Scheme]:
    offered, plugin = dict(SCHEMES), source.family.plugin
    for own in source.family.quantizations(source.config):
        if own.name in offered:
            raise fault(plugin, "quantizations", f"the name {own.name} is taken; choose another")
        rounding = _PluginRounding(own, str(plugin), plugin.code_digest())
        layout = Layout(Format(own.body), Format(own.edges))
        offered[own.name] = Scheme(own.name, layout, rounding if own.rounding else round_nearest)
    return offered


@attrs.frozen
class _PluginRounding:
    """Its `repr` goes into the key of the cached weights."""

    _own: Quantization = attrs.field(repr=lambda own: own.name)
    _plugin: str
    _code: str

    def __call__(self, rows: np.ndarray, format: Format) -> Quantized:
        assert self._own.rounding is not None
        groups, limit = in_groups(rows).reshape(-1, GROUP), 2 ** (format.bits - 1)
        codes, scales = self._own.rounding(groups, format.bits)
        scales = scales.astype(np.float16)
        shaped = codes.shape == groups.shape and scales.shape == groups.shape[:1]
        whole = shaped and np.array_equal(codes, np.rint(codes).clip(-limit, limit - 1))
        if not whole or not np.isfinite(scales).all():
            raise fault(
                self._plugin,
                "quantizations",
                f"the rounding of {self._own.name} must give whole codes from {-limit} to "
                f"{limit - 1} in the shape of its input, and a finite scale for each group",
            )
        codes = codes.astype(np.int8).reshape(len(rows), -1)[:, : rows.shape[1]]
        return Quantized(codes, scales.reshape(len(rows), -1))
