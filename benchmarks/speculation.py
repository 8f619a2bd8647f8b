"""What a draft head gains over the same engine without one, in turn, on prompts it has not seen.

Without a head's folder, one is trained by `train_head.py` first. The useless head is the same one
with its output rows shuffled: it is as sure of itself, and never right.
"""

import argparse
import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import modelbay

PROMPTS = [
    "What causes the seasons on Earth?",
    "Write a Python function that checks whether a number is prime.",
    "Give me five tips for sleeping better.",
    "Write a short letter that thanks a neighbour for watering my plants.",
    "How does a refrigerator work?",
    "Plan a weekend in Lisbon for two people.",
    "A train travels 120 km in 2 hours. What is its speed? Explain each step.",
    "Tell a story about a fox who opens a bakery.",
]


def shuffled(head, folder):
    shutil.copy(head / "config.json", folder)
    tensors = load_file(head / "model.safetensors")
    tensors["d2t"] = np.random.default_rng(0).permutation(len(tensors["d2t"]))
    tensors["d2t"] -= np.arange(len(tensors["d2t"]))
    save_file(tensors, Path(folder, "model.safetensors"))
    return folder


def ask(engine, text, temperature):
    messages = [{"role": "user", "content": text}]
    reply = engine.chat.completions.create(
        messages=messages, temperature=temperature, seed=1, max_tokens=128
    )
    tokens = reply.usage.completion_tokens - 1
    return reply.choices[0].message.content, tokens / reply.usage.extra["decode_tokens_per_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-q", "--quantization")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if not (flags.head / "model.safetensors").exists():
        trainer = Path(__file__).with_name("train_head.py")
        subprocess.run([sys.executable, trainer, flags.head, "--model", flags.model], check=True)
    with contextlib.ExitStack() as stack:
        head = {"speculative_mode": "eagle", "draft_model": flags.head}
        useless = shuffled(flags.head, stack.enter_context(tempfile.TemporaryDirectory()))
        kinds = {
            "no head": {},
            "adaptive": head,
            "chain of 4": head | {"spec_draft_length": 4},
            "tree of 4 and 3 branches": head | {"spec_draft_length": 4, "spec_tree_width": 4},
            "useless head": head | {"draft_model": useless},
        }
        common = {"quantization": flags.quantization, "prefix_cache_mode": "disable"}
        engines = {
            name: stack.enter_context(modelbay.Engine(flags.model, **common, **options))
            for name, options in kinds.items()
        }
        seconds = {name: [[] for _ in PROMPTS] for name in engines}
        for _ in range(flags.rounds):
            for number, prompt in enumerate(PROMPTS):
                replies = set()
                for name, engine in engines.items():
                    text, took = ask(engine, prompt, flags.temperature)
                    replies.add(text)
                    seconds[name][number].append(took)
                assert len(replies) == 1, replies
        totals = {name: sum(map(statistics.median, each)) for name, each in seconds.items()}
        print("| Guesses | Tokens for each step | Right guesses | Speed |\n|---|---|---|---|")
        for name, engine in engines.items():
            counts = engine.metrics()
            length = counts["generated_tokens_total"] / counts["steps_total"]
            right = counts["accepted_draft_tokens_total"] / max(counts["draft_tokens_total"], 1)
            print(
                f"| {name} | {length:.2f} | {right:.0%} | {totals['no head'] / totals[name]:.2f} |"
            )


if __name__ == "__main__":
    main()
