"""Reading and writing activations in each `Form` on a CPU.

A matmul reads records laid out as [block of rows][group of 32 inputs][row in the block][word], so
the rows that meet one weight record are contiguous. Every kernel can write any form, which is how
quantization to int8 is fused into norms, attention and activations.
"""

import operator

import attrs
from tvm import tirx

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    bits,
    branch,
    let,
    maximum,
    minimum,
    select,
)
from modelbay.compiler.kernels.cpu.ir import (
    cast,
    hadamard,
    lanes_of,
    llvm,
    load,
    splat,
    stack,
    store,
    vector_type,
)
from modelbay.compiler.kernels.forms import Form
from modelbay.quantization.formats import GROUP, whole_groups
from modelbay.target import ROW_BLOCK

SUM_WORD, SCALE_WORD, PAIR_SUMS_WORD = 8, 9, 12
"""Word offsets within an int8 record; `Form` describes the fields."""
HALF_PAIR_SUMS_WORD = {Form.INT8_SUMS: 13, Form.INT8_COARSE: 10}
"""The word that holds the first half's pair of int16 sums. The second half's follows it."""
PART_SUM_WORDS = {Form.INT8_SUMS: (10, 11), Form.INT8_QUARTERS: (10, 11, 12, 13)}


@attrs.frozen(eq=False)
class CpuRows:
    """A tensor of activations, read and written a group at a time. Padding reads as zero."""

    buffer: Buffer
    count: Value
    width: int
    form: Form = Form.PLAIN

    def get(self, row: Value, group: Value, block: tuple[Value, Value] | None = None) -> Value:
        if self.form is Form.PLAIN:
            return self._get_plain(row, group)
        at = self._record_at(row, group, block)
        if self.form is Form.FLOAT_RECORDS:
            return let(load(self.buffer, at, GROUP))
        codes = cast(bits("int8x32", load(self.buffer, at, GROUP // 4)), "float32")
        scale = splat(bits("float32", load(self.buffer, at + SCALE_WORD)), GROUP)
        return self._rotated(let(codes * scale), group)

    def _rotated(self, values: Value, group: Value) -> Value:
        """Apply the Hadamard rotation if the form is a rotated one. It is its own inverse."""
        if self.form not in (Form.INT8_ROTATED, Form.INT8_COARSE):
            return values
        rotated = hadamard(values) * splat(GROUP**-0.5, GROUP)
        if self.width % GROUP:
            rotated = select(group < self.width // GROUP, rotated, values)
        return let(rotated)

    def get_stored(self, row: Value, group: Value) -> Value:
        """Read a group without dequantizing it, so that `put_stored` can copy it exactly."""
        if not self.form.is_int8:
            return self.get(row, group)
        return let(load(self.buffer, self._record_at(row, group), self.form.words))

    def put_stored(
        self, row: Value, group: Value, stored: Value, block: tuple[Value, Value] | None = None
    ) -> None:
        if not self.form.is_int8:
            return self.put(row, group, stored, block)
        return store(self.buffer, self._record_at(row, group, block), stored)

    def _record_at(
        self, row: Value, group: Value, block: tuple[Value, Value] | None = None
    ) -> Value:
        first = row // ROW_BLOCK * ROW_BLOCK
        first, count = block or (first, minimum(ROW_BLOCK, self.count - first))
        in_block = group * count + row - first
        return let((first * whole_groups(self.width) + in_block) * self.form.words)

    def _get_plain(self, row: Value, group: Value) -> Value:
        at, tail = row * self.width + group * GROUP, self.width % GROUP
        if not tail:
            return let(load(self.buffer, at, GROUP))
        values = stack(GROUP)
        store(values, 0, splat(0.0, GROUP))
        branch(
            group < self.width // GROUP,
            lambda: store(values, 0, load(self.buffer, at, GROUP)),
            lambda: store(values, 0, load(self.buffer, at, tail)),
        )
        return let(load(values, 0, GROUP))

    def put(
        self, row: Value, group: Value, values: Value, block: tuple[Value, Value] | None = None
    ) -> None:
        """Write 32 float32 values, and quantize them if the form is int8.

        `block` is the (first row, size) of the row's block. It is needed where blocks are uneven,
        as for experts.
        """
        values = let(values)
        if self.form is Form.PLAIN:
            return self._put_plain(row, group, values)
        at = self._record_at(row, group, block)
        if self.form is Form.FLOAT_RECORDS:
            return store(self.buffer, at, values)
        values = self._rotated(values, group)
        sizes = bits("int32x32", values) & splat(0x7FFFFFFF, GROUP, "int32")
        if self.form is Form.INT8_COARSE:
            sizes = _with_headroom(bits("float32x32", sizes))
        top = let(bits("float32", llvm("int32", "vector.reduce.smax", sizes)))
        scaled = values * splat(127.0 / maximum(top, 1e-30), GROUP)
        codes = let(cast(llvm("float32x32", "rint", scaled), "int32"))
        store(self.buffer, at, bits("int32x8", cast(codes, "int8")))
        scale, summed = let(top * (1 / 127)), {SUM_WORD: codes}
        if self.form in HALF_PAIR_SUMS_WORD:
            summed[SUM_WORD] = self._put_pair_sums(at, codes)
        for number, word in enumerate(parts := PART_SUM_WORDS.get(self.form, ())):
            size = GROUP // len(parts)
            summed[word] = tirx.Shuffle([codes], list(range(number * size, number * size + size)))
        for word, part in summed.items():
            total = llvm("int32", "vector.reduce.add", part)
            store(self.buffer, at + word, bits("int32", cast(total * -8, "float32") * scale))
        return store(self.buffer, at + SCALE_WORD, bits("int32", scale))

    def _put_pair_sums(self, at: Value, codes: Value) -> Value:
        """Store the record's int16 sums, and return the four lane sums that they come from."""

        def put(word: int, sums: Value) -> None:
            pairs = bits(vector_type("int32", lanes_of(sums) // 2), cast(sums, "int16"))
            store(self.buffer, at + word, pairs)

        _, sums = _lane_sums(codes)
        offset = 32 if self.form is Form.INT8_SUMS else 128
        put(HALF_PAIR_SUMS_WORD[self.form], sums * splat(-offset, 4, "int32"))
        if self.form is Form.INT8_SUMS:
            put(PAIR_SUMS_WORD, _added_at(sums, 2) * splat(-16, 2, "int32"))
        return sums

    def _put_plain(self, row: Value, group: Value, values: Value) -> None:
        at, tail = row * self.width + group * GROUP, self.width % GROUP
        if not tail:
            return store(self.buffer, at, values)
        whole = stack(GROUP)
        store(whole, 0, values)
        return branch(
            group < self.width // GROUP,
            lambda: store(self.buffer, at, values),
            lambda: store(self.buffer, at, load(whole, 0, tail)),
        )


def _added_at(values: Value, distance: int) -> Value:
    """Halve a vector by adding each pair of lanes that are `distance` apart."""
    firsts = [lane for lane in range(lanes_of(values)) if not lane & distance]
    parts = (tirx.Shuffle([values], [lane + each for lane in firsts]) for each in (0, distance))
    return let(operator.add(*parts))


def _lane_sums(values: Value) -> tuple[Value, Value]:
    """Sum a group's 32 values the way AVX2 sums their products in 16-bit lanes.

    Returns the sums of the 16 adjacent pairs, and four lane sums: the even pairs and the odd pairs
    of each half of the group.
    """
    pairs = _added_at(let(values), 1)
    return pairs, _added_at(_added_at(pairs, 2), 2)


def _with_headroom(sizes: Value) -> Value:
    """The magnitudes that the scale of `INT8_COARSE` must map to at most 127, as float bits.

    A pair's codes then add up to at most 128, which is safe with weight bytes up to 255. A lane's
    eight codes add up to at most 255, which is safe with weights down to -128. Both bounds allow
    for rounding.
    """
    pairs, lanes = _lane_sums(sizes)
    lanes = tirx.Shuffle([let(lanes * splat(127 / 251, 4))] * 4, list(range(16)))
    return maximum(bits("int32x16", pairs), bits("int32x16", lanes))
