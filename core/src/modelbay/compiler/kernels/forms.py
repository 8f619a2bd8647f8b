"""What lowering tells a kernel of any target about its operands."""

import enum

import attrs

from modelbay.compiler.kernels.builder import TensorSpec, Value
from modelbay.layers.operations import Project
from modelbay.quantization.formats import GROUP, Format, whole_groups


class Form(enum.Enum):
    """How rows of activations pass between kernels. The records are the CPU's own."""

    PLAIN = "plain"
    """float32 [rows, width]."""
    INT8_RECORDS = "int8"
    """32 int8 codes; -8 times the values' sum, which undoes the weights' offset; their scale."""
    FLOAT_RECORDS = "float"
    """32 float32 values."""

    @staticmethod
    def read_by(format: Format) -> "Form":
        return Form.INT8_RECORDS if format.integer_products else Form.FLOAT_RECORDS

    @property
    def words(self) -> int:
        return 10 if self is Form.INT8_RECORDS else GROUP

    def spec(self, name: str, rows: Value, width: int) -> TensorSpec:
        if self is Form.PLAIN:
            return name, (rows, width), "float32"
        dtype = "int32" if self is Form.INT8_RECORDS else "float32"
        return name, (rows, whole_groups(width) * self.words), dtype


@attrs.frozen(kw_only=True)
class Product:
    """Everything that one matrix kernel is specialized for."""

    operation: Project
    inputs: int
    outputs: int
    format: Format
    biased: bool = False
    residual: bool = False
    form: Form = Form.PLAIN

    @property
    def panels_at_once(self) -> int:
        return 2 if self.operation.gated else 1
