"""The quantizations that a user can name."""

from collections.abc import Mapping

import attrs

from modelbay.errors import RequestError
from modelbay.manifest import ParameterInfo
from modelbay.plugin import Precision, Role
from modelbay.plugin.mapping import find
from modelbay.quantization.formats import GROUP, Format


@attrs.frozen
class Scheme:
    name: str
    body: Format
    edges: Format
    """The format of the embedding and the head, where rounding costs the most."""
    cache_dtype: str = "float16"
    calibrates: str | None = None
    """The scheme whose library and format this one shares, with better chosen codes."""

    def format_of(self, matrix: ParameterInfo, least: Mapping[Role | str, Precision]) -> Format:
        """The format of a matrix, raised to what the plugin's quantization map asks for it."""
        role = Role(matrix.role or Role.BODY)
        own = {Role.EMBEDDING: self.edges, Role.HEAD: self.edges, Role.ROUTER: Format.FLOAT32}
        chosen = own.get(role, self.body)
        for key, bits in least.items():
            named = isinstance(key, str) and any(find(key, name) for name in matrix.names)
            if (named or key is role) and bits > chosen.bits:
                chosen = next(format for format in Format if format.bits >= bits)
        return chosen

    def bytes_of(self, parameter: ParameterInfo, least: Mapping[Role | str, Precision]) -> int:
        format = self.format_of(parameter, least) if parameter.role else Format.FLOAT32
        return parameter.size * format.group_bytes // GROUP


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("q0f32", Format.FLOAT32, Format.FLOAT32, cache_dtype="float32"),
        Scheme("q0f16", Format.FLOAT16, Format.FLOAT16),
        Scheme("q8", Format.INT8, Format.INT8),
        Scheme("q4", Format.INT4, Format.INT8),
        Scheme("q4_calibrated", Format.INT4, Format.INT8, calibrates="q4"),
    )
}


def scheme_named(name: str) -> Scheme:
    if name not in SCHEMES:
        raise RequestError(f"There is no quantization {name!r}. Choose from {', '.join(SCHEMES)}.")
    return SCHEMES[name]


def default_scheme(parameters: int) -> Scheme:
    """Four bits cost a small model much of its quality, and a large one little."""
    return SCHEMES["q8" if parameters < 1e9 else "q4"]
