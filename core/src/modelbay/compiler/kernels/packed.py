"""Helpers that all targets' matrix kernels share: table lookups, and addressing packed weights."""

import contextlib
from collections.abc import Callable, Sequence

import attrs
from tvm import tirx

from modelbay.compiler.kernels.builder import Value, let, select, when
from modelbay.quantization.panels import Packing, Section
from modelbay.quantization.records import block_records


def choose_by_bits(values: Sequence[Value], is_set: Callable[[int], Value]) -> Value:
    """Select one of 2**n values without reading memory. `is_set(k)` tests bit k of the index."""
    for bit in range(len(values).bit_length() - 1):
        test, pairs = is_set(bit), zip(values[::2], values[1::2], strict=True)
        values = [let(select(test, odd, even)) for even, odd in pairs]
    return values[0]


def as_words(table: Sequence[int]) -> list[int]:
    """Pack bytes into little-endian 32-bit words."""
    data = bytes(value % 256 for value in table)
    return [int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data), 4)]


@attrs.frozen(eq=False)
class PanelPlace:
    """The coordinates of one panel (32 outputs) in a packed matrix."""

    packing: Packing
    matrix: Value
    """The expert's or head's index in the stack."""
    column: Value
    side: Value
    """In a gated matrix, 0 for the gate and 1 for the value. Otherwise 0."""

    @property
    def number(self) -> Value:
        """The panel's flat index, by which the bias and the exponents are ordered."""
        return (self.matrix * self.packing.columns + self.column) * self.packing.sides + self.side

    def if_in(self, section: Section) -> contextlib.AbstractContextManager[None]:
        """Guard statements so that they run only if `section` contains this panel."""
        tests = []
        for index, own, count in (
            (self.column, section.columns, self.packing.columns),
            (self.side, section.sides, self.packing.sides),
        ):
            tests += [index >= own.start] if own.start else []
            tests += [index < own.stop] if own.stop < count else []
        return when(tirx.all(*tests)) if tests else contextlib.nullcontext()

    def record(self, section: Section, group: Value) -> tuple[Value, Value]:
        """Locate the record of a group of inputs: (block in the section, record in the block)."""
        column = self.matrix * len(section.columns) + (self.column - section.columns.start)
        panel = column * len(section.sides) + (self.side - section.sides.start)
        if (records := block_records(section.format)) == 1:
            return let(panel * section.blocks + group), 0
        record = let(group + section.skipped)
        if records & records - 1 == 0:  # nvcc cannot tell that the number is not negative.
            block, record = record >> records.bit_length() - 1, record & records - 1
        else:
            block, record = record // records, record % records
        return let(panel * section.blocks + block), let(record)
