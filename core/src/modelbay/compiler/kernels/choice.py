"""The interface between lowering and the kernels: one class for CPUs and one for GPUs."""

import attrs
from tvm import tirx

from modelbay.compiler.kernels.cpu import attention as cpu_attention
from modelbay.compiler.kernels.cpu import experts as cpu_experts
from modelbay.compiler.kernels.cpu import lookup as cpu_lookup
from modelbay.compiler.kernels.cpu import low_rank as cpu_low_rank
from modelbay.compiler.kernels.cpu import matmul as cpu_matmul
from modelbay.compiler.kernels.cpu import rowwise as cpu_rowwise
from modelbay.compiler.kernels.cpu import sampling as cpu_sampling
from modelbay.compiler.kernels.cpu import scan as cpu_scan
from modelbay.compiler.kernels.forms import Form, Product
from modelbay.compiler.kernels.gpu import (
    attention,
    experts,
    lookup,
    low_rank,
    matmul,
    pages,
    rotation,
    rows,
    rowwise,
    sampling,
    scan,
)
from modelbay.compiler.kernels.program import Program
from modelbay.layers.operations import Attend, Recur
from modelbay.manifest.low_rank import LowRank
from modelbay.quantization.panels import Packing
from modelbay.target import Gpu, Isa, Target


@attrs.frozen
class CpuKernels:
    isa: Isa
    experts_read = cpu_experts.INPUT_FORM
    """The form in which the experts' kernel reads its input."""

    def form_for(self, matrix: Packing) -> Form:
        """The form in which a matrix wants its input."""
        return Form.read_by(matrix)

    def page(self, attend: Attend, dtype: str) -> tuple[tuple[int, ...], str]:
        """The shape and the type of one page of the KV cache."""
        return cpu_attention.page(attend, dtype)

    def slot_shape(self, recur: Recur) -> tuple[int, ...]:
        """The shape of one sequence's recurrent state, as the scan kernel stores it."""
        return cpu_scan.slot_shape(recur)

    def lookup(self, matrix: Packing) -> tirx.PrimFunc:
        return cpu_lookup.lookup(matrix)

    def take_rows(self, width: int, form: Form) -> tirx.PrimFunc:
        return cpu_rowwise.take_rows(width, form)

    def rowwise(self, program: Program, form: Form) -> tirx.PrimFunc:
        return cpu_rowwise.rowwise(program, form)

    def matmul(self, product: Product) -> tirx.PrimFunc:
        """Per-head matrices have their own kernel: plain input, and no residual or LoRA term."""
        kernel = cpu_matmul.head_matmul if product.matrix.stack > 1 else cpu_matmul.matmul
        return kernel(self.isa, product)

    def reduce_rank(self, sizes: LowRank, width: int, form: Form) -> tirx.PrimFunc:
        return cpu_low_rank.reduce_rank(self.isa, sizes, width, form)

    def attention(self, attend: Attend, program: Program, dtype: str, form: Form) -> tirx.PrimFunc:
        return cpu_attention.attention(self.isa, attend, program, dtype, form)

    def experts(self, chosen: int, up: Product, down: Product) -> tirx.PrimFunc:
        return cpu_experts.experts(self.isa, chosen, up, down)

    def scan(self, recur: Recur, program: Program, form: Form) -> tirx.PrimFunc:
        return cpu_scan.scan(recur, program, form)

    def choose_tokens(self, vocabulary: int) -> tirx.PrimFunc:
        return cpu_sampling.choose_tokens(vocabulary)


@attrs.frozen
class GpuKernels:
    gpu: Gpu
    experts_read = Form.PLAIN

    def form_for(self, matrix: Packing) -> Form:
        return rows.form_for(self.gpu, matrix)

    def page(self, attend: Attend, dtype: str) -> tuple[tuple[int, ...], str]:
        return pages.PageLayout.of(self.gpu, attend, dtype).shape, pages.PAGE_DTYPE

    def slot_shape(self, recur: Recur) -> tuple[int, ...]:
        return scan.slot_shape(recur)

    def lookup(self, matrix: Packing) -> tirx.PrimFunc:
        return lookup.lookup(self.gpu, matrix)

    def rowwise(self, program: Program, form: Form) -> tirx.PrimFunc:
        return rowwise.rowwise(self.gpu, program, form)

    def rotate(self, width: int, form: Form) -> tirx.PrimFunc:
        return rotation.rotate(width, form)

    def matmul(self, product: Product) -> tirx.PrimFunc:
        return matmul.matmul(self.gpu, product)

    def reduce_rank(self, sizes: LowRank, width: int, form: Form) -> tirx.PrimFunc:
        return low_rank.reduce_rank(sizes, width, form)

    def attention(self, attend: Attend, program: Program, dtype: str, form: Form) -> tirx.PrimFunc:
        return attention.attention(self.gpu, attend, program, dtype, form)

    def experts(self, chosen: int, up: Product, down: Product) -> tirx.PrimFunc:
        return experts.experts(self.gpu, chosen, up, down)

    def scan(self, recur: Recur, program: Program, form: Form) -> tirx.PrimFunc:
        return scan.scan(self.gpu, recur, program, form)

    def choose_tokens(self, vocabulary: int) -> tirx.PrimFunc:
        return sampling.choose_tokens(vocabulary)


def kernels_for(target: Target) -> CpuKernels | GpuKernels:
    return CpuKernels(target) if isinstance(target, Isa) else GpuKernels(target)
