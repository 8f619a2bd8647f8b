"""Normalization of each row."""

from tvm.relax.frontend.nn import Module, Parameter, Tensor

from modelbay.layers.operations import Normalize, check_rows, emit


class RMSNorm(Module):
    """`x / sqrt(mean(x²) + eps) * (weight + offset)`."""

    def __init__(self, width: int, eps: float, *, offset: float = 0.0) -> None:
        self.operation = Normalize(eps, centre=False, offset=offset)
        self.weight = Parameter((width,), "float32")

    def forward(self, x: Tensor) -> Tensor:
        check_rows(self, x, self.weight.shape[0])
        return emit(self.operation, [x, self.weight], x.shape)


class LayerNorm(Module):
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`."""

    def __init__(self, width: int, eps: float, *, bias: bool = True) -> None:
        self.operation = Normalize(eps, centre=True, offset=0.0)
        self.weight = Parameter((width,), "float32")
        self.bias = Parameter((width,), "float32") if bias else None

    def forward(self, x: Tensor) -> Tensor:
        check_rows(self, x, self.weight.shape[0])
        return emit(self.operation, [x, self.weight, self.bias], x.shape)
