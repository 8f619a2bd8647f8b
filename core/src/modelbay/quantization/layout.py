"""The format of each of a model's matrices: all that a library must know of its weights."""

from collections.abc import Mapping

import attrs

from modelbay.manifest import ParameterInfo
from modelbay.plugin import Precision, Role
from modelbay.plugin.mapping import find
from modelbay.quantization.formats import Format
from modelbay.quantization.panels import bits_in_memory

_RAISED = {8: Format.INT8, 16: Format.FLOAT16, 32: Format.FLOAT32}


@attrs.frozen
class Layout:
    body: Format
    edges: Format
    """The format of the embedding and the head, where rounding costs the most."""
    cache_dtype: str = "float16"
    float8_arithmetic: bool = False
    """Whether a GPU multiplies in FP8, which not every one can. A CPU decodes the weights."""
    least: Mapping[Role | str, Precision] = attrs.field(factory=dict)
    """The plugin's quantization map."""
    exceptions: Mapping[str, Format] = attrs.field(factory=dict)
    """By name, the matrices that came in another format than their role's."""
    reordered: tuple[str, ...] = ()
    """The matrices whose columns are stored in an order of their own."""

    def format_of(self, parameter: ParameterInfo) -> Format:
        if parameter.role is None:
            return Format.FLOAT32
        if parameter.names[0] in self.exceptions:
            return self.exceptions[parameter.names[0]]
        role = Role(parameter.role)
        own = {Role.EMBEDDING: self.edges, Role.HEAD: self.edges, Role.ROUTER: Format.FLOAT32}
        halves = self.body.has_codes or self.body is Format.FLOAT16
        own[Role.SENSITIVE] = Format.FLOAT16 if halves else Format.FLOAT32
        chosen = own.get(role, self.body)
        for key, bits in self.least.items():
            named = isinstance(key, str) and any(find(key, name) for name in parameter.names)
            if (named or key is role) and bits > chosen.bits:
                chosen = _RAISED[bits]
        return chosen

    def bytes_of(self, parameter: ParameterInfo) -> int:
        return int(parameter.size * bits_in_memory(self.format_of(parameter)) / 8)
