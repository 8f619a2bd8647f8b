"""Tensor parallelism, as a pass over a finished graph.

A matrix that ends a branch, such as attention's output projection, is split along its inputs, and
the shards' results are summed. Working backwards from there, each node computes only the part that
is still needed: some heads of an attention or a scan, some rows of a matrix. A value that every
shard needs whole is computed by all of them.
"""

import collections
from collections.abc import Collection, Iterable, Sequence

import attrs

from modelbay.compiler import boxes
from modelbay.compiler.boxes import Box, between, runs, whole
from modelbay.compiler.columns import find_columns
from modelbay.compiler.graph import Collective, Graph, ParameterValue, info_of
from modelbay.errors import RequestError
from modelbay.layers.formula import Concat, Formula, Primitive, Slice, in_order, node, resized
from modelbay.layers.operations import Attend, ExpertProduct, Project, Recur
from modelbay.manifest import JOIN_SHARDS, SUM_SHARDS, Cut, ParameterInfo, share_of
from modelbay.plugin import Role

Span = tuple[int, int]


def shard_graph(graph: Graph, rank: int, count: int, reordered: Collection[str]) -> Graph:
    """The graph of shard `rank` of `count`. The `reordered` matrices keep all their inputs."""
    order = in_order(graph.results.values())
    summed = {x for x in order if _can_sum(x, count) and _name(x) not in reordered}
    while True:  # All shards must agree on their collectives.
        plans = [_Plan(graph, order, summed, each, count) for each in range(count)]
        met = [set(plan.collectives) for plan in plans]
        if disputed := set.union(*met) - set.intersection(*met):
            if not summed:
                return graph
            summed -= disputed & summed or summed
        elif idle := {x for x in summed if not any(plan.saves_work(x) for plan in plans)}:
            summed -= idle
        else:
            return plans[rank].rewritten()


def cut_parameters(graphs: Iterable[Graph]) -> list[ParameterInfo]:
    """The parameters' parts that a shard holds. Each may be cut in only one way, because the worker
    finds a weight by its name."""
    found: dict[str, ParameterInfo] = {}
    for x in in_order(result for graph in graphs for result in graph.results.values()):
        if isinstance(x.op, ParameterValue):
            info = x.op.info
            if found.setdefault(info.names[0], info).cut != info.cut:
                raise RequestError(
                    f"This model cannot be split into shards: layers that split in different ways "
                    f"share {info.names[0]}. Use pipeline_parallel_stages instead."
                )
    return [info for info in found.values() if info.cut]


def _name(product: Formula) -> str:
    return info_of(product.inputs[1]).names[0]


def _divides(size: int, count: int) -> bool:
    return all(start < stop for start, stop in (share_of(size, n, count) for n in range(count)))


def _is_head(x: Formula) -> bool:
    roles = (Role.HEAD.value, Role.EMBEDDING.value)
    return isinstance(x.op, Project) and info_of(x.inputs[1]).role in roles


def _can_sum(x: Formula, count: int) -> bool:
    return x.op == Project(None, False) and not _is_head(x) and _divides(x.inputs[0].size, count)


