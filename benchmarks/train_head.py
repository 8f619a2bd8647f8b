"""Trains a small EAGLE-3 head on a model's own text, on a CPU, for `speculation.py` to measure.

The model writes both the questions and the replies, so no data set is needed. The head learns the
model's distribution of the token after next. It needs torch, and a model with ChatML's turns.
Training is in bfloat16, which is slow on a CPU without instructions for it.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import attrs
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from modelbay.manifest import FEATURES, STATES
from modelbay.pipeline.library.compile import compile_library
from modelbay.pipeline.prepare import prepare
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.runtime.reservation import Reservation
from modelbay.runtime.step import Draw, Step
from modelbay.runtime.threads import ThreadPool

LENGTH, LONGEST_QUESTION, TOGETHER, BATCH = 256, 48, 32, 16
RATE = 4e-3
OPENINGS = [
    "What is", "What are", "How do I", "How does", "Why do", "Why is", "Explain", "Describe",
    "Write a short story about", "Write a poem about", "Write an email", "Write a Python function",
    "Give me", "List", "Tell me about", "Can you", "I need", "I'm", "Compare", "Who was", "Solve",
    "Summarize", "Suggest", "What is the difference between", "Is it", "Create a",
]  # fmt: skip
SHARPNESS = 1.4
"""Of the distribution that is learned: a guess is right only if it is the model's own choice."""


def write_chats(source, blocks, tokens, threads):
    """Yields each chat's ids, features and final states, and where its reply starts."""
    model = prepare(source, None, "cpu", threads)
    layout = attrs.evolve(model.scheme.layout, feature_blocks=blocks)
    scheme = attrs.evolve(model.scheme, layout=layout)
    model = attrs.evolve(model, library=compile_library(model.source, scheme, model.device.target))
    tokenizer, random = tokenizer_of(model.source, None), np.random.default_rng(0)
    template = tokenizer.apply_chat_template([{"role": "user", "content": "@"}], tokenize=False)
    before, after = template.split("@")
    room = Reservation(model.library.manifest, TOGETHER, LENGTH + len(after))
    runner, pool, chats = model.start(room.capacity), ThreadPool(threads), {}
    with pool.attached():
        while tokens > 0:
            for place in set(range(TOGETHER)) - set(chats):
                ids = tokenizer.encode(before + random.choice(OPENINGS))
                chats[place] = {"ids": ids, "asked": len(ids), "reply": 0, "done": 0, "rows": []}
            chunks = [room.chunk(n, c["ids"], c["done"], len(c["ids"])) for n, c in chats.items()]
            ends = list(itertools.accumulate(len(chunk.tokens) for chunk in chunks))
            draws = {
                end - 1: Draw(
                    # Questions vary widely. Half of the replies are greedy.
                    sharpness=(place % 2) / 0.7 if chat["reply"] else 1.0,
                    shares=tuple(1 - random.random(2)),
                )
                for end, (place, chat) in zip(ends, chats.items(), strict=True)
            }
            wanted = dict.fromkeys([FEATURES, STATES], range(ends[-1]))
            result = runner.run(Step(chunks, outputs=wanted, draws=draws))
            rows = np.hstack([result.outputs[FEATURES], result.outputs[STATES]]).clip(-6e4, 6e4)
            parts = zip(list(chats.items()), np.split(rows, ends[:-1]), result.tokens, strict=True)
            for (place, chat), own, token in parts:
                ids, stops = chat["ids"], token in tokenizer.stop_token_ids
                chat["rows"].append(own.astype(np.float16))
                chat["done"] = len(ids)
                if chat["reply"] and (stops or len(ids) >= LENGTH):
                    tokens -= len(ids) - chat["reply"]
                    yield np.array(ids), np.vstack(chats.pop(place)["rows"]), chat["reply"]
                elif chat["reply"]:
                    ids.append(token)
                else:
                    ids += [] if stops else [token]
                    asked = tokenizer.decode([token]).strip().endswith(("?", "."))
                    if stops or asked or len(ids) - chat["asked"] > LONGEST_QUESTION:
                        ids += tokenizer.encode(after, add_special_tokens=False)
                        chat["reply"] = len(ids)
    pool.close()


