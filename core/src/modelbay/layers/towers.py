"""The vision transformers that many families put in front of a language model."""

from tvm.relax.frontend.nn import Module, ModuleList, Parameter, Tensor, op, spec

from modelbay.layers.attention import attend
from modelbay.layers.batch import Batch, Patches
from modelbay.layers.linear import Linear
from modelbay.layers.mlp import MLP, GatedMLP
from modelbay.layers.norm import LayerNorm, RMSNorm
from modelbay.layers.within_row import rotate, rowwise
from modelbay.plugin import GridSizes, Role, Rope, TowerSizes, axial_rope


class TowerLayer(Module):
    """A pre-norm layer of bidirectional attention and an MLP. It keeps [patches, width].

    Args:
        gated: use a `GatedMLP` and RMS norms, in place of an `MLP` and layer norms.
        rope: rotates queries and keys by the rows and columns in `patches`.
        windows: each patch attends only within its window in `patches`.
        span: without `windows`, attention stays within each `span` rows; by default, all rows.
    """

    def __init__(
        self,
        sizes: TowerSizes,
        *,
        gated: bool = False,
        bias: bool = True,
        rope: Rope | None = None,
        windows: bool = False,
        span: int | None = None,
    ) -> None:
        norm, mlp = (RMSNorm, GatedMLP) if gated else (LayerNorm, MLP)
        self.layer_norm1 = norm(sizes.width, sizes.norm_eps)
        self.self_attn = _TowerAttention(sizes, bias, rope, windows, span)
        self.layer_norm2 = norm(sizes.width, sizes.norm_eps)
        self.mlp = mlp(sizes.width, sizes.inner, sizes.activation, bias=bias, role=Role.VISION)

    def forward(self, x: Tensor, patches: Batch | None = None) -> Tensor:
        x = x + self.self_attn(self.layer_norm1(x), patches)
        return x + self.mlp(self.layer_norm2(x))


