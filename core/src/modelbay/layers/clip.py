"""CLIP's vision transformer, which many families put in front of a language model."""

from tvm.relax.frontend.nn import Module, ModuleList, Parameter, Tensor, op

from modelbay.layers.attention import attend
from modelbay.layers.linear import Linear
from modelbay.layers.mlp import MLP
from modelbay.layers.norm import LayerNorm
from modelbay.plugin import Role


class ClipTower(Module):
    """float32 [pictures, 3, size, size] to [pictures * patches, width], without the class token.

    `layers` counts the layers that run: one less than the checkpoint has, if the features are
    those of its last layer but one. `modelbay.plugin.clip_rules` maps transformers' tensors to it.
    """

    def __init__(
        self,
        width: int,
        *,
        inner: int,
        heads: int,
        layers: int,
        image_size: int,
        patch_size: int,
        activation: str = "quick_gelu",
        eps: float = 1e-5,
    ) -> None:
        if image_size % patch_size or width % heads:
            raise ValueError("ClipTower needs patches that tile the image, and whole heads")
        self.width, self.patch_size, self.side = width, patch_size, image_size // patch_size
        span = self.side**2 + 1
        self.patch_embedding = Linear(3 * patch_size**2, width, role=Role.VISION)
        self.class_embedding = Parameter((width,), "float32")
        self.position_embedding = Parameter((span, width), "float32")
        self.pre_norm = LayerNorm(width, eps)
        self.layers = ModuleList(
            [_Layer(width, inner, heads, span, activation, eps) for _ in range(layers)]
        )

    def forward(self, pixels: Tensor) -> Tensor:
        count, side, patch, width = pixels.shape[0], self.side, self.patch_size, self.width
        # A convolution whose stride is its size is a matrix product over the patches.
        patches = pixels.reshape(count, 3, side, patch, side, patch).permute_dims(0, 2, 4, 1, 3, 5)
        x = self.patch_embedding(patches.reshape(count * side**2, 3 * patch**2))
        first = op.broadcast_to(self.class_embedding, (count, 1, width))
        x = op.concat([first, x.reshape(count, side**2, width)], dim=1) + self.position_embedding
        x = self.pre_norm(x.reshape(count * (side**2 + 1), width))
        for layer in self.layers:
            x = layer(x)
        _, features = op.split(x.reshape(count, side**2 + 1, width), [1], axis=1)
        return features.reshape(count * side**2, width)


class _Layer(Module):
    def __init__(
        self, width: int, inner: int, heads: int, span: int, activation: str, eps: float
    ) -> None:
        self.layer_norm1 = LayerNorm(width, eps)
        self.self_attn = _FullAttention(width, heads, span)
        self.layer_norm2 = LayerNorm(width, eps)
        self.mlp = MLP(width, inner, activation, role=Role.VISION)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.layer_norm1(x))
        return x + self.mlp(self.layer_norm2(x))


class _FullAttention(Module):
    """Each run of `span` rows attends to the whole of itself."""

    def __init__(self, width: int, heads: int, span: int) -> None:
        self.heads, self.span = heads, span
        self.qkv_proj = Linear(width, 3 * width, bias=True, role=Role.VISION)
        self.out_proj = Linear(width, width, bias=True, role=Role.VISION)

    def forward(self, x: Tensor) -> Tensor:
        rows, width = x.shape
        qkv = self.qkv_proj(x).reshape(rows, 3 * self.heads, width // self.heads)
        q, k, v = op.split(qkv, 3, axis=1)
        return self.out_proj(attend(q, k, v, None, span=self.span).reshape(rows, width))
