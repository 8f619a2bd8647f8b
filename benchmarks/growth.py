"""How time and memory grow with ten times the prompt, the batch and the layers.

The model is SmolLM2-135M's shape with random q4 weights. Work counts multiply-adds, attention
included. Memory is the peak above that of a one-layer model's shortest run.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH, INNER, VOCAB = 576, 1536, 49152
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": VOCAB,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def bench(layers, test, size, *more):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
        flag = {"prefill": "--prompt-tokens", "batch": "--batch"}[test]
        command = [sys.executable, "-m", "modelbay", "bench", folder, "-q", "q4", "--json"]
        command += ["--random-weights", "--test", test, flag, str(size), "--steps", "16", *more]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def prompt_parts():
    """Attention works in floats, so its multiply-adds cost more than the matrices' in int8."""
    times = []
    for size in (400, 4000):
        profile = bench(30, "prefill", size, "--profile", "--rounds", "1")["profile"]["prefill"]
        kernels = profile["kernel_ms"]
        times.append((kernels["attention"], sum(kernels.values()) - kernels["attention"]))
    attention, rest = (large / small for small, large in zip(*times, strict=True))
    print(f"prompt: attention's work x100, time x{attention:.0f}; the rest x10, time x{rest:.1f}")


def run(layers, test, size):
    """Seconds for one pass, its work, and the peak memory."""
    report = bench(layers, test, size)
    seen, outputs = (size / 2, 1) if test == "prefill" else (40, size)
    per_token = layers * WIDTH * (WIDTH * 8 / 3 + 3 * INNER + 2 * seen)
    work = size * per_token + outputs * VOCAB * WIDTH
    return size / report["tests"][test]["tokens_per_s"], work, report["peak_memory_bytes"]


def main():
    floor = run(1, "prefill", 1)[2]
    for name, pair in {
        "prompt, 400 to 4000 tokens": [(30, "prefill", 400), (30, "prefill", 4000)],
        "batch, 4 to 40 sequences": [(30, "batch", 4), (30, "batch", 40)],
        "layers, 12 to 120": [(12, "prefill", 256), (120, "prefill", 256)],
    }.items():
        small, large = (run(*each) for each in pair)
        time, work = large[0] / small[0], large[1] / small[1]
        memory = (large[2] - floor) / (small[2] - floor)
        print(f"{name}: work x{work:.1f}, time x{time:.1f}, memory x{memory:.1f}", flush=True)
    prompt_parts()


if __name__ == "__main__":
    main()
