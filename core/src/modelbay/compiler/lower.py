"""Replaces a graph's nodes by calls of a target's kernels.

Lowering starts at the results and asks for each value in the `Form` that its reader wants. A kernel
that can write that form does so directly; otherwise a conversion is added.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import tvm
import tvm_ffi
from tvm import relax, tirx

from modelbay.compiler.fusion import Fusion, unshaped
from modelbay.compiler.graph import (
    ChooseTokens,
    Collective,
    FunctionInput,
    Graph,
    ParameterValue,
    RegroupRows,
    TakeRows,
    TvmExpr,
    info_of,
    rows_of,
)
from modelbay.compiler.kernels.choice import CpuKernels, GpuKernels
from modelbay.compiler.kernels.forms import Form, Product
from modelbay.compiler.kernels.program import Program, ProgramInput
from modelbay.compiler.trace import TOWER
from modelbay.errors import CheckpointError, RequestError
from modelbay.layers.formula import Formula, Primitive, argument
from modelbay.layers.operations import Attend, ExpertProduct, KVCache, Lookup, Project, Recur
from modelbay.manifest import Weight
from modelbay.manifest.inputs import (
    BlockNumber,
    ChunkField,
    ChunkTable,
    Factor,
    Input,
    Kept,
    KeptRows,
    PageTable,
    Picks,
    RowAdapters,
    RowField,
    RowTable,
    SkippedAttention,
    StateTensor,
)
from modelbay.manifest.low_rank import LowRank
from modelbay.manifest.states import PagedState, SlotState
from modelbay.quantization.layout import Layout
from modelbay.quantization.low_rank import for_rows, rows_of_cut
from modelbay.quantization.panels import Packing
from modelbay.quantization.records import PANEL

_ANY_CACHE = KVCache()
"""Stands in for every layer's cache, so that equal attention layers share a kernel."""


@attrs.frozen(eq=False)
class KernelBackend:
    """The choices that lowering needs, and what it collects from all of a model's functions."""

    kernels: CpuKernels | GpuKernels
    layout: Layout
    builder: relax.BlockBuilder = attrs.field(factory=relax.BlockBuilder)
    added: dict[tirx.PrimFunc, relax.GlobalVar] = attrs.field(factory=dict)
    states: dict[object, PagedState | SlotState] = attrs.field(factory=dict)
    """The model's states, by owner: a `KVCache`, or a scan's node."""

    @property
    def cache_dtype(self) -> str:
        return self.layout.cache_on(cpu=isinstance(self.kernels, CpuKernels))

    def add(self, kernel: tirx.PrimFunc, name: str) -> relax.GlobalVar:
        if kernel not in self.added:
            self.added[kernel] = self.builder.add_func(kernel, name)
        return self.added[kernel]


@attrs.frozen(eq=False)
class Lowered:
    """A Relax function, and its arguments in order: `inputs`, then `weights`."""

    function: relax.Function
    inputs: list[Input]
    weights: list[Weight]


def lower(graph: Graph, backend: KernelBackend, block: int = 0) -> Lowered:
    """Lower one function. `block` is the number that a KV cache overflow reports."""
    return _Lowering(graph, backend, block).finish()