class Head(nn.Module):
    """Its attributes are named as a checkpoint's tensors are."""

    def __init__(self, config):
        super().__init__()
        width, inner, self.config = config.hidden_size, config.intermediate_size, config
        shapes = {
            "self_attn.q_proj": (2 * width, config.heads * config.head_dim),
            "self_attn.k_proj": (2 * width, config.kv_heads * config.head_dim),
            "self_attn.v_proj": (2 * width, config.kv_heads * config.head_dim),
            "self_attn.o_proj": (config.heads * config.head_dim, width),
            "mlp.gate_proj": (width, inner),
            "mlp.up_proj": (width, inner),
            "mlp.down_proj": (inner, width),
        }
        self.fc, self.norm = nn.Linear(3 * width, width, bias=False), nn.RMSNorm(width, 1e-5)
        self.midlayer = nn.ModuleDict({"self_attn": nn.ModuleDict(), "mlp": nn.ModuleDict()})
        for name, shape in shapes.items():
            part, matrix = name.split(".")
            self.midlayer[part][matrix] = nn.Linear(*shape, bias=False)
        for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm"):
            self.midlayer[name] = nn.RMSNorm(width, 1e-5)

    def forward(self, x, words, first=None):
        """With the keys and values of a `first` pass, each row is a guess's successor: it sees
        those before it as they were there, and itself."""
        layer, (chats, length, _) = self.midlayer, x.shape
        attention, mlp, places = layer.self_attn, layer.mlp, np.arange(length)
        both = torch.cat([layer.input_layernorm(words), layer.hidden_norm(x)], -1)
        q, k, v = (
            attention[f"{name}_proj"](both).view(chats, length, -1, self.config.head_dim)
            for name in "qkv"
        )
        cos, sin = torch.from_numpy(self.config.rope.angles(places, places))[:, None].chunk(2, -1)
        q, k = (
            torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
            for a, b in (q.chunk(2, -1), k.chunk(2, -1))
        )
        own, seen = (k, v), torch.ones(length, length, dtype=torch.bool).tril()
        if first:
            k, v = (torch.cat(pair, 1) for pair in zip(first, own, strict=True))
            seen = torch.cat([seen.tril(-1), torch.eye(length, dtype=torch.bool)], 1)
        heads = (each.transpose(1, 2) for each in (q, k, v))
        y = functional.scaled_dot_product_attention(*heads, seen, enable_gqa=True)
        x = x + attention.o_proj(y.transpose(1, 2).flatten(2))
        y = layer.post_attention_layernorm(x)
        return x + mlp.down_proj(functional.silu(mlp.gate_proj(y)) * mlp.up_proj(y)), own


def train(source, chats, vocabulary, epochs):
    config, tensors = source.config, source.tensors()
    embedding = torch.tensor(tensors["model.embed_tokens.weight"].whole())
    output = torch.tensor(tensors["lm_head.weight"].whole()) if not config.tied else embedding
    counts = np.bincount(np.concatenate([ids for ids, _, _ in chats]), minlength=len(output))
    kept = torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:vocabulary]))
    print(f"{vocabulary} tokens cover {counts[kept].sum() / counts.sum():.1%} of the text")
    output = output[kept] - output[kept].mean(0)  # A shift of all logits changes no choice.
    sample = np.vstack([rows[start:] for _, rows, start in chats[:50]]).astype(np.float32)
    sizes = np.sqrt((sample**2).reshape(len(sample), 4, -1).mean((0, 2)))
    scales = torch.from_numpy(1 / sizes[:3]).repeat_interleave(config.hidden_size)

    torch.manual_seed(0)
    head, random = Head(config), np.random.default_rng(0)
    chats = sorted(chats, key=lambda chat: len(chat[0]))
    batches = [chats[at : at + BATCH] for at in range(0, len(chats), BATCH)]
    order = np.concatenate([random.permutation(len(batches)) for _ in range(epochs)])
    matrices, gains = ([p for p in head.parameters() if p.ndim == n] for n in (2, 1))
    optimizers = [
        torch.optim.Muon(matrices, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(gains, betas=(0.9, 0.95), weight_decay=0),
    ]
    began, agreed = time.monotonic(), []
    for step, number in enumerate(order):
        done = step / len(order)
        ids, rows, in_reply = (
            nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, each)), batch_first=True)
            for each in zip(
                *((i, r, np.arange(len(i)) >= start - 1) for i, r, start in batches[number]),
                strict=True,
            )
        )
        features, states = rows.float().split([3 * config.hidden_size, config.hidden_size], -1)
        words, counted = embedding[ids[:, 1:]], in_reply[:, 1:]
        with torch.autocast("cpu", torch.bfloat16):
            wanted = (states[:, 1:][counted] @ output.T * SHARPNESS).float().softmax(-1)
            x, keys = head(head.fc(features[:, :-1] * scales).float(), words)
            logits = head.norm(x[counted]) @ output.T
            loss = functional.cross_entropy(logits, wanted)
            if done > 0.6:  # It also learns to go on from its own state.
                later = head(x.roll(1, 1), words, keys)[0]
                loss = loss + 0.6 * functional.cross_entropy(
                    head.norm(later[counted]) @ output.T, wanted
                )
        head.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 10, 1, (1 - done) / 0.6)
            optimizer.step()
        agreed.append((logits.argmax(1) == wanted.argmax(1)).float().mean().item())
        if step % 100 == 99:
            minutes = (time.monotonic() - began) / 60
            print(f"{done:.0%}, {minutes:.1f} min: agrees {np.mean(agreed[-100:]):.1%}", flush=True)
    weights = head.state_dict() | {"fc.weight": head.fc.weight.detach() * scales}
    return weights | {"lm_head.weight": output, "d2t": kept - torch.arange(vocabulary)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder; the text is kept there too")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1_200_000, help="of replies")
    parser.add_argument("--vocabulary", type=int, default=6144)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    options.output.mkdir(parents=True, exist_ok=True)
    source, text = Source.open(options.model).fetched(weights=True), options.output / "chats.pt"
    layers = source.config.layers
    if not text.exists():
        chats = write_chats(source, (2, layers // 2, layers - 3), options.tokens, options.threads)
        torch.save([(torch.from_numpy(i), torch.from_numpy(r), at) for i, r, at in chats], text)
    chats = [(ids.numpy(), rows.numpy(), start) for ids, rows, start in torch.load(text, mmap=True)]
    weights = train(source, chats, options.vocabulary, options.epochs)
    save_file(weights, options.output / "model.safetensors")
    config = dict(source.folder.settings("config.json").values)
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    config |= {"draft_vocab_size": options.vocabulary, "tie_word_embeddings": False}
    (options.output / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
