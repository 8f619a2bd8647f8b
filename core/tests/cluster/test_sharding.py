"""The sharding pass, without Ray: each shard is a thread, and together they equal the whole."""

import contextlib
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest
import tiny
import tvm_ffi

from modelbay.cluster.cutting import cut_weights
from modelbay.cluster.parts import ParallelLayout
from modelbay.compiler.graph import build_graph
from modelbay.compiler.library import lower_model, write_objects
from modelbay.compiler.trace import trace_model
from modelbay.layers import (
    Attention,
    CausalConv,
    Embedding,
    ExpertMLPs,
    GatedMLP,
    Head,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    Parameter,
    RMSNorm,
    Scan,
    State,
    attend,
    gather,
    op,
    top_k,
)
from modelbay.manifest import JOIN_SHARDS, SUM_SHARDS
from modelbay.pipeline.weights.random import write_random_weights
from modelbay.plugin import ModelConfig, Role, Rope
from modelbay.quantization.schemes import SCHEMES
from modelbay.runtime import ffi
from modelbay.runtime.reservation import Reservation
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Step
from modelbay.runtime.threads import ThreadPool
from modelbay.target import ISAS

WIDTH, VOCABULARY = 64, 300
ISA = ISAS["portable"]  # It compiles the soonest.


class UnevenAttention(Module):
    """Neither 2 nor 3 divides its key heads, and these end inside groups of 32 columns."""

    def __init__(self):
        rope = Rope(dims=20)
        self.own = Attention(WIDTH, heads=7, kv_heads=7, head_dim=20, rope=rope, output_bias=True)
        self.grouped = Attention(WIDTH, heads=10, kv_heads=5, head_dim=20, rope=rope, qkv_bias=True)

    def forward(self, x, batch):
        x = x + self.own(x, batch)
        return x + self.grouped(x, batch)


class HeadProducts(Module):
    """Latent attention: all heads share one key, and each has matrices and a sink of its own."""

    def __init__(self):
        self.q_proj, self.latent_proj = Linear(WIDTH, 6 * 16), Linear(WIDTH, 32)
        self.k_up, self.v_up = Linear(16, 32, heads=6), Linear(32, 16, heads=6, bias=True)
        self.sinks, self.o_proj = Parameter((6,), "float32"), Linear(6 * 16, WIDTH)

    def forward(self, x, batch):
        q = self.k_up(self.q_proj(x)).reshape(batch.tokens, 6, 32)
        latent = batch.streams["latent"] = self.latent_proj(x).reshape(batch.tokens, 1, 32)
        y = attend(q, latent, latent, batch, sinks=self.sinks)
        return x + self.o_proj(self.v_up(y.reshape(batch.tokens, -1)))


class HeadScan(Module):
    """Linear attention behind a convolution. Pairs of heads share keys; queries are a stream."""

    def __init__(self):
        self.in_proj, self.conv = Linear(WIDTH, 9 * 32), CausalConv(9 * 32, 4, bias=True)
        self.rate, self.norm = Parameter((6,), "float32"), RMSNorm(32, 1e-5)
        self.scan, self.out_proj = Scan(self.step, State((32, 32)), heads=6), Linear(6 * 32, WIDTH)

    @staticmethod
    def step(memory, q, k, v, rate):
        memory = memory * (-rate).exp() + k.outer(v)
        return memory, q @ memory

    def forward(self, x, batch):
        kv = op.silu(self.conv(self.in_proj(x), batch)).reshape(batch.tokens, 9, 32)
        y = self.scan(batch, batch.streams["latent"], *op.split(kv, [3], axis=1), self.rate)
        return x + self.out_proj(self.norm(y).reshape(batch.tokens, -1))


class ChannelScan(Module):
    """Mamba's: no heads, and in the middle a matrix that reads every channel."""

    def __init__(self):
        self.in_proj, self.x_proj = Linear(WIDTH, 192), Linear(192, 16)
        self.rates = Parameter((8, 192), "float32")
        self.scan, self.out_proj = Scan(self.step, State((8, 192))), Linear(192, WIDTH)

    @staticmethod
    def step(memory, x, bc, rates):
        memory = memory * (-rates).exp() + bc[:8].outer(x)
        return memory, bc[8:] @ memory

    def forward(self, x, batch):
        inner = op.tanh(self.in_proj(x))
        return x + self.out_proj(self.scan(batch, inner, op.tanh(self.x_proj(inner)), self.rates))


