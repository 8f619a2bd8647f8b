"""Skips the work on rows that no entry point reads, such as all but the last row of a prompt.

A row matters to other rows only through the state that it writes. So after the last layer that
writes any, the step goes on with the rows that are read, and every later call is given only those.
"""

from collections.abc import Iterable, Sequence

import attrs
from tvm import relax, tirx

from modelbay.compiler.graph import Collective, FunctionInput, Graph, TakeRows, rows_of
from modelbay.layers.formula import Formula, Primitive, in_order, node
from modelbay.layers.operations import Attend, ExpertProduct, Project
from modelbay.manifest.inputs import KeptRows, Stream


@attrs.frozen(eq=False)
class Pruned:
    """The block in which the unread rows are dropped."""

    number: int
    """The block's index."""
    graph: Graph
    skips_attention: bool
    """Whether that block's attention, too, is needed only for the kept rows."""


def prune(blocks: Sequence[Graph], entry_points: Iterable[Graph]) -> Pruned | None:
    if not all(name.isidentifier() for block in blocks for name in block.results):
        return None  # The host reads every row of such a stream, for example a tap.
    for number, block in reversed(list(enumerate(blocks))):
        order = in_order(block.results.values())
        mixers = [x for x in order if _mixes_rows(x)]
        if all(isinstance(x.op, Attend) and not x.op.has_keys for x in mixers):
            continue
        graph = _with_streams_of(block, [*blocks[number + 1 :], *entry_points])
        operands = set(in_order(each for x in mixers for each in x.inputs))
        skips = not any(isinstance(x.op, Attend) for x in operands)
        return Pruned(number, _narrowed(graph, mixers), skips)
    return None


def _mixes_rows(x: Formula) -> bool:
    """Whether `x` may read across rows. An operator that is left to TVM is assumed to."""
    within_row = FunctionInput | Primitive | Project | ExpertProduct | Collective
    return rows_of(x) is not None and not isinstance(x.op, within_row)


def _with_streams_of(block: Graph, later: Sequence[Graph]) -> Graph:
    """Make the block pass on the earlier streams that are read after it, to prune them too."""
    inputs, results, written = dict(block.inputs), dict(block.results), set(block.results)
    for graph in later:
        for stream, var in graph.inputs.items():
            if isinstance(stream, Stream) and stream.name not in written:
                shape = [int(size) for size in list(var.ty.shape)[1:]]
                ty = relax.TensorType([block.tokens, *shape], "float32")
                own = inputs.setdefault(stream, relax.Var(stream.name, ty))
                results[stream.name] = node(FunctionInput(own, block.tokens), (), (1, *shape))
        written.update(graph.results)
    return attrs.evolve(block, inputs=inputs, results=results)


def _narrowed(block: Graph, mixers: Sequence[Formula]) -> Graph:
    """The block, computing only the kept rows after its last operations that mix rows.

    Rows are dropped only just before a matmul. The block then fuses into the same kernels as its
    neighbours, and those are compiled once.
    """
    rows = tirx.Var("kept", "int64")
    var = relax.Var("kept", relax.TensorType([rows], "int32"))
    take, numbers = TakeRows(rows), node(FunctionInput(var, rows), (), (1,))
    whole, after_mixers = set(in_order(mixers)), set(mixers)
    narrow: dict[Formula, Formula] = {}

    def kept(x: Formula) -> Formula:
        return x if rows_of(x) is None else narrow.get(x, node(take, (x, numbers), x.shape))

    for x in in_order(block.results.values()):
        if x in whole or after_mixers.isdisjoint(x.inputs):
            continue
        after_mixers.add(x)
        if isinstance(x.op, Project | ExpertProduct) or any(each in narrow for each in x.inputs):
            narrow[x] = node(x.op, tuple(map(kept, x.inputs)), x.shape)
    results = {name: kept(x) for name, x in block.results.items()}
    return attrs.evolve(block, inputs=block.inputs | {KeptRows(): var}, results=results)
