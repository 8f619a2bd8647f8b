"""Each quantization's size, quality and speed on one model, as the table in the manual.

python benchmarks/quantizations.py --text FILE
"""

import argparse
import contextlib
import statistics
from pathlib import Path

import numpy as np

import modelbay
from modelbay.bench.speed import Workload, measure

NAMES = (
    "q0f32", "q0f16", "q0bf16", "q8", "q4", "q4_calibrated", "q4f16_1", "q4f16_2", "q4f32_1",
    "q3f16_1", "e4m3_e4m3_f16", "e5m2_e5m2_f16",
)  # fmt: skip
WORK = {"prefill": Workload(1, 512, 0), "decode": Workload(1, 16, 64)}
WINDOW = 512


def loss(engine: modelbay.Engine, ids: list[int]) -> float:
    windows = [ids[at : at + WINDOW] for at in range(0, len(ids) - WINDOW + 1, WINDOW)]
    reply = engine.completions.create(prompt=windows, max_tokens=0, echo=True, logprobs=0)
    return -float(np.mean([choice.logprobs.token_logprobs[1:] for choice in reply.choices]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    ids = modelbay.load_tokenizer(given.model).encode(given.text.read_text())[: given.tokens]
    with contextlib.ExitStack() as stack:
        options = {"prefix_cache_mode": "disable", "max_total_seq_length": 2048, "device": "cpu"}
        engines = {
            name: stack.enter_context(modelbay.Engine(given.model, quantization=name, **options))
            for name in NAMES
        }
        losses = {name: loss(engine, ids) for name, engine in engines.items()}
        rates: dict[tuple[str, str], list[float]] = {}
        for _ in range(given.rounds):  # In turns, since a machine's speed drifts.
            for name, engine in engines.items():
                for test, work in WORK.items():
                    rate = measure(engine, work, 0, 1)["tokens_per_s"]
                    rates.setdefault((name, test), []).append(rate)
        print("| `-q` | Memory | Perplexity | Prefill | Decode |\n|---|---|---|---|---|")
        for name, engine in engines.items():
            speeds = [
                statistics.median(np.divide(rates[name, test], rates["q8", test])) for test in WORK
            ]
            print(
                f"| `{name}` | {engine._model.manifest.weight_bytes / 1e6:.0f} MB "
                f"| {np.exp(losses[name] - losses['q0f32']):.3f} "
                f"| {speeds[0]:.2f} | {speeds[1]:.2f} |"
            )


if __name__ == "__main__":
    main()