class BiasedExperts(Module):
    def __init__(self):
        self.router = Linear(WIDTH, 4, role=Role.ROUTER)
        self.experts = ExpertMLPs(WIDTH, 96, lambda g, u: g.sigmoid() * u, count=4, bias=True)
        self.shared = GatedMLP(WIDTH, 176, "silu", bias=True)

    def forward(self, x, batch):
        ids = top_k(scores := op.sigmoid(self.router(x)), 2)
        return x + self.experts(x, ids, gather(scores, ids)) + self.shared(x)


class Model(LanguageModel):
    def __init__(self):
        self.embed_tokens, self.norm = Embedding(VOCABULARY, WIDTH), RMSNorm(WIDTH, 1e-5)
        kinds = UnevenAttention, HeadProducts, HeadScan, ChannelScan, BiasedExperts
        self.layers = ModuleList([kind() for kind in kinds])
        self.lm_head = Head(WIDTH, VOCABULARY, tied_to=self.embed_tokens)


@pytest.fixture(scope="module")
def lowered():
    sizes = {"heads": 1, "kv_heads": 1, "head_dim": 1, "context_length": 128}
    config = ModelConfig(layers=5, hidden_size=WIDTH, vocab_size=VOCABULARY, **sizes)
    traced = trace_model(Model(), config)
    graphs = traced.map(lambda each: build_graph(each, traced.parameters))
    return functools.cache(functools.partial(lower_model, graphs, "", SCHEMES["q0f32"].layout, ISA))


def logits_of(manifest, folder, front):
    """A prompt and two more steps. As on a cluster, the whole model's library embeds the tokens."""
    ids, room, logits = tiny.random_ids(70), Reservation(manifest, 1, 70), []
    embedding, blocks = (
        LocalRunner(calls, path, path / "weights.bin", VOCABULARY, room.capacity)
        for calls, path in (front, (attrs.evolve(manifest, embed=None), folder))
    )
    with contextlib.closing(ThreadPool(1)) as pool, pool.attached():
        for start, stop in itertools.pairwise([0, 68, 69, 70]):
            step = Step([room.chunk(0, ids, start, stop)], logits=range(stop - start))
            logits.append(
                blocks.run(attrs.evolve(step, streams=embedding.run(step).streams)).logits
            )
    return np.concatenate(logits)


def in_threads(work, count):
    """The results of `work(rank)`, with sums and joins among the threads."""
    barrier, parts, own = threading.Barrier(count, timeout=60), [None] * count, threading.local()

    def collective(combine):
        def call(part, result):
            parts[own.rank] = ffi.read(part)
            barrier.wait()
            ffi.write(result, combine(parts))
            barrier.wait()

        return call

    def run(rank):
        own.rank = rank
        return work(rank)

    for name, combine in ((SUM_SHARDS, sum), (JOIN_SHARDS, np.hstack)):
        tvm_ffi.register_global_func(name, collective(combine), override=True)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.cluster  # For the time that four compilations take.
def test_three_shards_give_the_logits_of_the_whole(lowered, tmp_path):
    module, whole = lowered(None)
    write_objects(module, ISA, tmp_path, whole)
    write_random_weights(whole, tmp_path / "weights.bin")
    shards, front = [], (attrs.evolve(whole, blocks=[], entry_points={}), tmp_path)
    for part in ParallelLayout(shards=3).parts(whole):
        (folder := tmp_path / str(part.rank)).mkdir()
        module, manifest = lowered(part.shard)
        write_objects(module, ISA, folder, manifest)
        with (folder / "weights.bin").open("wb") as file:
            for offset, piece in cut_weights(whole, tmp_path / "weights.bin", part.of(manifest)):
                file.seek(offset)
                file.write(piece)
        shards.append((part.of(manifest), folder, front))

    expected = logits_of(whole, tmp_path, front)
    assert expected.std() > 0.5
    for logits in in_threads(lambda rank: logits_of(*shards[rank]), 3):
        np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_two_shards_each_hold_about_half_of_every_block(lowered):
    def sizes(manifest):
        """The weights and the state of each block, and the head's weights."""
        calls = [*manifest.blocks, manifest.entry_points["logits"]]
        weights = [sum(manifest.weights[n].nbytes for n in call.weights) for call in calls]
        states = [sum(manifest.states[n].nbytes for n in call.states) for call in calls]
        return np.array(weights), np.array(states)

    (weights, states), *shards = (sizes(lowered(each)[1]) for each in (None, (0, 2), (1, 2)))
    for own_weights, own_states in shards:
        assert (own_weights < 0.7 * weights).all()
        # Every shard keeps the one latent of the second block.
        assert list(own_states > 0.7 * states) == [False, True, False, False, False, False]
