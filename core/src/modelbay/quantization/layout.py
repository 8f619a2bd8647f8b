"""The format of each of a model's matrices: all that a library must know of its weights."""

import itertools
from collections.abc import Mapping

import attrs
import numpy as np

from modelbay.errors import RequestError
from modelbay.manifest import ParameterInfo
from modelbay.manifest.low_rank import LowRank
from modelbay.plugin import Precision, Role
from modelbay.plugin.mapping import find
from modelbay.quantization.formats import (
    FLOAT16,
    FLOAT32,
    GROUP,
    INT8,
    INT8_COARSE,
    Format,
    RowRange,
)
from modelbay.quantization.panels import Packing, locate_rows
from modelbay.quantization.records import PANEL, block_records, block_words

_RAISED = {8: INT8, 16: FLOAT16, 32: FLOAT32}


@attrs.frozen
class Layout:
    """The weight formats and other storage choices for which a library is compiled."""

    body: Format
    """The format of the matrices in the blocks."""
    embeddings: Format
    """The format of the embedding and the head, where rounding costs the most."""
    cache_dtype: str = "float16"
    """The dtype of the KV cache where it holds floats."""
    float8_arithmetic: bool = False
    """Whether a GPU multiplies in FP8, which not all can. A CPU decodes the weights instead."""
    least: Mapping[Role | str, Precision] = attrs.field(factory=dict)
    """The plugin's quantization map: the minimum precision, by role or by name pattern."""
    exceptions: Mapping[str, Format] = attrs.field(factory=dict)
    """By name, the matrices that have another format than their role's."""
    reordered: tuple[str, ...] = ()
    """The matrices whose columns are stored permuted."""
    mixed: Mapping[str, tuple[RowRange, ...]] = attrs.field(factory=dict)
    """By name, the matrices with a format for each range of rows. The ranges repeat to the end."""
    low_rank: Mapping[str, LowRank] = attrs.field(factory=dict)
    """By name, the matrices to which unmerged LoRA adapters add a term."""
    chosen_cache: str = "auto"
    """The user's `kv_cache_dtype`. No stored weights depend on it."""
    feature_blocks: tuple[int, ...] = ()
    """The blocks whose inputs a draft head reads, concatenated."""

    def cache_on(self, *, cpu: bool) -> str:
        """The KV cache's dtype. By default, a CPU that rounds activations to int8 caches int8."""
        if self.chosen_cache == "int8" and not cpu:
            raise RequestError("Only the CPU has an int8 KV cache. Leave kv_cache_dtype out.")
        if self.chosen_cache != "auto":
            return self.chosen_cache
        integers = cpu and self.body.integer_products and self.cache_dtype == "float16"
        return "int8" if integers else self.cache_dtype

    def format_of(self, parameter: ParameterInfo) -> Format:
        """The format of a parameter that is not in `mixed`."""
        if parameter.role is None:
            return FLOAT32
        if parameter.names[0] in self.exceptions:
            return self.exceptions[parameter.names[0]]
        role, halves = Role(parameter.role), self.body.has_codes or self.body == FLOAT16
        chosen = {
            Role.EMBEDDING: self.embeddings,
            Role.HEAD: self.embeddings,
            Role.ROUTER: FLOAT32,
            Role.SENSITIVE: FLOAT16 if halves else FLOAT32,
        }.get(role, self.body)
        for key, bits in self.least.items():
            named = isinstance(key, str) and any(find(key, name) for name in parameter.names)
            if (named or key is role) and bits > chosen.bits:
                chosen = _RAISED[bits]
        # A vision tower is compute-bound, and its activations have outliers.
        return INT8_COARSE if role is Role.VISION and chosen == INT8 else chosen

    def ranges_of(self, parameter: ParameterInfo) -> tuple[RowRange, ...]:
        """The row ranges of an unsharded parameter. They repeat to its last row."""
        rows = parameter.shape[0] if parameter.shape else 1
        return self.mixed.get(parameter.names[0]) or (RowRange(rows, self.format_of(parameter)),)

    def formats_of(self, parameter: ParameterInfo) -> list[Format]:
        """The format of each of the parameter's row ranges."""
        return [each.format for each in self.ranges_of(parameter)]

    def packing_of(self, parameter: ParameterInfo, gated: bool = False, stack: int = 1) -> Packing:
        """The packed layout of a matrix, or of a shard's part of one."""
        (rows, inputs), cut = parameter.shape, parameter.cut
        ranges: tuple[RowRange, ...] = (RowRange(rows // stack, self.format_of(parameter)),)
        if mixed := self.mixed.get(parameter.names[0]):
            taken = np.concatenate([np.arange(*run) for run in (cut.rows if cut else [(0, rows)])])
            formats = self.formats_of(parameter)
            kinds = np.array([formats.index(format) for format in formats])
            each = kinds[locate_rows([r.rows for r in mixed], taken)[0]].reshape(stack, -1)
            if (each != each[0]).any():
                raise RequestError(
                    f"The {stack} matrices in {parameter.names[0]} differ in their formats, but "
                    "one kernel reads them all. Choose another quantization."
                )
            runs = itertools.groupby(each[0].tolist())
            ranges = tuple(RowRange(len(list(run)), formats[kind]) for kind, run in runs)
        # The manifest stores these as JSON, which cannot hold a rounding function.
        ranges = tuple(RowRange(r.rows, attrs.evolve(r.format, rounding=None)) for r in ranges)
        first = cut.columns[0] if cut and cut.columns else 0
        return Packing(ranges=ranges, inputs=inputs, gated=gated, stack=stack, first_input=first)

    def bytes_of(self, parameter: ParameterInfo) -> int:
        """The approximate size of the parameter in memory."""
        ranges = self.ranges_of(parameter)
        bits = sum(each.rows * bits_in_memory(each.format) for each in ranges)
        return int(parameter.size * bits / sum(each.rows for each in ranges) / 8)


def bits_in_memory(format: Format) -> float:
    """Bits per weight in the packed layout, scales included."""
    return block_words(format) * 32 / (block_records(format) * PANEL * GROUP)
