"""A warp's tensor-core products, from which `few_rows` and `many_rows` are built.

The weights are the left operand. They go from memory to registers, and are dequantized there to 16
bits. A tile of 8 rows of activations is the right operand. Thread 4g + t has quad g and part t of a
record (see `decode.py`), and that quad's sums for the tile's rows 2t and 2t + 1.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, minimum, when
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.decode import EACH_BYTE, ShareDecoder, ThreadShare, loads_of
from modelbay.compiler.kernels.gpu.ir import (
    both,
    load_vector,
    local,
    real,
    store,
    unrolled,
    word,
    zeros,
)
from modelbay.compiler.kernels.gpu.operands import Operands, RowTile
from modelbay.compiler.kernels.packed import PanelPlace, as_words
from modelbay.quantization.formats import BFLOAT16, FLOAT16, GROUP, Format
from modelbay.quantization.panels import Section
from modelbay.quantization.records import field_dtype
from modelbay.target import Gpu

TILE = 8
"""Rows of activations in one product."""
_KINDS = {FLOAT16: "f16", BFLOAT16: "bf16"}
_BASE = 0x43
"""A bfloat16 with this high byte and a low byte n < 128 has the value 128 + n."""


class Warp:
    """A warp's accumulators. `shape` is (adjacent panels, tiles of rows)."""

    def __init__(
        self, gpu: Gpu, operands: Operands, batch: RowTile, lane: Value, shape: tuple[int, int]
    ) -> None:
        self.gpu, self.operands, self.batch = gpu, operands, batch
        self.panels, self.tiles = shape
        self.few = self.tiles <= 2
        """True in decode, where a block has one column and no other block reads its weights."""
        self.quad, self.part = let(lane // 4), let(lane % 4)
        self.sums = zeros(self.tiles * self.panels * 8)

    def four_sums(self, tile: Value, panel: Value, row: int) -> list[Value]:
        """The four sums of the thread's quad, for the first or the second of its two rows."""
        return [self.sums[(tile * self.panels + panel) * 8 + 2 * n + row] for n in range(4)]


class WeightFragments:
    """Registers that hold a warp's weight records of one section, in `depth` slots of one group.

    With `scale_sums`, the tensor cores multiply the unscaled codes where the format allows, and
    each group's sums are scaled afterwards. That takes fewer instructions for a few tiles, but more
    for many.
    """

    def __init__(
        self, warp: Warp, section: Section, first_panel: Value, depth: int, scale_sums: bool = False
    ) -> None:
        self._warp, self._section, self._first, format = warp, section, first_panel, section.format
        self._sizes = {key: field_dtype(format, key[0]).itemsize for key in loads_of(format)}
        *starts, self._size = itertools.accumulate(self._sizes.values(), initial=0)
        self._starts = dict(zip(self._sizes, starts, strict=True))
        self._words = local(depth * warp.panels * self._size, "uint32")
        self._pairs = local(warp.panels * 16, "uint32")
        plain = not (format.zeros or format.minimums or format.group % GROUP)
        self._zero = _zero_of(format) if scale_sums and plain else None
        self._scales = local(warp.panels * 4)

    def load(self, slot: Value, group: Value, later: Value = 0) -> None:
        """Load the records of group `group + later` into a slot; see `ThreadShare.later`."""
        with self._each_panel(slot, group, later) as (_, share, first):
            decoder = ShareDecoder(share, self._section)
            for key, start in self._starts.items():
                run, words = decoder.place_of(*key)
                if self._warp.few and not key[0].startswith("block_"):
                    ptx.load_once(self._words, first + start, share.matrix, run * words, words)
                    continue
                for number, value in enumerate(load_vector(share.matrix, run, words)):
                    store(self._words, first + start + number, value)

    def unpack(self, slot: Value) -> None:
        """Dequantize a slot's records for the next `multiply`. The slot is then free."""
        if len(self._warp.operands.packing.sections) > 1:
            with unrolled(self._warp.panels * 16) as at:
                store(self._pairs, at, word(0))
                store(self._scales, at // 4, real(0))
        with self._each_panel(slot, 0) as (panel, share, first):
            loaded = {
                key: [self._words[first + start + n] for n in range(self._sizes[key])]
                for key, start in self._starts.items()
            }
            decoder, kind = (
                _LoadedShareDecoder(share, self._section, loaded),
                self._warp.operands.x.kind,
            )
            for half in (0, 1):
                pairs = decoder.pairs(half, kind) if self._zero is None else decoder.codes(half)
                for number, pair in enumerate(itertools.chain(*pairs)):
                    store(self._pairs, panel * 16 + half * 8 + number, pair)
            for number, scale in enumerate(() if self._zero is None else decoder.scales(0)):
                store(self._scales, panel * 4 + number, scale)

    def multiply(self, inputs: Callable[[Value], list[Value]]) -> None:
        """Accumulate the unpacked records. `inputs(tile)` is the thread's four words of row g."""
        warp, kinds = self._warp, (self._warp.operands.x.kind,) * 2

        def add(sums: Buffer, at: Value, first: Value, half: int, x: list[Value]) -> None:
            pairs = [self._pairs[first + half * 8 + n] for n in (0, 2, 1, 3)]
            ptx.multiply_add(kinds, sums, at, [*pairs, *x[2 * half :][:2]])

        with unrolled(warp.tiles) as tile:
            x, start = inputs(tile), tile * warp.panels * 8
            if self._zero is None:
                for half in (0, 1):
                    with unrolled(warp.panels * 2) as n:
                        add(warp.sums, start + n * 4, n // 2 * 16 + n % 2 * 4, half, x)
                return
            # The codes are too large by a constant, so each sum starts at minus its contribution.
            excess, less = zeros(4), [_constant_pair(-128 - self._zero)] * 4
            for half in (0, 1):
                ptx.multiply_add(kinds, excess, 0, [*less, *x[2 * half :][:2]])
            with unrolled(warp.panels * 2) as n:
                own = local(4)
                for k in range(4):
                    store(own, k, excess[k])
                for half in (0, 1):
                    add(own, 0, n // 2 * 16 + n % 2 * 4, half, x)
                for k in range(4):
                    at = start + n * 4 + k
                    store(warp.sums, at, warp.sums[at] + own[k] * self._scales[n * 2 + k // 2])

    @contextlib.contextmanager
    def _each_panel(
        self, slot: Value, group: Value, later: Value = 0
    ) -> Iterator[tuple[Value, ThreadShare, Value]]:
        """Loop over the warp's panels that lie in the section.

        Yields the panel, the thread's share of it, and the offset of its words in the registers.
        """
        warp, operands, section = self._warp, self._warp.operands, self._section
        packing, columns = operands.packing, section.columns
        with unrolled(warp.panels) as panel:
            if warp.panels == packing.sides:
                column, side = self._first // packing.sides, panel
            else:
                column, side = self._first + panel, 0
            # Outside the section it takes the nearest column, so that no address is out of bounds.
            nearest = let(minimum(maximum(column, columns.start), columns.stop - 1))
            place = PanelPlace(packing, warp.batch.matrix, nearest, side)
            tests = [side == section.sides.start] if len(section.sides) < packing.sides else []
            tests += [nearest == column] if len(columns) < packing.columns and not warp.few else []
            with when(both(*tests)) if tests else contextlib.nullcontext():
                share = ThreadShare(
                    warp.gpu, operands.matrix, place, group, warp.quad, warp.part, later
                )
                yield panel, share, (slot * warp.panels + panel) * self._size


def if_any_in(
    operands: Operands, section: Section, first: Value, count: int
) -> contextlib.AbstractContextManager[None]:
    """Guard statements on `section` having any of the `count` panels from `first` on."""
    sides, columns = operands.packing.sides, section.columns
    if len(columns) == operands.packing.columns:
        return contextlib.nullcontext()
    return when(both(first < columns.stop * sides, first + count > columns.start * sides))


class _LoadedShareDecoder(ShareDecoder):
    """Dequantizes words that are already in registers, to pairs of 16-bit floats."""

    def __init__(
        self, share: ThreadShare, section: Section, loaded: dict[tuple[str, int], list[Value]]
    ) -> None:
        super().__init__(share, section)
        self._loaded = loaded

    def words(self, name: str, number: Value) -> list[Value]:
        return self._loaded[name, number]

    def pairs(self, half: int, kind: str) -> list[list[Value]]:
        """For each output, its four weights as two words."""
        if _KINDS.get(self.format) == kind:
            rows = [self.words("codes", half * 4 + step) for step in range(4)]
            return [
                [
                    ptx.permute(rows[n][output // 2], rows[n + 1][output // 2], choice)
                    for n in (0, 2)
                ]
                for output, choice in enumerate((0x5410, 0x7632) * 2)
            ]
        if (zero := _zero_of(self.format)) is not None:
            return self._small_integers(half, zero)
        weights = self.run(half).weights()
        return [[ptx.pack_pair(kind, *four[n : n + 2]) for n in (0, 2)] for four in weights]

    def codes(self, half: int) -> list[list[Value]]:
        """Like `pairs`, but unscaled: 128 plus each code. The format must have a `_zero_of`."""
        format, base = self.format, word(_BASE * EACH_BYTE)
        if format.table:
            choice = 0x4240 + 0x0101 * half
            return [[ptx.permute(each, base, choice) for each in two] for two in self._levels]
        words, shift = self.code_words(half)
        fours = [
            let(each >> word(shift) & word((2**format.bits - 1) * EACH_BYTE)) for each in words
        ]
        return [[ptx.permute(four, base, choice) for choice in (0x4140, 0x4342)] for four in fours]

    def scales(self, half: int) -> list[Value]:
        """Each output's scale for `codes`."""
        unit = (self.format.table and self.format.table_unit) or 1
        scales = self.numbers("scales", half)
        return scales if unit == 1 else [let(scale * real(unit)) for scale in scales]

    def _small_integers(self, half: int, zero: int) -> list[list[Value]]:
        """Dequantize two codes at once in bfloat16. Only the scale and the product are rounded."""
        scales, offsets = self._scales_and_offsets(half if self.format.group % GROUP else 0, zero)
        one, centre, fma = _constant_pair(1), _constant_pair(-128 - zero), ptx.multiply_add_pairs
        return [
            [fma(fma(pair, one, centre), scale, offset) for pair in own]
            for own, scale, offset in zip(self.codes(half), scales, offsets, strict=True)
        ]

    def _scales_and_offsets(self, half: int, zero: int) -> tuple[list[Value], list[Value]]:
        """Each output's scale and offset as bfloat16 pairs, for the codes minus `zero`."""
        format, scales, offsets = self.format, self.scales(half), [_constant_pair(-0.0)] * 4
        if format.zeros or format.minimums:
            own = self.numbers("zeros" if format.zeros else "minimums", half)
            offsets = [
                _bfloat16_pair(
                    (real(zero) - each) * scale if format.zeros else each + real(zero) * scale
                )
                for each, scale in zip(own, scales, strict=True)
            ]
        return [*map(_bfloat16_pair, scales)], offsets

    @functools.cached_property
    def _levels(self) -> list[list[Value]]:
        """The codes looked up in the table, as two words of bytes for each output.

        The bytes are in the order of the codes' bits, so the group's halves alternate.
        """
        levels = _levels_of(self.format)
        t0, t1, t2, t3 = map(word, as_words([level - min(levels) for level in levels]))
        found = []
        for codes in self.words("codes", 0):
            low = let(codes & word(0x77777777))
            side = ptx.mask_and_set(let(codes >> word(1)), word(0x44444444), word(0x32103210))
            found.append(
                [
                    ptx.permute(ptx.permute(t0, t1, a), ptx.permute(t2, t3, a), b)
                    for a, b in ((low, side), (let(low >> word(16)), let(side >> word(16))))
                ]
            )
        return found


def _levels_of(format: Format) -> list[int]:
    return [int(value / format.table_unit) for value in format.table] if format.table_unit else []


def _zero_of(format: Format) -> int | None:
    """The code to centre on if the weights are 7-bit integers times a scale, else `None`."""
    if not format.table:
        return 2 ** (format.bits - 1) if format.bits < 8 else None
    levels = _levels_of(format)
    fits = len(levels) == 16 and min(levels) <= 0 <= max(levels) < min(levels) + 128
    return -min(levels) if fits else None


def _bfloat16_pair(value: Value) -> Value:
    return ptx.pack_pair("bf16", value := let(value), value)


def _constant_pair(value: float) -> Value:
    return word((int(np.float32(value).view(np.uint32)) >> 16) * 0x10001)
