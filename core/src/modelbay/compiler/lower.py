"""Replace a graph's abstract operations by a target's kernels, fusing as it goes.

Lowering starts at the result and asks for each value in the form that its reader wants. A kernel
that can write that form directly does, and that is all there is to fusion.
"""

import collections
from typing import Any

import attrs
import tvm
import tvm_ffi
from tvm import relax, tirx

from modelbay.compiler.kernels.choice import CpuKernels, GpuKernels
from modelbay.compiler.kernels.cpu.norm import reform
from modelbay.compiler.kernels.forms import Form, Product
from modelbay.compiler.kernels.gpu.sampling import choose_tokens
from modelbay.compiler.trace import Graph
from modelbay.layers import operations
from modelbay.layers.operations import Attend, Lookup, Mix, Normalize, Project, Recur
from modelbay.manifest import Weight
from modelbay.plugin import Role
from modelbay.quantization.layout import Layout
from modelbay.quantization.panels import Packing


@attrs.frozen(eq=False)
class Backend:
    """The choices that lowering needs, and the module that collects the kernels."""

    kernels: CpuKernels | GpuKernels
    layout: Layout
    builder: relax.BlockBuilder = attrs.field(factory=relax.BlockBuilder)
    added: dict[tirx.PrimFunc, relax.GlobalVar] = attrs.field(factory=dict)

    def add(self, kernel: tirx.PrimFunc, name: str) -> relax.GlobalVar:
        if kernel not in self.added:
            self.added[kernel] = self.builder.add_func(kernel, name)
        return self.added[kernel]


@attrs.frozen(eq=False)
class Lowered:
    function: relax.Function
    inputs: list[dict[str, Any]]
    weights: list[Weight]


def lower(graph: Graph, backend: Backend) -> Lowered:
    return _Lowering(graph, backend).finish()


def token_choice(vocabulary: int, backend: Backend) -> relax.Function:
    """(logits, draws) -> tokens, on a GPU."""
    rows = tirx.Var("rows", "int64")
    logits = relax.Var("logits", relax.TensorType([rows, vocabulary], "float32"))
    draws = relax.Var("draws", relax.TensorType([rows, 3], "float32"))
    kernel = backend.add(choose_tokens(vocabulary), "choose_tokens")
    tokens = relax.Var("tokens", relax.TensorType([rows], "int32"))
    binding = relax.VarBinding(tokens, relax.call_tir(kernel, [logits, draws], tokens.ty))
    body = relax.SeqExpr([relax.DataflowBlock([binding])], tokens)
    return backend.builder.normalize(relax.Function([logits, draws], body, tokens.ty))


