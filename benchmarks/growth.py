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


def run(layers, test, size):
    """Seconds for one pass, its work, and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
        flag = {"prefill": "--prompt-tokens", "batch": "--batch"}[test]
        command = ["bench", folder, "-q", "q4", "--random-weights", "--json", "--test", test]
        command += [flag, str(size), "--steps", "16"]
        done = subprocess.run(
            [sys.executable, "-m", "modelbay", *command], capture_output=True, check=True
        )
    report = json.loads(done.stdout)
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


if __name__ == "__main__":
    main()
