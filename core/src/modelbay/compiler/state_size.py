"""Measures a traced model's KV cache and recurrent state, before a target pads them."""

from collections import Counter
from collections.abc import Iterable

import tvm

from modelbay.compiler.graph import Graph
from modelbay.layers.formula import in_order
from modelbay.layers.operations import Attend, Recur
from modelbay.manifest.states import StateSize


def state_size(graphs: Iterable[Graph]) -> StateSize:
    per_token: Counter[int | None] = Counter()
    slot_bytes = 0
    for x in in_order(x for graph in graphs for x in graph.results.values()):
        op = x.op
        if isinstance(op, Attend) and op.cache is not None and op.has_keys:
            per_token[op.window] += op.kv_heads * (
                op.head_dim + op.value_dim * (not op.values_in_keys)
            )
        elif isinstance(op, Recur):
            for update, dtype in zip(op.updates, op.dtypes, strict=True):
                slot_bytes += (op.heads or 1) * update.size * tvm.DataType(dtype).itemsize
    return StateSize(list(per_token.items()), slot_bytes)