class _Lowering:
    def __init__(self, graph: Graph, backend: KernelBackend, block: int) -> None:
        self.graph, self.backend, self.kernels, self.block = graph, backend, backend.kernels, block
        self.fusion, self.inputs = Fusion(list(graph.results.values())), dict(graph.inputs)
        self.weights: list[tuple[Weight, relax.Var]] = []
        self.values: dict[tuple[Formula, Form], relax.Var] = {}
        self.bindings: list[relax.VarBinding] = []
        self.chunks = tirx.Var("chunks", "int64")

    def finish(self) -> Lowered:
        # All shards must run their collectives in the same order.
        collectives = [(x.op.number, x) for x in self.fusion.order if isinstance(x.op, Collective)]
        for _, x in sorted(collectives, key=lambda pair: pair[0]):
            self.value(x)
        results = [
            self.typed(x, [rows_of(x), *x.shape[1:]], _dtype(x))
            for x in self.graph.results.values()
        ]
        result = relax.Var("results", relax.TupleType([var.ty for var in results]))
        self.bindings.append(relax.VarBinding(result, relax.Tuple(results)))
        # Every target reads one file of weights, so their order must not depend on what is fused.
        stored = (x for x in self.fusion.order if isinstance(x.op, ParameterValue))
        places = {info_of(x).names[0]: place for place, x in enumerate(stored)}
        self.weights.sort(key=lambda pair: places.get(pair[0].parameter, len(places)))
        function = relax.Function(
            [*self.inputs.values(), *(var for _, var in self.weights)],
            relax.SeqExpr([relax.DataflowBlock(self.bindings)], result),
            result.ty,
        )
        # `num_input` spares each call the checks of the weights' shapes.
        function = self.backend.builder.normalize(function.with_attr("num_input", len(self.inputs)))
        return Lowered(function, list(self.inputs), [weight for weight, _ in self.weights])

    def value(self, x: Formula, form: Form = Form.PLAIN) -> relax.Var:
        """The variable that holds `x` in `form`. A plain value may have any shape, and has the
        dtype of the TVM operator that made it; `typed` fixes both."""
        x = unshaped(x)
        if (x, form) not in self.values:
            direct = form is Form.PLAIN or self._can_write(x, form)
            made = self._make(x, form) if direct else self._converted(self.plain(x), x, form)
            self.values[x, form] = made
        return self.values[x, form]

    def typed(self, x: Formula, shape: Sequence[int | tvm.ir.Expr], dtype: str) -> relax.Var:
        var = self.value(x)
        if str(var.ty.dtype) != dtype:
            var = self._bind(relax.op.astype(var, dtype), relax.TensorType(var.ty.shape, dtype))
        wanted = relax.TensorType(shape, dtype)
        if tvm_ffi.structural_equal(var.ty, wanted):
            return var
        return self._bind(relax.op.reshape(var, wanted.shape), wanted)

    def plain(self, x: Formula) -> relax.Var:
        """`x` as kernels read it: float32 [rows, size], or its own shape if it has no rows."""
        rows = rows_of(x)
        return self.typed(x, x.shape if rows is None else [rows, x.size], "float32")

    def _in_form(self, x: Formula, form: Form) -> relax.Var:
        return self.plain(x) if form is Form.PLAIN else self.value(x, form)

    def _can_write(self, x: Formula, form: Form) -> bool:
        """Whether the kernel that makes `x` can write this form, and no reader wants another."""
        if isinstance(x.op, Project):
            able = x.op.heads == 1 or x.size // x.op.heads % PANEL == 0
        else:
            able = isinstance(x.op, Primitive | Attend | Recur | TakeRows)
        return able and self._forms_read(x) == {form}

    def _forms_read(self, x: Formula) -> set[Form]:
        return {self._form_read_by(reader, x) for reader in self.fusion.readers(x)}

    def _form_read_by(self, x: Formula | None, source: Formula) -> Form:
        if x is not None and isinstance(x.op, ExpertProduct) and unshaped(x.inputs[0]) is source:
            return self.kernels.experts_read
        if x is not None and isinstance(x.op, TakeRows):
            forms = self._forms_read(x)
            return forms.pop() if len(forms) == 1 else Form.PLAIN
        if x is None or not isinstance(x.op, Project) or x.op.heads > 1 or self._is_prepared(x):
            return Form.PLAIN
        return self.kernels.form_for(self._packing(x.inputs[1], x.op.gated))

    def _make(self, x: Formula, form: Form) -> relax.Var:
        match x.op:
            case FunctionInput(var):
                return var
            case ParameterValue(info):
                return self._weight(x, layout="plain", shape=info.shape, dtype="float32")
            case RegroupRows():
                return self.value(x.inputs[0])
            case TakeRows():
                assert isinstance(self.kernels, CpuKernels)
                whole, numbers = x.inputs
                source = self._in_form(whole, form)
                kernel = self.kernels.take_rows(x.size, form)
                return self._call(kernel, "take_rows", [source, self.value(numbers)], x, form)
            case TvmExpr():
                return self._tvm_expr(x.op, x.inputs)
            case Project():
                return self._project(x, form)
            case ExpertProduct():
                return self._experts(x)
            case Lookup():
                _refuse_rotated(self.backend.layout, x.inputs[1:], "an embedding")
                packing = self._packing(x.inputs[1], gated=False)
                ids = self.typed(x.inputs[0], [rows_of(x)], "int32")
                arguments = [ids, self._matrix(x.inputs[1], packing)]
                return self._call(self.kernels.lookup(packing), "lookup", arguments, x)
            case Collective(function):
                ty = relax.TensorType([rows_of(x), x.size], "float32")
                return self._bind(
                    relax.call_dps_packed(function, (self.plain(x.inputs[0]),), ty), ty
                )
            case ChooseTokens():
                kernel = self.backend.add(
                    self.kernels.choose_tokens(x.inputs[0].size), "choose_tokens"
                )
                ty = relax.TensorType([rows_of(x)], "int32")
                arguments = [self.plain(x.inputs[0]), *map(self.value, x.inputs[1:])]
                return self._bind(relax.call_tir(kernel, arguments, ty), ty)
        if residual_sum := self.fusion.residual_sum(x):
            product, residual = residual_sum
            if isinstance(product.op, Project):
                return self._project(product, form, residual)
            return self._converted(self._experts(product, residual), x, form)
        return self._fused(x, form)

    def _fused(self, root: Formula, form: Form) -> relax.Var:
        group = self.fusion.group(root)
        arguments, x = list(map(self.plain, group.sources)), group.anchor
        if x is None:
            kernel = self.kernels.rowwise(group.program, form)
            return self._call(kernel, "rowwise", arguments, root, form)
        if isinstance(x.op, Attend):
            arguments += self._attention_state(x, x.op)
            attend = attrs.evolve(x.op, cache=x.op.cache and _ANY_CACHE, shares_cache=False)
            # Rounding keys and values does not repay an encoder's short texts.
            rounded = attend.cache is not None or self.graph.name == TOWER
            dtype = self.backend.cache_dtype if rounded else "float32"
            kernel = self.kernels.attention(attend, group.program, dtype, form)
            return self._call(kernel, "attention", arguments, root, form)
        assert isinstance(x.op, Recur)
        state = SlotState(self.kernels.slot_shape(x.op), "float32")
        arguments += [self._row_table(x), self._chunk_table(), self._state(x, state)]
        return self._call(
            self.kernels.scan(x.op, group.program, form), "scan", arguments, root, form
        )

    def _attention_state(self, x: Formula, attend: Attend) -> list[relax.Var]:
        if not attend.batched:
            return []
        if attend.cache is None:
            return [self._row_table(x), self._chunk_table()]
        if not attend.has_keys:
            self._write_first(attend.cache)
        assert attend.cache.writer is not None
        window = attend.cache.writer.window
        state = PagedState(*self.kernels.page(attend, self.backend.cache_dtype), window)
        table = self._input(PageTable(window), [self.chunks, tirx.Var("width", "int64")], "int32")
        arguments = [self._row_table(x), table, self._state(attend.cache, state)]
        if attend.has_keys:
            arguments.append(self._input(BlockNumber(self.block), [1], "int32"))
        if attend.has_keys and isinstance(self.kernels, CpuKernels):
            arguments.append(self._input(SkippedAttention(), [self.graph.tokens], "int32"))
        return arguments

    def _write_first(self, cache: KVCache) -> None:
        """Lower a cache's writer before its reader, since no data dependency orders the two."""
        for x in self.fusion.order:
            if isinstance(x.op, Attend) and x.op.cache is cache and x.op.has_keys:
                self.value(x)
        if cache not in self.backend.states:
            raise ValueError("the result of the layer that writes a KVCache must be used")

    def _row_table(self, x: Formula) -> relax.Var:
        if rows_of(x) is not self.graph.tokens:
            raise ValueError("an entry point sees only some rows, so it cannot attend or scan")
        return self._input(RowTable(), [self.graph.tokens, len(RowField)], "int32")

    def _chunk_table(self) -> relax.Var:
        return self._input(ChunkTable(), [self.chunks, len(ChunkField)], "int32")

    def _state(self, owner: object, state: PagedState | SlotState) -> relax.Var:
        """The argument for a state. Kernels write to it, although Relax sees only an input."""
        self.backend.states[owner] = state
        source = StateTensor(list(self.backend.states).index(owner))
        return self._input(source, [tirx.Var("count", "int64"), *state.shape], state.dtype)

    def _input(self, source: Input, shape: Sequence[int | tvm.ir.Expr], dtype: str) -> relax.Var:
        var = relax.Var(type(source).__name__.lower(), relax.TensorType(shape, dtype))
        return self.inputs.setdefault(source, var)

    def _project(self, x: Formula, form: Form, residual: Formula | None = None) -> relax.Var:
        assert isinstance(x.op, Project)
        source, parameter, *biases = x.inputs
        packing = self._packing(parameter, x.op.gated, x.op.heads)
        read = Form.PLAIN if x.op.heads > 1 else self.kernels.form_for(packing)
        if self._is_reordered(x):
            first = self._converted(self._reordered(source, parameter), source, read)
        elif isinstance(self.kernels, GpuKernels) and packing.rotated:
            kernel = self.kernels.rotate(source.size, read)
            first = self._call(kernel, "rotate", [self.plain(source)], source, read)
        else:
            first = self._in_form(source, read)
        arguments = [first, self._matrix(parameter, packing, read, x.op.heads)]
        arguments += [self._bias(bias, packing, x.op.heads) for bias in biases]
        if residual is not None:
            arguments.append(self.plain(residual))
        if low_rank := self._low_rank(parameter, packing):
            given = (self.plain(source), Form.PLAIN) if self._is_prepared(x) else (first, read)
            arguments += self._low_rank_operands(x, low_rank, *given)
        product = Product(
            operation=x.op,
            matrix=packing,
            biased=bool(biases),
            residual=residual is not None,
            form=form,
            low_rank=low_rank,
            float8_arithmetic=self.backend.layout.float8_arithmetic,
        )
        name = f"matmul_{parameter.shape[0]}x{packing.inputs}"
        return self._call(self.kernels.matmul(product), name, arguments, x, form)

    def _low_rank(self, parameter: Formula, packing: Packing) -> LowRank | None:
        info = info_of(parameter)
        whole = self.backend.layout.low_rank.get(info.names[0])
        return whole and for_rows(whole, rows_of_cut(info.cut, info.shape[0]), packing.outputs)

    def _low_rank_operands(
        self, x: Formula, sizes: LowRank, source: relax.Var, form: Form
    ) -> list[relax.Var]:
        name, width = info_of(x.inputs[1]).names[0], x.inputs[0].size
        down, up = (
            self._input(factor, [factor.words], "uint32")
            for factor in (Factor(name, False, width, sizes), Factor(name, True, x.size, sizes))
        )
        adapters, ty = self._row_adapters(x), relax.TensorType([rows_of(x), sizes.rank], "float32")
        kernel = self.backend.add(self.kernels.reduce_rank(sizes, width, form), "reduce_rank")
        return [adapters, self._bind(relax.call_tir(kernel, [source, adapters, down], ty), ty), up]

    def _row_adapters(self, x: Formula) -> relax.Var:
        rows = rows_of(x)
        if rows is not None and rows is self.graph.tokens:
            return self._input(RowAdapters(None), [rows], "int32")
        for source, var in self.graph.inputs.items():
            if isinstance(source, KeptRows) and var.ty.shape[0].same_as(rows):
                return self._input(Kept(RowAdapters(None)), [rows], "int32")
            if isinstance(source, Picks) and var.ty.shape[0].same_as(rows):
                return self._input(RowAdapters(source.entry_point), [rows], "int32")
        raise CheckpointError(
            f"An adapter changes {info_of(x.inputs[1]).names[0]}, whose rows are not tokens. Merge "
            "it instead, with `modelbay convert --lora-adapter`."
        )

    def _is_prepared(self, x: Formula) -> bool:
        """Whether a separate kernel reorders or rotates a matmul's input. On a CPU, the rotation is
        part of writing the form."""
        on_gpu = isinstance(self.kernels, GpuKernels)
        rotated = self._packing(x.inputs[1], gated=False).rotated
        return self._is_reordered(x) or (on_gpu and rotated)

    def _is_reordered(self, x: Formula) -> bool:
        return info_of(x.inputs[1]).names[0] in self.backend.layout.reordered

    def _reordered(self, x: Formula, parameter: Formula) -> relax.Var:
        """`x` with its columns permuted to match a reordered matrix."""
        order = self._weight(parameter, layout="order", shape=[x.size], dtype="int32")
        plain = self.plain(x)
        return self._bind(relax.op.take(plain, order, axis=1), plain.ty)

    def _converted(self, plain: relax.Var, like: Formula, form: Form) -> relax.Var:
        """Convert a plain value with the shape of `like` to `form`."""
        if form is Form.PLAIN:
            return plain
        copy = Program(sources=(ProgramInput((like.size,), True),), output=argument(0, [like.size]))
        return self._call(self.kernels.rowwise(copy, form), "reform", [plain], like, form)

    def _experts(self, x: Formula, residual: Formula | None = None) -> relax.Var:
        experts = x.op
        assert isinstance(experts, ExpertProduct)
        source, routing, *parameters = x.inputs
        if isinstance(self.kernels, GpuKernels):
            _refuse_rotated(self.backend.layout, parameters[:2], "experts on a GPU")
        up = self._packing(parameters[0], experts.up.gated, experts.count)
        down = self._packing(parameters[1], False, experts.count)
        arguments = [
            self._in_form(source, self.kernels.experts_read),
            self.plain(routing),
            self._matrix(parameters[0], up, Form.PLAIN, experts.chosen),
            self._matrix(parameters[1], down, None, experts.chosen),
        ]
        for bias, packing in zip(parameters[2:], (up, down), strict=False):
            arguments.append(self._bias(bias, packing, experts.chosen))
        if residual is not None:
            arguments.append(self.plain(residual))
        products = (
            Product(operation=experts.up, matrix=up, biased=len(parameters) > 2),
            Product(
                operation=Project(None, False),
                matrix=down,
                biased=len(parameters) > 3,
                residual=residual is not None,
            ),
        )
        return self._call(self.kernels.experts(experts.chosen, *products), "experts", arguments, x)

    def _tvm_expr(self, op: TvmExpr, inputs: Sequence[Formula]) -> relax.Var:
        lowered: Mapping[relax.Var, relax.Var] = {
            var: self.typed(x, var.ty.shape, str(var.ty.dtype))
            if isinstance(var.ty, relax.TensorType) and var.ty.shape is not None
            else self.value(x)
            for var, x in zip(op.variables, inputs, strict=True)
        }

        def replace(each: relax.Var | relax.GlobalVar) -> relax.Var | relax.GlobalVar:
            if each in self.graph.kernels:
                return self.backend.add(self.graph.kernels[each], each.name_hint)
            return lowered.get(each, each)

        value = tvm_ffi.structural_map(op.value, ((relax.Var, relax.GlobalVar), replace))
        return self._bind(value, op.ty)

    def _packing(self, parameter: Formula, gated: bool, stack: int = 1) -> Packing:
        return self.backend.layout.packing_of(info_of(parameter), gated, stack)

    def _matrix(
        self, parameter: Formula, packing: Packing, read: Form | None = None, chosen: int = 1
    ) -> relax.Var:
        """The argument for a packed matrix. `read` is the form of the kernel's first argument, if
        this matrix multiplies it."""
        return self._weight(
            parameter,
            layout="panels",
            shape=list(packing.shape),
            dtype="uint32",
            chosen=chosen,
            input_words=None if read is None else read.words if read.is_int8 else 0,
            **attrs.asdict(packing, recurse=False),
        )

    def _bias(self, parameter: Formula, packing: Packing, chosen: int) -> relax.Var:
        order = {"gated": packing.gated, "stack": packing.stack, "chosen": chosen}
        shape = [packing.padded_rows]
        return self._weight(parameter, layout="bias", shape=shape, dtype="float32", **order)

    def _weight(self, parameter: Formula, **form: Any) -> relax.Var:
        weight = Weight(parameter=info_of(parameter).names[0], **form)
        var = relax.Var("weight", relax.TensorType(weight.shape, weight.dtype))
        self.weights.append((weight, var))
        return var

    def _call(
        self,
        kernel: tirx.PrimFunc,
        name: str,
        arguments: list[relax.Var],
        like: Formula,
        form: Form = Form.PLAIN,
    ) -> relax.Var:
        rows = rows_of(like)
        _, shape, dtype = form.spec(name, 1 if rows is None else rows, like.size)
        ty = relax.TensorType(shape, dtype)
        return self._bind(relax.call_tir(self.backend.add(kernel, name), arguments, ty), ty, name)

    def _bind(self, value: tvm.ir.Expr, ty: relax.Type, name: str = "value") -> relax.Var:
        self.bindings.append(relax.VarBinding(var := relax.DataflowVar(name, ty), value))
        return var


def _refuse_rotated(layout: Layout, parameters: Sequence[Formula], reader: str) -> None:
    if any(format.rotated for x in parameters for format in layout.formats_of(info_of(x))):
        raise RequestError(f"Rotated weights cannot serve {reader}. Choose the quantization q8.")


def _dtype(x: Formula) -> str:
    return "int32" if isinstance(x.op, ChooseTokens) else "float32"
