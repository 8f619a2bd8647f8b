"""How much prefill fits a step, so that no request waits long for the step to end.

Work is counted in tokens at the start of a sequence. A later token costs more, since it attends to
all before it. How long that unit takes is learnt from the steps themselves.
"""

import math

from modelbay.loading.budget import Budget

SHARED_SECONDS = 0.15
"""For a step that another request's reply waits for."""
ALONE_SECONDS = 0.6
"""For any other. Longer steps are no faster, and a request that arrives must wait for one."""
_LEAST_SHARED = 16
"""With less prefill than this, a step does little but read the weights."""
_LEAST_MEASURED = 8
_DOUBLING_DEPTH = 2.5
"""A token this many times the hidden size deep costs about twice as much as the first."""


class Pacer:
    def __init__(self, budget: Budget, hidden_size: int, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        # Each expert sees only a part of a chunk, and its weights are unpacked for so few rows.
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
        """About how many tokens from `start` on cost so much."""
        most = min(cost / self.token_cost(start), self._chunk_size)
        return math.ceil(min(cost / self.token_cost(start + most / 2), self._chunk_size))

    def allowance(self, decoding: float, shared: bool) -> float:
        """The prefill to add to a step whose replies cost `decoding`. However slow the model, it
        is no less than that, so prompts never starve."""
        if self._seconds is None:
            return math.inf
        seconds = SHARED_SECONDS if shared else ALONE_SECONDS
        least = _LEAST_SHARED if shared else max(_LEAST_SHARED, self._least_alone)
        return max(seconds / self._seconds - decoding, decoding, least)

    def observe(self, cost: float, seconds: float) -> None:
        """A slow step is believed at once, a quick one by half."""
        if cost >= _LEAST_MEASURED or self._seconds is None:
            each = max(seconds / cost, 1e-9)
            self._seconds = max(each, math.sqrt(each * (self._seconds or each)))
