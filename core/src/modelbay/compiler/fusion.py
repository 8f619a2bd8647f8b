"""Which nodes of a graph run in one kernel.

A kernel makes one node, its root. It takes in every primitive that nothing else reads, and may
take one attention or scan, with the primitives before that as its prologue.
"""

import collections
from collections.abc import Sequence

import attrs

from modelbay.compiler.graph import rows_of
from modelbay.compiler.kernels.program import RESULT, Program, ProgramInput
from modelbay.layers.formula import (
    VIEWS,
    Elementwise,
    Formula,
    Primitive,
    ReshapeTerm,
    argument,
    in_order,
    node,
    substitute,
)
from modelbay.layers.operations import Attend, ExpertProduct, Project, Recur


@attrs.frozen
class FusionGroup:
    program: Program
    sources: list[Formula]
    """The nodes that the program's sources stand for."""
    anchor: Formula | None
    """Its attention or scan."""


def unshaped(x: Formula) -> Formula:
    """The node that has the same memory."""
    return unshaped(x.inputs[0]) if isinstance(x.op, ReshapeTerm) else x


class Fusion:
    def __init__(self, results: Sequence[Formula]) -> None:
        self.order = in_order(results)
        self._readers: dict[Formula, list[Formula | None]] = collections.defaultdict(list)
        for x in self.order:
            for each in x.inputs:
                self._readers[each].append(x)
        for x in results:
            self._readers[x].append(None)

    def readers(self, x: Formula) -> list[Formula | None]:
        """In any shape, once for each use. `None` is the function's caller."""
        return [
            each
            for reader in self._readers[x]
            for each in (self.readers(reader) if _is_reshape(reader) else [reader])  # type: ignore[arg-type]
        ]

    def residual_sum(self, x: Formula) -> tuple[Formula, Formula] | None:
        """The product and the residual, if `x` is `residual + linear(...)`, or experts'."""
        if x.op != Elementwise("add") or any(
            each.shape != x.shape or rows_of(each) is None for each in x.inputs
        ):
            return None
        for term, residual in (x.inputs[::-1], x.inputs):
            product = unshaped(term)
            plain = isinstance(product.op, Project) and product.op.heads == 1
            if (plain or isinstance(product.op, ExpertProduct)) and self.readers(product) == [x]:
                return product, residual
        return None

    def group(self, root: Formula) -> FusionGroup:
        """Of a primitive, an attention or a scan."""
        own, anchor = {root}, None if isinstance(root.op, Primitive) else root
        # Other kernels that repeat this view read what lies behind it, and a scan must run once.
        readers = (x.op for x in self.readers(root) if x is not None)
        repeated = isinstance(root.op, VIEWS) and any(
            isinstance(op, Primitive | Attend | Recur) for op in readers
        )
        for x in () if repeated else reversed(self.order[: self.order.index(root)]):
            if own.issuperset(self._readers[x]):
                if isinstance(x.op, Primitive):
                    own.add(x)
                elif anchor is None and isinstance(x.op, Attend | Recur):
                    own.add(anchor := x)

        def is_leaf(x: Formula) -> bool:
            # Views and constants cost next to nothing, so every kernel that reads one repeats it.
            free = isinstance(x.op, VIEWS) or rows_of(x) is None
            return not (isinstance(x.op, Primitive) and (x in own or free))

        operands = () if anchor is None else anchor.inputs
        sources = [
            x for x in in_order([*operands, root], is_leaf) if is_leaf(x) and x is not anchor
        ]
        leaves = {x: argument(number, x.shape) for number, x in enumerate(sources)}
        if anchor is not None:
            leaves[anchor] = node(RESULT, (), anchor.shape)
        *inputs, output = substitute([*operands, root], leaves)
        program = Program(
            sources=tuple(ProgramInput(x.shape, rows_of(x) is not None) for x in sources),
            inputs=tuple(
                x if rows_of(operand) is None else x.reshape(*x.shape[1:])
                for x, operand in zip(inputs, operands, strict=True)
            ),
            output=output,
        )
        return FusionGroup(program, sources, anchor)


def _is_reshape(x: Formula | None) -> bool:
    return x is not None and isinstance(x.op, ReshapeTerm)
