"""Limits the prefill in a step, so that no request waits long for the step to end.

The unit of cost is one token at the start of a sequence. A later token costs more, since it attends
to all before it. The seconds per unit are measured from the steps themselves.
"""

import math

from modelbay.loading.budget import Budget

SHARED_SECONDS = 0.15
"""The target duration of a step that another request's reply waits for."""
ALONE_SECONDS = 0.6
"""The target for any other step. Longer steps are no faster, and delay a newly arrived request."""
_LEAST_SHARED = 16
"""With less prefill than this, a step does little but read the weights."""
_LEAST_MEASURED = 8
"""Cheaper steps do not update the estimate of the time, once there is one."""
_DOUBLING_DEPTH = 2.5
"""A token whose position is this many times the hidden size costs about twice the first."""


class PrefillCostModel:
    """Estimates what tokens cost, and how much cost fits in a step's target duration."""

    def __init__(self, budget: Budget, hidden_size: int, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        # An expert gets only some of a chunk's rows, so small chunks mostly unpack its weights.
        self._least_alone = chunk_size if budget.has_experts else chunk_size / 2
        total = max(sum(budget.page_bytes), 1) * _DOUBLING_DEPTH * hidden_size
        self._attention = [
            (window or math.inf, size / total)
            for window, size in zip(budget.windows, budget.page_bytes, strict=True)
        ]
        self._seconds: float | None = None

    def token_cost(self, depth: float) -> float:
        return 1 + sum(min(depth, window) * weight for window, weight in self._attention)

    def cost(self, start: int, count: int) -> float:
        return count * self.token_cost(start + count / 2)

    def tokens_for(self, cost: float, start: int) -> int:
        """About how many tokens from position `start` on can be computed for `cost`."""
        most = min(cost / self.token_cost(start), self._chunk_size)
        return math.ceil(min(cost / self.token_cost(start + most / 2), self._chunk_size))

    def allowance(self, decoding: float, shared: bool) -> float:
        """The prefill cost to allow in a step whose decode costs `decoding`.

        It is never less than `decoding`, so prompts do not starve on a slow model. `shared` says
        that another request's reply waits for the step.
        """
        if self._seconds is None:
            return math.inf
        seconds = SHARED_SECONDS if shared else ALONE_SECONDS
        least = _LEAST_SHARED if shared else max(_LEAST_SHARED, self._least_alone)
        return max(seconds / self._seconds - decoding, decoding, least)

    def observe(self, cost: float, seconds: float) -> None:
        """Update the seconds per unit: at once after a slower step, halfway after a faster one."""
        if cost >= _LEAST_MEASURED or self._seconds is None:
            each = max(seconds / cost, 1e-9)
            self._seconds = max(each, math.sqrt(each * (self._seconds or each)))
