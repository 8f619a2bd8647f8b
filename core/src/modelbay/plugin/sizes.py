"""The settings of layers that several families have, as their configs spell them alike."""

import contextlib
import math
from collections.abc import Mapping
from typing import ClassVar, Self

import attrs

from modelbay.errors import CheckpointError
from modelbay.manifest.rope import Rope
from modelbay.plugin.config import Settings
from modelbay.plugin.mapping import Fuse, Regroup, Rename, Rule, Split, Transpose
from modelbay.plugin.rope_config import read_rope


@attrs.frozen(kw_only=True)
class Latent:
    """The sizes of a `LatentAttention`."""

    heads: int
    rank: int
    query_rank: int | None
    """The queries pass through a latent of their own, unless it is `None`."""
    key_size: int
    """Of a head's part that is not rotated. The other has `rope.dims`."""
    value_size: int
    rope: Rope
    scale: float
    """It multiplies the scores."""

    @classmethod
    def read(cls, settings: Settings, *, context_length: int) -> Self:
        """From `kv_lora_rank`, `q_lora_rank`, `qk_nope_head_dim`, `qk_rope_head_dim`, `v_head_dim`
        and the rope's keys."""
        settings.require("attention_bias", False)
        key_size = settings.size("qk_nope_head_dim", 128)
        rope = read_rope(
            settings,
            head_dim=settings.size("qk_rope_head_dim", 64),
            context_length=context_length,
            interleaved=settings.flag("rope_interleave", True),
        )
        scaling = settings.section(
            "rope_scaling" if "rope_scaling" in settings else "rope_parameters"
        )
        gain = 1 + 0.1 * scaling.number("mscale_all_dim", 0) * math.log(max(rope.factor, 1))
        return cls(
            heads=settings.size("num_attention_heads"),
            rank=settings.size("kv_lora_rank", 512),
            query_rank=settings.optional_size("q_lora_rank", 1536),
            key_size=key_size,
            value_size=settings.size("v_head_dim", 128),
            rope=rope,
            scale=gain**2 * (key_size + rope.dims) ** -0.5,
        )

    def rules(self) -> list[Rule]:
        """They map transformers' matrices to those of a layer named `self_attn`."""
        queries = "q_a_proj" if self.query_rank else "q_proj"
        sizes = self.key_size, self.value_size
        return [
            Fuse("self_attn.in_proj", parts=(queries, "kv_a_proj_with_mqa")),
            Regroup("kv_b_proj", sizes),
            Split("kv_b_proj", ("keys", "v_b_proj"), [self.heads * size for size in sizes]),
            Transpose("self_attn.keys", matrices=self.heads),
            Rename("self_attn.keys", "self_attn.k_b_proj"),
        ]


@attrs.frozen(kw_only=True)
class Routing:
    """How a `GroupedRouter` chooses experts."""

    count: int
    chosen: int
    groups: int = 1
    chosen_groups: int = 1
    """A token's experts all lie in so many groups of neighbours."""
    sigmoid: bool = True
    """Sigmoid scores have a learned bias for the choice, and a group counts its best two.
    Otherwise they are a softmax, and a group counts its best."""
    renormalize: bool = True
    scale: float = 1.0
    GGUF_KEYS: ClassVar[Mapping[str, str]] = {
        "expert_count": "n_routed_experts",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor",
    }

    @classmethod
    def read(cls, settings: Settings, **defaults: float) -> Self:
        """From `n_routed_experts`, `num_experts_per_tok`, `n_group`, `topk_group`,
        `norm_topk_prob` and `routed_scaling_factor`. `defaults` are a family's, by those keys."""
        own = Settings({**defaults, **_without_nulls(settings)}, settings.source)
        count, chosen = own.size("n_routed_experts"), own.size("num_experts_per_tok")
        groups, chosen_groups = own.size("n_group", 1), own.size("topk_group", 1)
        if count % groups or (groups > 1 and count // groups < 2):
            raise own.error("n_group", f"it must cut the {count} experts into groups of 2 or more")
        if chosen_groups > groups:
            raise own.error("topk_group", f"there are only {groups} groups")
        if chosen > (within := count // groups * chosen_groups):
            raise own.error("num_experts_per_tok", f"a token has only {within} to choose from")
        return cls(
            count=count,
            chosen=chosen,
            groups=groups,
            chosen_groups=chosen_groups,
            renormalize=own.flag("norm_topk_prob", True),
            scale=own.positive("routed_scaling_factor", 1),
        )


@attrs.frozen(kw_only=True)
class StateSpaceSizes:
    """Of a `StateSpace`."""

    heads: int
    head_size: int
    groups: int
    """The heads of each share B and C, and are normalized together."""
    state_size: int
    conv_size: int
    activation: str = "silu"
    conv_bias: bool = True
    bias: bool = False
    step_limits: tuple[float, float] = (0, math.inf)
    """The least and the greatest step size; see `read_step_limits`."""

    def __attrs_post_init__(self) -> None:
        if self.heads % self.groups:
            raise CheckpointError(
                f"config.json has {self.heads} state-space heads, which is not a multiple of its "
                f"{self.groups} groups. Restore the publisher's file."
            )


def is_cross_encoder(settings: Settings) -> bool:
    """Whether config.json describes a classifier with one label, as a reranker is."""
    match settings.values.get("architectures"):
        case [str(name)] if name.endswith("ForSequenceClassification"):
            return settings.size("num_labels", len(settings.section("id2label").values) or 2) == 1
    return False


def read_step_limits(settings: Settings, key: str = "time_step_limit") -> tuple[float, float]:
    """Of a state-space layer. transformers writes an infinity in two ways."""
    given = settings.values.get(key) or [0, math.inf]
    with contextlib.suppress(TypeError, ValueError, KeyError):
        least, most = (float(x["__float__"] if isinstance(x, dict) else x) for x in given)
        if isinstance(given, list) and 0 <= least < most:
            return least, most
    raise settings.error(key, "it must be the least and the greatest step")


def _without_nulls(settings: Settings) -> dict[str, object]:
    return {key: value for key, value in settings.values.items() if value is not None}