class _Lowering:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph, self.backend, self.kernels = graph, backend, backend.kernels
        self.readers = collections.Counter(
            var for value in graph.bindings.values() for var in relax.analysis.free_vars(value)
        )
        self.inputs = {var: (needs, var) for needs, var in graph.inputs}
        self.weights: list[tuple[Weight, relax.Var]] = []
        self.values: dict[tuple[relax.Var, Form], relax.Var] = {}
        self.bindings: list[relax.VarBinding] = []

    def finish(self) -> Lowered:
        result = self.value(self.graph.result)
        inputs = [*self.graph.arguments, *(var for _, var in self.inputs.values())]
        function = relax.Function(
            [*inputs, *(var for _, var in self.weights)],
            relax.SeqExpr([relax.DataflowBlock(self.bindings)], result),
            result.ty,
        )
        # `num_input` spares each call the checks of the weights' shapes.
        function = self.backend.builder.normalize(function.with_attr("num_input", len(inputs)))
        needs = [needs for needs, _ in self.inputs.values()]
        return Lowered(function, needs, [weight for weight, _ in self.weights])

    def value(self, var: relax.Var, form: Form = Form.PLAIN) -> relax.Var:
        if (var, form) not in self.values:
            self.values[var, form] = self._make(var, form)
        return self.values[var, form]

    def _make(self, var: relax.Var, form: Form) -> relax.Var:
        operation, inputs = self._operation(var)
        if isinstance(operation, Normalize):  # Cheap enough to repeat for each form.
            kernel = self.kernels.normalize(operation, _width(var), len(inputs) == 3, form)
            return self._call(kernel, "normalize", [self.value(x) for x in inputs], var, form)
        if form is Form.PLAIN or self.readers[var] == 1:
            if isinstance(operation, Project):
                return self._project(operation, inputs, var, form)
            if isinstance(operation, Attend):
                return self._attend(operation, inputs, var, form)
        if form is not Form.PLAIN:
            return self._call(reform(_width(var), form), "reform", [self.value(var)], var, form)
        if isinstance(operation, Mix):
            return self._mix(operation, inputs, var)
        if isinstance(operation, Recur):
            return self._recur(operation, inputs, var)
        if isinstance(operation, Lookup):
            packing = self._packing(inputs[1], gated=False)
            kernel, matrix = self.kernels.lookup(packing), self._matrix(inputs[1], packing)
            return self._call(kernel, "lookup", [self.value(inputs[0]), matrix], var, form)
        if info := self.graph.parameters.get(var):
            plain = Weight(
                parameter=info.names[0], layout="plain", shape=info.shape, dtype="float32"
            )
            self.weights.append((plain, var))
        elif var in self.graph.bindings:
            fused = self._residual_sum(var)
            return self._keep(var) if fused is None else fused
        return var

    def _operation(self, var: relax.Var) -> tuple[operations.Operation | None, list[relax.Var]]:
        value = self.graph.bindings.get(var)
        return (value is not None and operations.read(value)) or (None, [])

    def _residual_sum(self, var: relax.Var) -> relax.Var | None:
        """`x + linear(...)` as one kernel, if that is what `var` is."""
        value = self.graph.bindings[var]
        if not operations.is_call(value, "relax.add"):
            return None
        left, right = value.args
        if left.same_as(right) or not tvm_ffi.structural_equal(left.ty, right.ty):
            return None
        for product, residual in ((right, left), (left, right)):
            operation, inputs = self._operation(product)
            fusable = isinstance(residual, relax.Var) and self.readers[product] == 1
            if fusable and isinstance(operation, Project):
                fused = self._project(operation, inputs, var, Form.PLAIN, residual)
                return self._bind(var, fused)
        return None

    def _project(
        self,
        operation: Project,
        inputs: list[relax.Var],
        var: relax.Var,
        form: Form,
        residual: relax.Var | None = None,
    ) -> relax.Var:
        x, parameter, *biases = inputs
        info = self.graph.parameters[parameter]
        packing = self._packing(parameter, operation.gated)
        if info.names[0] in self.backend.layout.reordered:
            x = self._reordered(x, parameter)
        read = self.kernels.form_for(packing)
        arguments = [self.value(x, read), self._matrix(parameter, packing, read)]
        arguments += [self._bias(bias, packing) for bias in biases]
        if residual is not None:
            arguments.append(self.value(residual))
        product = Product(
            operation=operation,
            matrix=packing,
            biased=bool(biases),
            residual=residual is not None,
            form=form,
        )
        name = f"matmul_{info.shape[0]}x{packing.inputs}"
        return self._call(self.kernels.matmul(product), name, arguments, var, form)

    def _reordered(self, x: relax.Var, parameter: relax.Var) -> relax.Var:
        """`x` with its columns in the order of a matrix's."""
        order = self._weight(parameter, layout="order", shape=[_width(x)], dtype="int32")
        taken = relax.op.take(self.value(x), order, axis=1)
        return self._bind(relax.DataflowVar("reordered", x.ty), taken)

    def _attend(
        self, operation: Attend, inputs: list[relax.Var], var: relax.Var, form: Form
    ) -> relax.Var:
        arguments, dtype = [self.value(x) for x in inputs], self.backend.layout.cache_dtype
        if operation.span is None:
            arguments[3] = self._pages(
                inputs[3], *self.kernels.page(operation, dtype), recurrent=False
            )
        kernel = self.kernels.attention(operation, dtype, form)
        return self._call(kernel, "attention", arguments, var, form)

    def _recur(self, operation: Recur, inputs: list[relax.Var], var: relax.Var) -> relax.Var:
        arguments = [self.value(x) for x in inputs]
        shape = self.kernels.state_shape(operation, _width(var))
        arguments[2] = self._pages(inputs[2], shape, "float32", recurrent=True)
        per_token = tuple(x.ty.ndim == 2 for x in inputs[3:])
        kernel = self.kernels.recurrence(operation, _width(var), per_token)
        return self._call(kernel, "recurrence", arguments, var, Form.PLAIN)

    def _pages(
        self, placeholder: relax.Var, shape: tuple[int, ...], dtype: str, recurrent: bool
    ) -> relax.Var:
        """A kernel writes to this argument, although Relax takes it for an input."""
        pages = relax.Var("pages", relax.TensorType([tirx.Var("pages", "int64"), *shape], dtype))
        needs = {"kind": "pages", "shape": list(shape), "dtype": dtype, "recurrent": recurrent}
        self.inputs[placeholder] = needs, pages
        return pages

    def _mix(self, operation: Mix, inputs: list[relax.Var], var: relax.Var) -> relax.Var:
        up = self._packing(inputs[2], gated=True, stack=operation.count)
        down = self._packing(inputs[3], gated=False, stack=operation.count)
        kernel = self.kernels.experts(operation, up, down)
        matrices = [
            self._matrix(inputs[2], up, Form.PLAIN, operation.chosen),
            self._matrix(inputs[3], down, None, operation.chosen),
        ]
        arguments = [self.value(inputs[0]), self.value(inputs[1]), *matrices]
        return self._call(kernel, "experts", arguments, var, Form.PLAIN)

    def _keep(self, var: relax.Var) -> relax.Var:
        """Leave any other operator to TVM."""
        value = self.graph.bindings[var]
        lowered = {source: self.value(source) for source in relax.analysis.free_vars(value)}

        def replace(node: Any) -> Any:
            if node in self.graph.kernels:
                return self.backend.add(self.graph.kernels[node], node.name_hint)
            return lowered.get(node, node)

        return self._bind(
            var, tvm_ffi.structural_map(value, ((relax.Var, relax.GlobalVar), replace))
        )

    def _packing(self, parameter: relax.Var, gated: bool, stack: int = 1) -> Packing:
        return self.backend.layout.packing_of(self.graph.parameters[parameter], gated, stack)

    def _matrix(
        self, parameter: relax.Var, packing: Packing, read: Form | None = None, chosen: int = 1
    ) -> relax.Var:
        """`read` is the form of the kernel's first argument, if the matrix multiplies that."""
        if self.graph.parameters[parameter].role == Role.EMBEDDING.value:
            read = None  # A tied head shares the lookup's weight.
        return self._weight(
            parameter,
            layout="panels",
            shape=list(packing.shape),
            dtype="uint32",
            chosen=chosen,
            input_words=None if read is None else read.words if read.is_int8 else 0,
            **attrs.asdict(packing, recurse=False),
        )

    def _bias(self, parameter: relax.Var, packing: Packing, chosen: int = 1) -> relax.Var:
        order = {"gated": packing.gated, "stack": packing.stack, "chosen": chosen}
        shape = [packing.padded_rows]
        return self._weight(parameter, layout="bias", shape=shape, dtype="float32", **order)

    def _weight(self, parameter: relax.Var, **form: Any) -> relax.Var:
        weight = Weight(parameter=self.graph.parameters[parameter].names[0], **form)
        var = relax.Var("weight", relax.TensorType(weight.shape, weight.dtype))
        self.weights.append((weight, var))
        return var

    def _call(
        self,
        kernel: tirx.PrimFunc,
        name: str,
        arguments: list[relax.Var],
        like: relax.Var,
        form: Form,
    ) -> relax.Var:
        _, shape, dtype = form.spec(name, like.ty.shape[0], _width(like))
        result = relax.TensorType(shape, dtype)
        call = relax.call_tir(self.backend.add(kernel, name), arguments, result)
        return self._bind(relax.DataflowVar(name, result), call)

    def _bind(self, var: relax.Var, value: tvm.ir.Expr) -> relax.Var:
        self.bindings.append(relax.VarBinding(var, value))
        return var


def _width(var: relax.Var) -> int:
    return int(var.ty.shape[1])
