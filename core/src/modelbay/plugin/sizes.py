"""The settings of layers that several families share, and that their configs spell alike."""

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
    """The sizes of a `LatentAttention`: DeepSeek's multi-head latent attention (MLA)."""

    heads: int
    rank: int
    """The size of the compressed keys and values (`kv_lora_rank`)."""
    query_rank: int | None
    """The size of the compressed queries (`q_lora_rank`); `None` if they are not compressed."""
    key_size: int
    """The size of the part of a key head without rope. The rotated part has `rope.dims`."""
    value_size: int
    rope: Rope
    scale: float
    """The factor on the attention scores."""

    @classmethod
    def read(cls, settings: Settings, *, context_length: int) -> Self:
        """Read `kv_lora_rank`, `q_lora_rank`, `qk_nope_head_dim`, `qk_rope_head_dim`, `v_head_dim`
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
        """The rules that map transformers' matrices to those of a layer named `self_attn`."""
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
    """The number of routed experts."""
    chosen: int
    """The number of experts for each token (top-k)."""
    groups: int = 1
    chosen_groups: int = 1
    """The experts form `groups` contiguous groups, and a token's experts come from this many."""
    sigmoid: bool = True
    """If true, the scores are sigmoids, a learned bias is added for the choice, and groups are
    ranked by their best two scores. Otherwise the scores are a softmax, and groups are ranked by
    their best score."""
    renormalize: bool = True
    """Whether the chosen experts' weights are normalized to sum to 1, before `scale` applies."""
    scale: float = 1.0
    GGUF_KEYS: ClassVar[Mapping[str, str]] = {
        "expert_count": "n_routed_experts",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor",
    }
    """The GGUF names of the keys that `read` takes, for `GgufImport.keys`."""

    @classmethod
    def read(cls, settings: Settings, **defaults: float) -> Self:
        """Read `n_routed_experts`, `num_experts_per_tok`, `n_group`, `topk_group`, `norm_topk_prob`
        and `routed_scaling_factor`. `defaults` are the family's values for those keys."""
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
    """The sizes of a `StateSpace`, which is Mamba-2's mixer."""

    heads: int
    head_size: int
    groups: int
    """The heads of a group share B and C, and are normalized together."""
    state_size: int
    conv_size: int
    activation: str = "silu"
    conv_bias: bool = True
    bias: bool = False
    step_limits: tuple[float, float] = (0, math.inf)
    """The range to which the time step is clamped; see `read_step_limits`."""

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
    """The range of a state-space layer's time step. transformers writes infinity either as a number
    or as `{"__float__": "Infinity"}`."""
    given = settings.values.get(key) or [0, math.inf]
    with contextlib.suppress(TypeError, ValueError, KeyError):
        least, most = (float(x["__float__"] if isinstance(x, dict) else x) for x in given)
        if isinstance(given, list) and 0 <= least < most:
            return least, most
    raise settings.error(key, "it must be the least and the greatest step")


def _without_nulls(settings: Settings) -> dict[str, object]:
    return {key: value for key, value in settings.values.items() if value is not None}
