"""What a long sequence's state costs, and how much of it a chat's second turn computes again.

The models have published shapes and random q4 weights.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import psutil

import modelbay
from modelbay.target import PAGE

COMMON = {"tie_word_embeddings": True, "max_position_embeddings": 32768, "head_dim": 256}
SHAPES = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024,
        "intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8,
        "num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
    },
    "Gemma-3-1B": {
        "model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 1152,
        "intermediate_size": 6912, "num_hidden_layers": 26, "num_attention_heads": 4,
        "num_key_value_heads": 1, "sliding_window": 512, "sliding_window_pattern": 6,
    },
}  # fmt: skip
REPLY, NEW_TURN = 100, 50
REWRITTEN = 4
"""A thinking model's template drops the last reply's thinking, and the tokens that opened it."""


def start(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(COMMON | config))
        return modelbay.Engine(folder, quantization="q4", random_weights=True, device="cpu")


def complete(engine, prompt, length):
    """The reply's ids, and how many of the prompt's tokens came from the cache."""
    reply = engine.completions.create(
        prompt=prompt, max_tokens=length, temperature=0, ignore_eos=True, return_token_ids=True
    )
    return reply.choices[0].token_ids, reply.usage.prompt_tokens_details.cached_tokens


def private_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared  # The weights are a mapped file.


def measure(name, tokens):
    chance = random.Random(0)
    prompt, turn = (chance.choices(range(30000), k=k) for k in (tokens - REPLY, NEW_TURN))
    with start(SHAPES[name]) as engine:
        complete(engine, turn, 2)
        before = private_memory()
        reply, _ = complete(engine, prompt, REPLY)
        grown, peak = private_memory() - before, engine.metrics()["state_bytes_peak"]
        unfreed = sum(engine._model.budget.page_bytes) * tokens / PAGE
        print(
            f"{name}, {tokens} tokens: {peak / 1e6:.0f} MB of state at the peak (every token's "
            f"keys and values: {unfreed / 1e6:.0f} MB); the process grew by {grown / 1e6:.0f} MB"
        )
        histories = {"keeps the reply": prompt + reply, "drops the thinking": prompt[:-REWRITTEN]}
        for kind, history in histories.items():
            _, cached = complete(engine, history + turn, 1)
            print(f"  a second turn that {kind}: {len(history) - cached} old tokens computed again")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(SHAPES), metavar="SHAPE")
    parser.add_argument("--tokens", type=int, default=32000)
    arguments = parser.parse_args()
    for name in arguments.names:
        measure(name, arguments.tokens)


if __name__ == "__main__":
    main()
