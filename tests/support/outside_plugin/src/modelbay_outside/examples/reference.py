"""The made-up families in NumPy, one sequence at a time."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def unit(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


class Weights:
    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def __getitem__(self, name):
        return self.tensors[self.prefix + name].astype(float)

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T


def attention(q, k, v, seen, bias=0.0, sinks=None):
    k, v = (each.repeat(q.shape[1] // k.shape[1], 1) for each in (k, v))
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5 + bias) * seen
    totals = weights.sum(-1) + (0 if sinks is None else np.exp(sinks)[:, None])
    return np.einsum("hqk,khd->qhd", weights / totals[..., None], v)


def rotated(x, positions):
    turn = positions[:, None, [0, 1, 2, 0, 1, 2]] * 100.0 ** -(np.arange(6) / 6)
    a, b, cos, sin = x[..., :6], x[..., 6:12], np.cos(turn), np.sin(turn)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., 12:]], -1)


def matrix(tensors, x):
    w, count = Weights(tensors, "layers.0."), len(x)
    normed = unit(x) * w["norm.weight"]
    values = w.linear("values", normed).reshape(count, 2, 192)
    gate, up = np.split(w.linear("mlp.gate_up_proj", normed), 2, 1)
    x = x + w.linear("mlp.down_proj", gate * sigmoid(gate) * up)

    w, memory, y = Weights(tensors, "layers.1."), np.zeros((2, 96, 192)), []
    qk = np.tanh(w.linear("qk", unit(x) * w["norm.weight"])).reshape(count, 2, 2, 96)
    for (q, k), v in zip(qk, values, strict=True):
        memory *= sigmoid(w["decay"] + 2)[..., None]
        memory += np.einsum("hk,hv->hkv", k, v - np.einsum("hk,hkv->hv", k, memory)) / 96
        y.append(np.einsum("hk,hkv->hv", q, memory))
    return x + w.linear("o_proj", (unit(np.array(y)) * w["head_norm.weight"]).reshape(count, -1))


def doors(tensors, x, deep=0.0, positions=None, span=(0, 0)):
    count, places = len(x), np.arange(len(x))
    positions = places[:, None].repeat(3, 1) if positions is None else positions
    ahead, inside = places - places[:, None], (span[0] <= places) & (places < span[1])

    w = Weights(tensors, "layers.0.")
    q, k, v = np.split(w.linear("qkv", unit(x) * w["norm.weight"]), [96, 144], 1)
    q, k = (rotated(each.reshape(count, -1, 24), positions) for each in (q, k))
    v, seen = v.reshape(count, 2, 16), ((ahead <= 0) | (inside & inside[:, None])) & (ahead > -20)
    bias = w["table"][:, ahead.clip(-3, 3) + 3] - w["slopes"][:, None, None] ** 2 * np.abs(ahead)
    y = attention(q, k, v, seen, bias, w["sinks"])
    y = np.einsum("thi,hoi->tho", y, w["each_head.weight"].reshape(4, 32, 16)).reshape(count, -1)
    x = x + w.linear("o_proj", y + w["each_head.bias"]) + deep

    w = Weights(tensors, "layers.1.")
    normed = unit(x.reshape(count, 2, 32)).reshape(count, 64) * w["norm.weight"]
    y = attention(w.linear("q", normed).reshape(count, 2, 24), k, v, (ahead <= 0) & (ahead > -9))
    past = np.pad(y.reshape(count, 32), ((2, 0), (0, 0)))
    y = sum(past[n : n + count] * w["conv.weight"][n] for n in range(3)) + w["conv.bias"]
    x = x + w.linear("o_proj", y)
    sums = w.linear("experts.gate_up_proj", normed) + w["experts.gate_up_proj.bias"]
    gate, up = sums.reshape(count, 6, 2, 64).transpose(2, 0, 1, 3)
    hidden = (up.clip(-1, 1) + 1) * gate * sigmoid(1.702 * gate)
    each = np.einsum("tei,eoi->teo", hidden, w["experts.down_proj.weight"].reshape(6, 64, 64))
    each += w["experts.down_proj.bias"].reshape(6, 64)
    for token, scores in enumerate(sigmoid(w.linear("gate", normed))):
        groups = (scores + np.exp(w["correction"])).reshape(2, 3)
        best = groups.sum(1).argmax()
        chosen = 3 * best + np.argsort(-groups[best])[:2]
        x[token] += 0.1 * scores[chosen] @ each[token, chosen]

    w = Weights(tensors, "layers.2.attention.")
    q, k, v = np.split(w.linear("qkv_proj", unit(x)).reshape(count, 8, 24), [4, 6], 1)
    y = attention(rotated(q, positions), rotated(k, positions), v, ahead <= 0)
    return x + w.linear("o_proj", y.reshape(count, -1)) / 2


def encoder(tensors, x):
    distance = np.abs(np.arange(len(x)) - np.arange(len(x))[:, None])
    for layer, window in enumerate((len(x), 8)):
        w = Weights(tensors, f"layers.{layer}.")
        qkv = w.linear("qkv", unit(x) * w["norm.weight"]).reshape(len(x), 6, 32)
        y = attention(*np.split(qkv, 3, 1), distance < window)
        x = x + w.linear("o_proj", y.reshape(len(x), -1))
    return Weights(tensors).linear("pool", x)


def embeddings(tensors, ids):
    return Weights(tensors)["embed_tokens.weight"][list(ids)]


def head(tensors, x):
    return Weights(tensors).linear("lm_head", unit(x) * tensors["norm.weight"])


def logits(config, tensors, ids):
    blocks = {"outside_matrix": matrix, "outside_doors": doors}[config["model_type"]]
    return head(tensors, blocks(tensors, embeddings(tensors, ids)))


def scores(config, tensors, ids):
    first = embeddings(tensors, ids)
    return Weights(tensors).linear("score", doors(tensors, first) - first)


def picture_embeddings(config, tensors, image):
    """With the deep features beside them."""
    return Weights(tensors).linear("tower", np.asarray(image.resize((3, 3))).reshape(9, 3) / 255)