class _Plan:
    """The part of each node that one shard computes."""

    def __init__(
        self, graph: Graph, order: Sequence[Formula], summed: set[Formula], rank: int, count: int
    ) -> None:
        self.graph, self.order, self.summed = graph, order, summed
        self.rank, self.count = rank, count
        self.collectives: dict[Formula, str] = {}
        """The nodes whose parts are summed or joined across the shards, with the function's
        name."""
        self.made: dict[Formula, Box] = {}
        self.read: dict[Formula, list[Box]] = {}
        """For each node, the box that it reads of each input. Weights count as whole here."""
        wanted = {x: whole(x.shape) for x in graph.results.values()}
        for x in reversed(order):
            if x in wanted:
                self.made[x], self.read[x] = self._needs(x, wanted[x])
                for each, box in zip(x.inputs, self.read[x], strict=True):
                    if all(box):
                        wanted[each] = boxes.union(wanted.get(each, box), box)

    def saves_work(self, product: Formula) -> bool:
        """Whether splitting this matrix along its inputs also splits an operation before it."""

        def is_whole(x: Formula) -> bool:
            return x not in self.made or self.made[x] == whole(x.shape)

        before = in_order(product.inputs[:1], is_whole)
        narrowed = (not is_whole(x) and not isinstance(x.op, Primitive) for x in before)
        return product in self.collectives and any(narrowed)

    def rewritten(self) -> Graph:
        new: dict[Formula, Formula] = {}
        for number, x in enumerate(self.order):
            if x in self.made:
                parts = zip(x.inputs, self.read[x], strict=True)
                inputs = [boxes.selected(new[e], self.made[e], box) for e, box in parts if all(box)]
                new[x] = self._narrowed(x, inputs)
                if x in self.collectives:
                    new[x] = node(Collective(self.collectives[x], number), (new[x],), x.shape)
        return attrs.evolve(self.graph, results={n: new[x] for n, x in self.graph.results.items()})

    def _share(self, size: int) -> Span:
        return share_of(size, self.rank, self.count)

    def _needs(self, x: Formula, wanted: Box) -> tuple[Box, list[Box]]:
        """The box that this shard computes of `x` to cover `wanted`, and the boxes it reads."""
        everything, inputs = whole(x.shape), [whole(each.shape) for each in x.inputs]
        match x.op:
            case Primitive():
                return boxes.primitive_inputs(x, wanted)
            case ExpertProduct() if _divides(x.op.inner, self.count):
                self.collectives[x] = SUM_SHARDS
            case Project(heads=1) if wanted != everything:
                return wanted, inputs
            case Project(heads=1) if x in self.summed:
                self.collectives[x] = SUM_SHARDS
                inputs[0] = (1, between(*self._share(x.inputs[0].size)))
            case Project(heads=1) if _is_head(x) and _divides(x.size, self.count):
                self.collectives[x] = JOIN_SHARDS
            case Project(heads=heads) if heads > 1:
                own = _groups(wanted[1], x.size // heads)
                inputs[0] = (1, _members(own, x.inputs[0].size // heads))
                return (1, _members(own, x.size // heads)), inputs
            case Attend(shares_cache=False):
                return _by_head(x, x.op.heads, wanted)
            case Recur(heads=int(heads)):
                return _by_head(x, heads, wanted)
            case Recur() if (columns := find_columns(x.op)) is not None:
                own = wanted[columns.output_axis]
                if narrow := columns.for_shard(own.bit_count()):
                    cuts = zip(inputs, narrow[1], strict=True)
                    inputs = [
                        box if axis is None else resized(box, axis, own) for box, axis in cuts
                    ]
                    return resized(everything, columns.output_axis, own), inputs
        return everything, inputs

    def _narrowed(self, x: Formula, inputs: list[Formula]) -> Formula:
        op, shape = x.op, boxes.sizes(self.made[x])
        match op:
            case Slice():
                return inputs[0]
            case Concat(axis):
                return Formula.concat(inputs, axis)
            case Project():
                return self._product(x, op, inputs)
            case ExpertProduct() if x in self.collectives:
                return self._experts(x, op, inputs)
            case Attend() if shape != x.shape:
                op = attrs.evolve(op, heads=shape[1], kv_heads=inputs[1].shape[1])
            case Recur(heads=int()):
                op = attrs.evolve(op, heads=shape[1])
            case Recur() if shape != x.shape:
                columns = find_columns(op)
                narrow = columns and columns.for_shard(shape[columns.output_axis])
                assert narrow
                op = narrow[0]
        return node(op, tuple(inputs), shape)

    def _product(self, x: Formula, op: Project, inputs: list[Formula]) -> Formula:
        source, matrix, *bias = inputs
        if self.collectives.get(x) == SUM_SHARDS:
            matrix = _part(matrix, columns=self._share(x.inputs[0].size))
            return node(op, (source, matrix, *(bias if self.rank == 0 else ())), x.shape)
        own = between(*self._share(x.size)) if x in self.collectives else self.made[x][1]
        if own == between(0, x.size):
            return node(op, tuple(inputs), x.shape)
        if op.heads > 1:
            heads = _groups(own, x.size // op.heads)
            rows = _members(heads, matrix.shape[0] // op.heads)
            op = attrs.evolve(op, heads=heads.bit_count())
        else:
            rows = own | own << x.size if op.gated else own
        parts = (_part(each, runs(rows)) for each in (matrix, *bias))
        return node(op, (source, *parts), (1, own.bit_count()))

    def _experts(self, x: Formula, op: ExpertProduct, inputs: list[Formula]) -> Formula:
        """Every shard takes a slice of every expert, so the work is balanced for any routing."""
        (source, routing, up, down, *biases), (start, stop) = inputs, self._share(op.inner)
        rows = [(at + start, at + stop) for at in range(0, up.shape[0], op.inner)]
        parts = [_part(up, rows), _part(down, columns=(start, stop))]
        if biases:
            parts += [_part(biases[0], rows), *(biases[1:] if self.rank == 0 else ())]
        return node(attrs.evolve(op, inner=stop - start), (source, routing, *parts), x.shape)


def _by_head(x: Formula, heads: int, wanted: Box) -> tuple[Box, list[Box]]:
    """Split an attention or a scan by head; the result is as for `_Plan._needs`.

    An input's first axis, after that of the tokens, has an entry for each head or group of heads.
    """
    assert isinstance(x.op, Attend | Recur)
    axes = [int(per_row) for per_row in x.op.takes_rows(len(x.inputs))]
    groups = [heads // each.shape[axis] for each, axis in zip(x.inputs, axes, strict=True)]
    own = wanted[1]
    # Kernels need the same number of heads in every group.
    while uneven := [size for size in groups if not _is_even(own, size)]:
        own = _members(_groups(own, uneven[0]), uneven[0])
    inputs = zip(x.inputs, axes, groups, strict=True)
    read = [resized(whole(each.shape), axis, _groups(own, size)) for each, axis, size in inputs]
    return resized(whole(x.shape), 1, own), read


def _counts(entries: int, size: int) -> collections.Counter[int]:
    return collections.Counter(n // size for run in runs(entries) for n in range(*run))


def _is_even(entries: int, size: int) -> bool:
    return len(set(_counts(entries, size).values())) == 1


def _groups(entries: int, size: int) -> int:
    """The bit mask of the groups, of `size` consecutive entries each, that `entries` touches."""
    return sum(1 << group for group in _counts(entries, size))


def _members(groups: int, size: int) -> int:
    """The bit mask of all the entries in these groups."""
    return sum(between(start * size, stop * size) for start, stop in runs(groups))


def _part(parameter: Formula, rows: Sequence[Span] = (), columns: Span | None = None) -> Formula:
    info = info_of(parameter)
    rows = rows or [(0, info.shape[0])]
    width = [columns[1] - columns[0]] if columns else info.shape[1:]
    shape = [sum(stop - start for start, stop in rows), *width]
    return node(
        ParameterValue(attrs.evolve(info, shape=shape, cut=Cut(rows, columns))), (), tuple(shape)
    )