class _TowerAttention(Module):
    def __init__(
        self, sizes: TowerSizes, bias: bool, rope: Rope | None, windows: bool, span: int | None
    ) -> None:
        self.heads, self.rope, self.windows, self.span = sizes.heads, rope, windows, span
        self.qkv_proj = Linear(sizes.width, 3 * sizes.width, bias=bias, role=Role.VISION)
        self.out_proj = Linear(sizes.width, sizes.width, bias=bias, role=Role.VISION)

    def forward(self, x: Tensor, patches: Batch | None) -> Tensor:
        rows, width = x.shape
        qkv = self.qkv_proj(x).reshape(rows, 3 * self.heads, width // self.heads)
        q, k, v = op.split(qkv, 3, axis=1)
        if patches is not None:
            q, k = rotate(q, self.rope, patches), rotate(k, self.rope, patches)
        windows = patches if self.windows else None
        y = attend(q, k, v, windows, both_ways=True, cache=False, span=self.span)
        return self.out_proj(y.reshape(rows, width))


class ClipTower(Module):
    """CLIP's vision tower: float32 [pictures, 3, size, size] to [pictures * patches, width].

    The result omits the class token. `layers` is the number of layers to run: one less than the
    checkpoint has, if the features come from its second-to-last layer. `modelbay.plugin.clip_rules`
    maps transformers' tensors to it.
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
        sizes = TowerSizes(
            width=width,
            inner=inner,
            heads=heads,
            layers=layers,
            patch_size=patch_size,
            activation=activation,
            norm_eps=eps,
        )
        self.layers = ModuleList([TowerLayer(sizes, span=span) for _ in range(layers)])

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


class SiglipTower(Module):
    """SigLIP's vision tower: the patches of a square picture to [tokens, merge * merge, width].

    `TowerSizes.patches` cuts the picture into those patches, and `modelbay.plugin.siglip_rules`
    maps transformers' tensors to the tower.
    """

    def __init__(self, sizes: TowerSizes) -> None:
        self.sizes, width = sizes, sizes.width
        self.patch_embedding = Linear(3 * sizes.patch_size**2, width, bias=True, role=Role.VISION)
        self.position_embedding = Parameter((sizes.side**2, width), "float32")
        self.layers = ModuleList([TowerLayer(sizes) for _ in range(sizes.layers)])
        self.post_layernorm = LayerNorm(width, sizes.norm_eps)

    def inputs(self) -> dict[str, spec.Tensor]:
        """The tower's inputs, for `picture_inputs` to return."""
        return {"pixels": spec.Tensor([self.sizes.side**2, self.patch_embedding.inputs], "float32")}

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.patch_embedding(pixels) + self.position_embedding
        for layer in self.layers:
            x = layer(x)
        return self.post_layernorm(x).reshape(-1, self.sizes.merge**2, self.sizes.width)


class GridTower(Module):
    """A vision tower for pictures of any size, which takes the arrays of `GridSizes.prepare`.

    It returns what `embed_picture` must. The features of `deep_layers` become the streams "deep_0",
    "deep_1" and so on.
    """

    def __init__(self, sizes: GridSizes, outputs: int) -> None:
        self.sizes, width = sizes, sizes.width
        inputs = 3 * sizes.frames * sizes.patch_size**2
        self.patch_embed = Linear(inputs, width, bias=sizes.patch_bias, role=Role.VISION)
        if sizes.table_side:
            self.pos_embed = Parameter((sizes.table_side**2, width), "float32")
        rope = axial_rope(width // sizes.heads, sizes.theta)
        windows = [sizes.window > 0 and n not in sizes.whole_layers for n in range(sizes.layers)]
        self.blocks = ModuleList(
            [TowerLayer(sizes, gated=sizes.gated, rope=rope, windows=each) for each in windows]
        )
        self.merger = _Merger(sizes, outputs, width)
        self.deepstack_merger_list = ModuleList(
            [_Merger(sizes, outputs, sizes.merge**2 * width) for _ in sizes.deep_layers]
        )

    def inputs(self) -> dict[str, spec.Tensor | Patches]:
        """The tower's inputs, for `picture_inputs` to return."""
        inputs = {
            "pixels": spec.Tensor(["patches", self.patch_embed.inputs], "float32"),
            "patches": Patches("patches"),
        }
        if self.sizes.table_side:
            inputs["corners"] = spec.Tensor(["patches", 4], "int32")
            inputs["shares"] = spec.Tensor(["patches", 4], "float32")
        return inputs | ({"order": spec.Tensor(["tokens"], "int32")} if self.sizes.window else {})

    def forward(self, pixels: Tensor, patches: Batch, **others: Tensor) -> dict[str, Tensor]:
        x, deep = self.patch_embed(pixels), []
        if self.sizes.table_side:
            nearest = op.take(self.pos_embed, others["corners"], axis=0)
            x = rowwise(lambda x, shares, rows: x + shares @ rows, x, others["shares"], nearest)
        for number, block in enumerate(self.blocks):
            x = block(x, patches)
            if number in self.sizes.deep_layers:
                deep.append(self.deepstack_merger_list[self.sizes.deep_layers.index(number)](x))
        made = {"hidden": self.merger(x)} | {f"deep_{n}": each for n, each in enumerate(deep)}
        if self.sizes.window:  # The patches were sorted by window, so restore the tokens' order.
            return {name: op.take(each, others["order"], axis=0) for name, each in made.items()}
        return made


class _Merger(MLP):
    """Merges the patches of each token. Its norm covers one patch, or all of a token's patches."""

    def __init__(self, sizes: GridSizes, outputs: int, normed: int) -> None:
        joined = sizes.merge**2 * sizes.width
        super().__init__(joined, joined, "gelu", outputs=outputs, role=Role.VISION)
        self.norm = (RMSNorm if sizes.gated else LayerNorm)(normed, sizes.norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(
            self.norm(x.reshape(-1, self.norm.width)).reshape(-1, self.fc1.inputs)
        )
