"""Mamba (Gu and Dao, 2023) and Mamba-2: decoders without attention."""

from modelbay.layers import (
    Batch,
    CausalConv,
    Embedding,
    Formula,
    Head,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    Parameter,
    RMSNorm,
    Scan,
    State,
    StateSpace,
    Tensor,
    op,
    rowwise,
)
from modelbay.plugin import Role, StateSpaceSizes
from modelbay_mamba.config import MambaConfig, SelectiveScanSizes


def step(
    state: Formula, x: Formula, dt: Formula, a: Formula, b: Formula, c: Formula
) -> tuple[Formula, Formula]:
    """One token of the selective scan. `state` and `a` are [state size, channels]."""
    state = (dt * a).exp() * state + b.outer(dt * x)
    return state, c @ state


class SelectiveScan(Module):
    def __init__(self, width: int, sizes: SelectiveScanSizes) -> None:
        self.sizes, channels, size, rank = sizes, sizes.channels, sizes.state_size, sizes.step_rank
        self.in_proj = Linear(width, 2 * channels, bias=sizes.bias)
        self.conv1d = CausalConv(channels, sizes.conv_size, bias=sizes.conv_bias)
        self.x_proj = Linear(channels, rank + 2 * size, role=Role.SENSITIVE)
        self.dt_proj = Linear(rank, channels, bias=True, role=Role.SENSITIVE)
        self.A_log = Parameter((size, channels), "float32")
        self.D = Parameter((channels,), "float32")
        self.scan = Scan(step, State((size, channels)))
        self.out_proj = Linear(channels, width, bias=sizes.bias)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        sizes, rank = self.sizes, self.sizes.step_rank
        x, gate = op.split(self.in_proj(hidden), 2, axis=1)
        x = rowwise(lambda row: row.activate(sizes.activation), self.conv1d(x, batch))
        dt, b, c = op.split(self.x_proj(x), [rank, rank + sizes.state_size], axis=1)
        dt, a = op.softplus(self.dt_proj(dt)), op.negative(op.exp(self.A_log))
        return self.out_proj((self.scan(batch, x, dt, a, b, c) + self.D * x) * op.silu(gate))


class Block(Module):
    def __init__(self, config: MambaConfig) -> None:
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mixer: Module
        if isinstance(config.mixer, StateSpaceSizes):
            self.mixer = StateSpace(config.hidden_size, config.mixer, config.norm_eps)
        else:
            self.mixer = SelectiveScan(config.hidden_size, config.mixer)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return x + self.mixer(self.norm(x), batch)


class Mamba(LanguageModel):
    def __init__(self, config: MambaConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
