"""Decides which nodes of a graph are fused into one kernel.

A kernel computes one node, its root. It absorbs every primitive that nothing else reads. It may
also absorb one attention or scan, and the primitives before that become its prologue.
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
    """The nodes that one kernel computes."""

    program: Program
    sources: list[Formula]
    """The nodes that the kernel reads, in the order of `program.sources`."""
    anchor: Formula | None
    """The group's attention or scan, if it has one."""


def unshaped(x: Formula) -> Formula:
    """The node behind any reshapes of `x`, which has the same memory."""
    return unshaped(x.inputs[0]) if isinstance(x.op, ReshapeTerm) else x


class Fusion:
    """Answers questions about fusion for the graph that computes `results`."""

    def __init__(self, results: Sequence[Formula]) -> None:
        self.order = in_order(results)
        self._readers: dict[Formula, list[Formula | None]] = collections.defaultdict(list)
        for x in self.order:
            for each in x.inputs:
                self._readers[each].append(x)
        for x in results:
            self._readers[x].append(None)

    def readers(self, x: Formula) -> list[Formula | None]:
        """The nodes that read `x` or a reshape of it, once per use. `None` is the caller."""
        found: list[Formula | None] = []
        for reader in self._readers[x]:
            if reader is not None and isinstance(reader.op, ReshapeTerm):
                found += self.readers(reader)
            else:
                found.append(reader)
        return found

    def residual_sum(self, x: Formula) -> tuple[Formula, Formula] | None:
        """(product, residual) if `x` adds a residual to the output of a matmul or of experts."""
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
        """The kernel that computes `root`, which is a primitive, an attention or a scan."""
        own, anchor = {root}, None if isinstance(root.op, Primitive) else root
        # If other kernels repeat this view, they read its input too. Absorbing that input here
        # could then run a scan twice.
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
