"""The layouts of activations between kernels, and the signatures that all targets share."""

import enum

import attrs

from modelbay.compiler.kernels.builder import TensorSpec, Value
from modelbay.layers.operations import Project
from modelbay.manifest.inputs import AdjustmentField
from modelbay.manifest.low_rank import LowRank
from modelbay.quantization.formats import GROUP, Format, whole_groups
from modelbay.quantization.panels import Packing


def _has_odd_groups(format: Format) -> bool:
    """Whether the quantization group is neither half a record nor a multiple of one, as 40 is."""
    return format.group != GROUP // 2 and format.group % GROUP > 0


def centred_steps(format: Format) -> int:
    """How many steps of four inputs fit in AVX2's 16-bit sums, if the weights are centred.

    Centring starts each sum at minus the contribution of the weights' offset. Eight steps then fit
    for weights from -16 to 16, and four for weights from -32 to 32 or with coarse inputs. The
    result is 0 for a format that cannot be summed this way.
    """
    if format.coarse_inputs:
        return 4
    if format.zeros or not format.integer_products or _has_odd_groups(format):
        return 0
    levels = [value / (format.table_unit or 1) for value in format.table] or format.code_range
    if max(levels) > -min(levels) or (min(levels) == -16 and format.group < GROUP):
        return 0
    return {-16: 8, -32: 4}.get(int(min(levels)), 0)


class Form(enum.Enum):
    """The memory layout in which rows of activations pass between kernels.

    Every form but `PLAIN` stores each group of 32 values as a record. The 16-bit records are for
    GPUs, and the others for CPUs.
    """

    PLAIN = "plain"
    """float32 [rows, width]."""
    INT8_RECORDS = "int8"
    """32 int8 codes; -8 times the sum of the values, to cancel the weights' offset; the scale."""
    INT8_SUMS = "int8 sums"
    """`INT8_RECORDS`, followed by:

    - such a sum for each half of the group, for weights in groups of 16;
    - a pair of int16 for `centred_steps`: -16 times the sum of the codes at 4n and 4n + 1, and at
      4n + 2 and 4n + 3;
    - such a pair for each half, with a factor of -32.
    """
    INT8_QUARTERS = "int8 quarters"
    """`INT8_RECORDS`, then such a sum per quarter, for weight groups that end at any quarter."""
    INT8_ROTATED = "int8 rotated"
    """`INT8_RECORDS` of the values times a Hadamard matrix; see `Format.rotated`."""
    INT8_COARSE = "int8 coarse"
    """`INT8_ROTATED` with a scale that leaves the headroom of `Format.coarse_inputs`, then a pair
    of int16 for each half as in `INT8_SUMS`, with a factor of -128."""
    FLOAT_RECORDS = "float"
    """32 float32 values."""
    BFLOAT16_RECORDS = "bfloat16"
    FLOAT16_RECORDS = "float16"
    """Both 16-bit forms hold 32 values for tensor cores, in the order that `gpu/rows.py` gives."""

    @staticmethod
    def read_by(matrix: Packing) -> "Form":
        """The form in which a CPU's matrix kernel reads its input."""
        if matrix.rotated:
            return Form.INT8_COARSE if matrix.formats[0].coarse_inputs else Form.INT8_ROTATED
        if not all(format.integer_products for format in matrix.formats):
            return Form.FLOAT_RECORDS
        if any(map(_has_odd_groups, matrix.formats)):
            return Form.FLOAT_RECORDS if len(matrix.formats) > 1 else Form.INT8_QUARTERS
        more = any(format.group < GROUP or centred_steps(format) for format in matrix.formats)
        return Form.INT8_SUMS if more else Form.INT8_RECORDS

    @property
    def is_int8(self) -> bool:
        return self.value.startswith("int8")

    @property
    def words(self) -> int:
        """The size of one record in 32-bit words."""
        return {
            Form.INT8_RECORDS: 10,
            Form.INT8_SUMS: 15,
            Form.INT8_QUARTERS: 14,
            Form.INT8_ROTATED: 10,
            Form.INT8_COARSE: 12,
            Form.BFLOAT16_RECORDS: GROUP // 2,
            Form.FLOAT16_RECORDS: GROUP // 2,
        }.get(self, GROUP)

    def spec(self, name: str, rows: Value, width: int) -> TensorSpec:
        if self is Form.PLAIN:
            return name, (rows, width), "float32"
        dtype = "int32" if self.is_int8 else "float32" if self is Form.FLOAT_RECORDS else "uint32"
        return name, (rows, whole_groups(width) * self.words), dtype


def reduction_specs(sizes: LowRank, rows: Value, width: int, form: Form) -> list[TensorSpec]:
    """The arguments of LoRA's down-projection: the rows, each row's adapter, `down`, and the result
    `down[a] @ x`. A row whose adapter number is out of range, such as -1, gets no LoRA term."""
    return [
        form.spec("x", rows, width),
        ("adapters", (rows,), "int32"),
        ("down", (sizes.down_lines(width) * sizes.line_words,), "uint32"),
        Form.PLAIN.spec("reduced", rows, sizes.rank),
    ]


@attrs.frozen(kw_only=True)
class Product:
    """Everything that one matrix kernel is specialized for."""

    operation: Project
    matrix: Packing
    biased: bool = False
    residual: bool = False
    form: Form = Form.PLAIN
    """The form in which the result is written."""
    low_rank: LowRank | None = None
    float8_arithmetic: bool = False

    def matrix_specs(self, name: str = "packed") -> list[TensorSpec | None]:
        """The matrix and its bias, as a kernel's arguments."""
        bias = (f"{name}_bias", (self.matrix.padded_rows,), "float32")
        return [(name, self.matrix.shape, "uint32"), bias if self.biased else None]

    def low_rank_specs(self, rows: Value) -> list[TensorSpec | None]:
        """The LoRA arguments: each row's adapter, `down[a] @ x`, and `up`."""
        if (sizes := self.low_rank) is None:
            return [None] * 3
        return [
            ("adapters", (rows,), "int32"),
            ("reduced", (rows, sizes.rank), "float32"),
            ("up", (sizes.up_lines(self.matrix.outputs) * sizes.line_words,), "uint32"),
        ]


def expert_specs(
    rows: Value, chosen: int, up: Product, down: Product, form: Form = Form.PLAIN
) -> list[TensorSpec | None]:
    """The arguments of an `ExpertProduct` kernel, with the result last. `form` is the input's."""
    matrices, biases = zip(up.matrix_specs("up"), down.matrix_specs("down"), strict=True)
    residual, out = (Form.PLAIN.spec(name, rows, up.matrix.inputs) for name in ("residual", "out"))
    x, routing = (
        form.spec("x", rows, up.matrix.inputs),
        Form.PLAIN.spec("routing", rows, 2 * chosen),
    )
    return [x, routing, *matrices, *biases, residual if down.residual else None, out]


def sampling_specs(
    rows: Value, vocabulary: int, fields: Value, changes: Value, words: Value
) -> list[TensorSpec]:
    """The arguments of a sampling kernel; `manifest/inputs.py` describes the tables.

    The kernel may overwrite the logits. It returns -1 for a row whose largest logit is not finite.
    """
    return [
        ("logits", (rows, vocabulary), "float32"),
        ("draws", (rows, fields), "float32"),
        ("adjustments", (changes, len(AdjustmentField)), "float32"),
        ("masks", (words,), "uint32"),
        ("out", (rows,), "int32"),
    ]
