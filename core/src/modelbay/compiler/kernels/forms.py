"""What lowering tells a kernel of any target about its operands."""

import enum

import attrs

from modelbay.compiler.kernels.builder import TensorSpec, Value
from modelbay.layers.operations import Project
from modelbay.manifest.inputs import AdjustmentField
from modelbay.manifest.low_rank import LowRank
from modelbay.quantization.formats import GROUP, Format, whole_groups
from modelbay.quantization.panels import Packing


def _has_odd_groups(format: Format) -> bool:
    return format.group != GROUP // 2 and format.group % GROUP > 0


def centred_steps(format: Format) -> int:
    """How many steps of four inputs a sum of 16 bits holds, if it starts without the offset's
    share: eight for integers from -16 to 16, four for those from -32 to 32 or with coarse
    inputs, and else 0."""
    if format.coarse_inputs:
        return 4
    if format.zeros or not format.integer_products or _has_odd_groups(format):
        return 0
    levels = [value / (format.table_unit or 1) for value in format.table] or format.code_range
    if max(levels) > -min(levels) or (min(levels) == -16 and format.group < GROUP):
        return 0
    return {-16: 8, -32: 4}.get(int(min(levels)), 0)


class Form(enum.Enum):
    """How rows of activations pass between kernels. Records are for one kind of target."""

    PLAIN = "plain"
    """float32 [rows, width]."""
    INT8_RECORDS = "int8"
    """32 int8 codes; -8 times the values' sum, which undoes the weights' offset; their scale."""
    INT8_SUMS = "int8 sums"
    """The same; such a sum for each half, for weights in groups of 16; and two int16, which are
    -16 times the sums of the codes at 4n and 4n + 1, and at 4n + 2 and 4n + 3; and such a
    pair for each half, with -32."""
    INT8_QUARTERS = "int8 quarters"
    """The first; then such a sum for each quarter, for weights whose groups may end after any."""
    INT8_ROTATED = "int8 rotated"
    """As the first, of the values times a Hadamard matrix; see `Format.rotated`."""
    INT8_COARSE = "int8 coarse"
    """The same, with a scale that leaves the headroom of `Format.coarse_inputs`; and for each half
    a pair of int16 as in `INT8_SUMS`, with -128."""
    FLOAT_RECORDS = "float"
    """32 float32 values."""
    BFLOAT16_RECORDS = "bfloat16"
    FLOAT16_RECORDS = "float16"
    """32 values for tensor cores, as `gpu/rows.py` orders them."""

    @staticmethod
    def read_by(matrix: Packing) -> "Form":
        """On a CPU."""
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
        halves = dict.fromkeys((Form.BFLOAT16_RECORDS, Form.FLOAT16_RECORDS), GROUP // 2)
        int8 = {Form.INT8_RECORDS: 10, Form.INT8_SUMS: 15, Form.INT8_QUARTERS: 14}
        int8 |= {Form.INT8_ROTATED: 10, Form.INT8_COARSE: 12}
        return (int8 | halves).get(self, GROUP)

    def spec(self, name: str, rows: Value, width: int) -> TensorSpec:
        if self is Form.PLAIN:
            return name, (rows, width), "float32"
        dtype = "int32" if self.is_int8 else "float32" if self is Form.FLOAT_RECORDS else "uint32"
        return name, (rows, whole_groups(width) * self.words), dtype


def reduction_specs(sizes: LowRank, rows: Value, width: int, form: Form) -> list[TensorSpec]:
    """The rows, each one's adapter, `down`, and `down[a] @ x`. A row whose number is not that of
    an adapter, such as -1, gets no term."""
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
    """Of the result."""
    low_rank: LowRank | None = None
    float8_arithmetic: bool = False

    def matrix_specs(self, name: str = "packed") -> list[TensorSpec | None]:
        """The matrix and its bias, as a kernel's arguments."""
        bias = (f"{name}_bias", (self.matrix.padded_rows,), "float32")
        return [(name, self.matrix.shape, "uint32"), bias if self.biased else None]

    def low_rank_specs(self, rows: Value) -> list[TensorSpec | None]:
        """Each row's adapter, `down[a] @ x`, and `up`."""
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
    """The arguments of a kernel for `ExpertProduct`, and its result. `form` is the input's."""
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
    """Of a kernel that chooses tokens; `manifest/inputs.py` describes the tables. It may overwrite
    the logits. A row whose largest logit is not a finite number gives -1."""
    return [
        ("logits", (rows, vocabulary), "float32"),
        ("draws", (rows, fields), "float32"),
        ("adjustments", (changes, len(AdjustmentField)), "float32"),
        ("masks", (words,), "uint32"),
        ("out", (rows,), "int32"),
    ]
