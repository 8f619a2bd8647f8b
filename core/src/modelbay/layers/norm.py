"""Normalization over the last axis, or over groups within it."""

from tvm.relax.frontend.nn import Module, Parameter, Tensor

from modelbay.layers.formula import Formula
from modelbay.layers.within_row import rowwise


class _Norm(Module):
    weight: Parameter | None
    bias: Parameter | None = None

    def __init__(
        self, width: int, eps: float, *, centre: bool, offset: float, groups: int, weight: bool
    ) -> None:
        if width % groups:
            raise ValueError(f"{type(self).__name__} cannot cut {width} into {groups} groups")
        self.width, self.eps, self.groups = width, eps, groups
        self.centre, self.offset = centre, offset
        self.weight = Parameter((width,), "float32") if weight else None

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[-1]
        if x.ndim < 2 or x.dtype != "float32" or not isinstance(size, int) or size != self.width:
            name = type(self).__name__
            raise ValueError(f"{name} takes float32 [tokens, ..., {self.width}], but got {x}")
        parameters = [each for each in (self.weight, self.bias) if each is not None]
        return rowwise(self._normalize, x, *parameters)

    def _normalize(self, row: Formula, *parameters: Formula) -> Formula:
        x = row.reshape(*row.shape[:-1], self.groups, -1) if self.groups > 1 else row
        if self.centre:
            x = x - x.mean(keepdims=True)
        x = (x * (1 / ((x * x).mean(keepdims=True) + self.eps).sqrt())).reshape(*row.shape)
        if self.weight is not None:
            x = x * (parameters[0] + self.offset if self.offset else parameters[0])
        return x if self.bias is None else x + parameters[-1]


class RMSNorm(_Norm):
    """`x / sqrt(mean(x²) + eps) * (weight + offset)`, for `x` of [tokens, ..., width].

    With `groups`, the last axis is split into that many equal parts, each normalized separately.
    """

    def __init__(
        self, width: int, eps: float, *, offset: float = 0.0, groups: int = 1, weight: bool = True
    ) -> None:
        super().__init__(width, eps, centre=False, offset=offset, groups=groups, weight=weight)


class LayerNorm(_Norm):
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, for [tokens, ..., width].

    With `groups`, the last axis is split into that many equal parts, each normalized separately.
    """

    def __init__(
        self, width: int, eps: float, *, bias: bool = True, groups: int = 1, weight: bool = True
    ) -> None:
        super().__init__(width, eps, centre=True, offset=0.0, groups=groups, weight=weight)
        self.bias = Parameter((width,), "float32") if bias else None
