"""Token shift: every version mixes each token's hidden state with the previous token's."""

from modelbay.layers import Recurrence, Tensor


def token_shift() -> Recurrence:
    """A layer that returns the previous token's hidden state, and zeros for the first token."""
    return Recurrence(lambda state, x: (state[0], (x,)), initial=[0.0])


def mix(x: Tensor, other: Tensor, share: Tensor) -> Tensor:
    """Interpolate linearly: `share` of `x`, and the rest of `other`."""
    return other + (x - other) * share
