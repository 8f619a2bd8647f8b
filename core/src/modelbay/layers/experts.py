"""A mixture of experts: the experts themselves, and the usual router in front of them."""

from collections.abc import Callable

from tvm.relax.frontend.nn import Module, Parameter, Tensor, op

from modelbay.layers.formula import (
    Argument,
    Elementwise,
    Formula,
    Number,
    argument,
    as_formula,
    in_order,
)
from modelbay.layers.linear import Linear
from modelbay.layers.operations import ExpertProduct, Project, check_rows, emit, has_rows_of
from modelbay.layers.within_row import gather, rowwise, top_k
from modelbay.plugin import Role, Routing


class ExpertMLPs(Module):
    """`count` expert MLPs. Each token runs only those that its router chose; no others are read.

    `forward(x, ids, weights)` takes [tokens, width], then int32 and float32 [tokens, chosen], and
    returns the weighted sum, [tokens, width]. `gate_up_proj` (`up_proj` if not `gated`) and
    `down_proj` hold the rows of one expert after another, as `Fuse` and then `Stack` leave them.

    `activation` is a name as for `Linear`, or an elementwise function of `Formula`s. The function
    takes `(gate, up)`, or `up` alone if not `gated`.
    """

    def __init__(
        self,
        width: int,
        inner: int,
        activation: str | Callable[..., Formula],
        *,
        count: int,
        gated: bool = True,
        bias: bool = False,
    ) -> None:
        self.width, self.inner, self.count, self.gated = width, inner, count, gated
        first = Linear(width, count * inner, bias=bias, gated=gated)
        setattr(self, "gate_up_proj" if gated else "up_proj", first)
        self.down_proj = Linear(inner, count * width, bias=bias)
        if not isinstance(activation, str):
            sums = [argument(side, ()) for side in range(2 if gated else 1)]
            steps = in_order([formula := as_formula(activation(*sums))])
            if any(x.shape or not isinstance(x.op, Argument | Number | Elementwise) for x in steps):
                raise ValueError("an expert's activation must be elementwise")
        self._up = Project(activation if isinstance(activation, str) else formula, gated)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        check_rows(self, x, self.width)
        if ids.ndim != 2 or ids.dtype != "int32" or not has_rows_of(ids, x):
            raise ValueError(f"ExpertMLPs takes ids of int32 [tokens, chosen], but got {ids}")
        check_rows(self, weights, chosen := ids.shape[1])
        up, down = self.gate_up_proj if self.gated else self.up_proj, self.down_proj
        routing = rowwise(lambda *parts: Formula.concat(parts), ids, weights)
        inputs = [x, routing, up.weight, down.weight, up.bias, down.bias]
        return emit(ExpertProduct(self.count, chosen, self.inner, self._up), inputs, x.shape)


class GroupedRouter(Linear):
    """A router configured by a `Routing`: [tokens, width] to the ids and weights for `ExpertMLPs`.

    With sigmoid scores, `e_score_correction_bias` affects which experts are chosen, but not their
    weights.
    """

    def __init__(self, width: int, routing: Routing) -> None:
        super().__init__(width, routing.count, role=Role.ROUTER)
        self.routing = routing
        if routing.sigmoid:
            self.e_score_correction_bias = Parameter((routing.count,), "float32")

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        routing, logits = self.routing, super().forward(x)
        scores = op.sigmoid(logits) if routing.sigmoid else op.softmax(logits)
        ranked = scores + self.e_score_correction_bias if routing.sigmoid else scores
        if routing.chosen_groups < routing.groups:
            ranked = rowwise(self._within_best_groups, ranked)
        ids = top_k(ranked, routing.chosen)
        weights = gather(scores, ids)
        if routing.renormalize:
            weights = weights / (op.sum(weights, axis=1, keepdims=True) + 1e-20)
        return ids, weights * routing.scale

    def _within_best_groups(self, scores: Formula) -> Formula:
        """Mask the scores of the experts outside the `chosen_groups` best groups."""
        routing, groups = self.routing, scores.reshape(self.routing.groups, -1)
        merits = groups.gather(groups.top_k(2)).sum() if routing.sigmoid else groups.max()
        last = merits.gather(merits.top_k(routing.chosen_groups))[-1]
        return (merits >= last)[:, None].where(groups, -1e30).reshape(-1)


class Experts(Module):
    """A mixture of gated `experts` with a softmax router, `gate`. It keeps [tokens, width].

    In `forward(x)`, each token runs the `chosen` highest-scoring of `count` experts. With
    `renormalize`, their weights add up to 1. For another router, write your own layer around
    `ExpertMLPs`.
    """

    def __init__(
        self, width: int, inner: int, activation: str, *, count: int, chosen: int, renormalize: bool
    ) -> None:
        if chosen > count:
            raise ValueError(f"Experts cannot choose {chosen} of {count}")
        self.gate = Linear(width, count, role=Role.ROUTER)
        self.experts = ExpertMLPs(width, inner, activation, count=count)
        self._chosen, self._renormalize = chosen, renormalize

    def forward(self, x: Tensor) -> Tensor:
        logits = self.gate(x)
        ids = top_k(logits, self._chosen)
        if self._renormalize:
            return self.experts(x, ids, op.softmax(gather(logits, ids)))
        return self.experts(x, ids, gather(op.softmax(logits), ids))
