from modelbay.layers import (
    Attention,
    CausalConv,
    Embedding,
    ExpertMLPs,
    Formula,
    GatedMLP,
    Head,
    KVCache,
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
    rotate,
    rowwise,
    spec,
    tuned,
)
from modelbay.plugin import Role

WIDTH, KEY, VALUE = 64, 96, 192


def parameter(*shape):
    return Parameter(shape, "float32")


class Model(LanguageModel):
    def __init__(self, config, *blocks):
        self.embed_tokens = Embedding(config.vocab_size, WIDTH)
        self.layers = ModuleList(blocks)
        self.norm = RMSNorm(WIDTH, 1e-6)
        self.lm_head = Head(WIDTH, config.vocab_size)


class First(Module):
    def __init__(self):
        self.norm, self.mlp = RMSNorm(WIDTH, 1e-6), GatedMLP(WIDTH, 96, "silu")
        self.values = Linear(WIDTH, 2 * VALUE)

    def forward(self, x, batch):
        normed = self.norm(x)
        batch.streams["values"] = self.values(normed).reshape(batch.tokens, 2, VALUE)
        return x + self.mlp(normed)


class Mixer(Module):
    """A matrix of 96 by 192 for each of two heads, whose values come from the first block."""

    def __init__(self):
        self.norm = RMSNorm(WIDTH, 1e-6)
        self.qk, self.decay = Linear(WIDTH, 4 * KEY), parameter(2, KEY)
        self.scan = Scan(self.step, State((KEY, VALUE)), heads=2)
        self.head_norm, self.o_proj = RMSNorm(VALUE, 1e-6), Linear(2 * VALUE, WIDTH)

    @staticmethod
    def step(memory, q, k, v, decay):
        memory = memory * decay[:, None]
        memory = memory + k.outer(v - k @ memory) / KEY
        return memory, q @ memory

    def forward(self, x, batch):
        q, k = op.split(op.tanh(self.qk(self.norm(x))).reshape(batch.tokens, 4, KEY), 2, axis=1)
        y = self.scan(batch, q, k, batch.streams["values"], op.sigmoid(self.decay + 2.0))
        return x + self.o_proj(self.head_norm(y).reshape(batch.tokens, -1))


class Matrix(Model):
    def __init__(self, config):
        super().__init__(config, First(), Mixer())


class Writer(Module):
    """Attention with every learned term, narrow values and a window; a product for each head."""

    def __init__(self, rope, cache):
        self.norm, self.qkv = RMSNorm(WIDTH, 1e-6), Linear(WIDTH, 6 * 24 + 2 * 16)
        self.slopes, self.table, self.sinks = parameter(4), parameter(4, 7), parameter(4)
        self.each_head, self.o_proj = Linear(16, 32, heads=4, bias=True), Linear(4 * 32, WIDTH)
        self.rope, self.cache = rope, cache

    def forward(self, x, batch):
        parts = op.split(self.qkv(self.norm(x)), [4 * 24, 6 * 24], axis=1)
        q, k, v = (p.reshape(batch.tokens, n, -1) for p, n in zip(parts, (4, 2, 2), strict=True))
        q, k = rotate(q, self.rope, batch), rotate(k, self.rope, batch)
        learned = {"slopes": self.slopes * self.slopes, "bias": self.table, "sinks": self.sinks}
        y = attend(q, k, v, batch, window=20, both_ways=True, cache=self.cache, **learned)
        batch.streams["first"] = x
        y = self.o_proj(self.each_head(y.reshape(batch.tokens, -1)))
        return x + y + batch.streams["deep"]


class Reader(Module):
    """Attends to the writer's keys and values; then a convolution and experts of its own."""

    def __init__(self, cache):
        self.norm, self.q, self.cache = RMSNorm(WIDTH, 1e-6, groups=2), Linear(WIDTH, 2 * 24), cache
        self.conv, self.o_proj = CausalConv(32, 3, bias=True), Linear(32, WIDTH)
        self.gate, self.correction = Linear(WIDTH, 6, role=Role.ROUTER), parameter(6)
        self.experts = ExpertMLPs(WIDTH, 64, self.activation, count=6, bias=True)

    @staticmethod
    def activation(gate, up):
        return (up.maximum(-1).minimum(1) + 1) * gate.activate("quick_gelu")

    @staticmethod
    def best_of_the_best_group(scores, correction):
        groups = (scores + correction).reshape(2, 3)
        best = groups.sum().top_k(1)
        return Formula.concat([groups[0] * (best < 1), groups[1] * (best > 0)]).top_k(2)

    def forward(self, x, batch):
        normed = self.norm(x)
        y = attend(self.q(normed).reshape(-1, 2, 24), None, None, batch, window=9, cache=self.cache)
        x = x + self.o_proj(self.conv(y.reshape(batch.tokens, -1), batch))
        scores = op.sigmoid(self.gate(normed))
        ids = rowwise(self.best_of_the_best_group, scores, op.exp(self.correction)).astype("int32")
        return x + self.experts(normed, ids, gather(scores, ids)) * 0.1


class Plain(Module):
    def __init__(self, rope):
        self.norm = RMSNorm(WIDTH, 1e-6, weight=False)
        self.attention = Attention(WIDTH, heads=4, kv_heads=2, head_dim=24, rope=rope)
        self.halve = tuned(lambda x: x / 2.0, cpu=lambda x: x * 0.5)

    def forward(self, x, batch):
        return x + self.halve(self.attention(self.norm(x), batch))


class Doors(Model):
    def __init__(self, config):
        cache = KVCache()
        super().__init__(config, Writer(config.rope, cache), Reader(cache), Plain(config.rope))
        self.tower, self.score = Linear(3, 2 * WIDTH, role=Role.VISION), Linear(WIDTH, 5)

    def picture_inputs(self):
        return {"pixels": spec.Tensor(["patches", 3], "float32")}

    def embed_picture(self, pixels):
        return dict(zip(("hidden", "deep"), op.split(self.tower(pixels), 2, axis=1), strict=True))

    def entry_points(self):
        return super().entry_points() | {
            "scores": lambda x, batch: self.score(x - batch.streams["first"])
        }


class BothWays(Module):
    def __init__(self, window):
        self.norm, self.window = RMSNorm(WIDTH, 1e-6), window
        self.qkv, self.o_proj = Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, WIDTH)

    def forward(self, x, batch):
        q, k, v = op.split(self.qkv(self.norm(x)).reshape(batch.tokens, 6, 32), 3, axis=1)
        y = attend(q, k, v, batch, window=self.window, both_ways=True, cache=False)
        return x + self.o_proj(y.reshape(batch.tokens, WIDTH))


class Encoder(LanguageModel):
    def __init__(self, config):
        self.embed_tokens, self.pool = Embedding(config.vocab_size, WIDTH), Linear(WIDTH, 40)
        self.layers = ModuleList([BothWays(None), BothWays(8)])

    def entry_points(self):
        return {"states": lambda x, batch: self.pool(x)}
