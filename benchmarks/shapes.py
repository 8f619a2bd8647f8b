"""Decoding speed of other families' published shapes, as bytes a second beside Llama's shape.

Each has random q4 weights and takes turns with Llama-3.2-3B's. All run at full depth.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import modelbay
from modelbay.bench.report import work_done
from modelbay.bench.speed import Workload, measure

KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def shape(model_type, *sizes, **more):
    return {"model_type": model_type, **dict(zip(KEYS, sizes, strict=True)), **more}


LLAMA = shape("llama", 3072, 8192, 28, 24, 8, 128256, tie_word_embeddings=True)
SHAPES = {
    "Phi-3-mini": shape("phi3", 3072, 8192, 32, 32, 32, 32064),
    "GLM-4-9B": shape("glm", 4096, 13696, 40, 32, 2, 151552),
    "InternLM2-7B": shape("internlm2", 4096, 14336, 32, 32, 8, 92544, bias=False),
    "Qwen2.5-1.5B": shape("qwen2", 1536, 8960, 28, 12, 2, 151936, tie_word_embeddings=True),
    "Gemma-2-2B": shape("gemma2", 2304, 9216, 26, 8, 4, 256000, head_dim=256),
    "Mamba-1.4B": shape("mamba", 2048, 4096, 48, 0, 0, 50280),
    "RWKV-7-1.5B": shape(
        "rwkv7", 2048, 8192, 24, 0, 0, 65536, decay_low_rank_dim=96, a_low_rank_dim=96,
        v_low_rank_dim=64, gate_low_rank_dim=256,
    ),
    "Granite-4.0-H-1B": shape(
        "granitemoehybrid", 1536, 4096, 40, 12, 4, 100352, num_local_experts=0, mamba_n_heads=48,
        shared_intermediate_size=4096, mamba_d_state=128, tie_word_embeddings=True,
        layer_types=["attention" if n % 10 == 5 else "mamba" for n in range(40)],
    ),
    "Qwen1.5-MoE-A2.7B": shape(
        "qwen2_moe", 2048, 5632, 24, 16, 16, 151936, num_experts=60, num_experts_per_tok=4,
        moe_intermediate_size=1408, shared_expert_intermediate_size=5632,
    ),
}  # fmt: skip
WORK = Workload(1, 8, 16)


def start(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return modelbay.Engine(
            folder, quantization="q4", random_weights=True, context_window_size=256
        )


def gigabytes_a_second(engine):
    speed = measure(engine, WORK, temperature=0, rounds=1)["tokens_per_s"]
    return work_done(engine._model, WORK, speed)["gb_per_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(SHAPES), metavar="SHAPE")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with start(LLAMA) as llama:
        for name in arguments.names:
            with start(SHAPES[name]) as other:
                turns = range(arguments.rounds + 1)
                rounds = [(gigabytes_a_second(other), gigabytes_a_second(llama)) for _ in turns][1:]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name}: {ours:.1f} GB/s, Llama {theirs:.1f}; x{ours / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()
