"""Every version mixes each token's row with the one before it."""

from modelbay.layers import Recurrence, Tensor


def token_shift() -> Recurrence:
    return Recurrence(lambda state, x: (state[0], (x,)), initial=[0.0])


def mix(x: Tensor, other: Tensor, share: Tensor) -> Tensor:
    """With this share of `x`."""
    return other + (x - other) * share
