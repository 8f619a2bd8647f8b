"""Our quantizations beside llama.cpp's: size and loss on one text, or speed on one file.

python benchmarks/beside_gguf.py quality CHECKPOINT FLOAT.gguf --programs DIR --text FILE
python benchmarks/beside_gguf.py speed CHECKPOINT FLOAT.gguf --programs DIR

FLOAT.gguf is from llama.cpp's convert_hf_to_gguf.py, and DIR holds its llama-quantize,
llama-imatrix and llama-bench. The quantized files are kept beside FLOAT.gguf.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
from pathlib import Path

import modelbay
from modelbay.bench.speed import Workload, measure
from modelbay.pipeline.prepare import prepare
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights import calibrate
from modelbay.target import usable_cores
from modelbay.testing.quality import FloatReference

NAMES = (
    "Q4_K_M", "q4_mixed", "Q5_K_M", "q5", "Q6_K", "q6", "Q4_K_M+imatrix", "q4_mixed_calibrated",
    "IQ4_XS", "Q4_0", "q4",
)  # fmt: skip
WORK = {"prefill": Workload(1, 512, 0), "decode": Workload(1, 16, 64)}
CALIBRATION_TEXT = Path(calibrate.__file__).with_name("calibration.txt")


def run(given, program, *arguments):
    command = [given.programs / program, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def their_file(given, name):
    """The importance matrix is from the text that ours are calibrated on."""
    kind, _, imatrix = name.partition("+")
    file, matrix = (given.gguf.with_stem(f"{given.gguf.stem}-{end}") for end in (name, "imatrix"))
    if imatrix and not matrix.exists():
        model = their_file(given, "Q8_0")
        run(given, "llama-imatrix", "-m", model, "-f", CALIBRATION_TEXT, "-o", matrix, "-c", 512)
    if not file.exists():
        flags = ["--imatrix", matrix] if imatrix else []
        run(given, "llama-quantize", *flags, given.gguf, partial := file.with_suffix(".part"), kind)
        partial.rename(file)
    return file


def quality(given):
    """modelbay runs llama.cpp's files on their stored values, so only the rounding differs."""
    source, threads = Source.open(given.checkpoint), usable_cores()
    floats = FloatReference(source, given.text.read_text(), given.tokens, threads)
    print("| | MB | Perplexity | KL divergence |\n|---|---|---|---|")
    for name in given.names:
        if name[0].isupper():
            file = their_file(given, name)
            figures = floats.compare(prepare(Source.open(file), None, "cpu", threads))
            size = file.stat().st_size
        else:
            figures = floats.compare(prepare(source, name, "cpu", threads))
            size = figures["weight_bytes"]
        ratio, divergence = figures["perplexity_ratio"], figures["kl_divergence"]
        print(f"| {name} | {size / 1e6:.0f} | {ratio:.4f} | {divergence:.4f} |", flush=True)


def speed(given):
    file = their_file(given, "Q4_K_M")
    models = {"Q4_K_M": (file, None)} | {n: (given.checkpoint, n) for n in ("q4_mixed", "q4")}
    options = {"prefix_cache_mode": "disable", "max_total_seq_length": 2048, "device": "cpu"}

    def peer(work, flash):
        sizes = ["-p", 0, "-n", work.steps] if work.steps else ["-p", work.prompt, "-n", 0]
        flags = ["-t", usable_cores(), "-fa", flash, "-r", 1, "-o", "json"]
        return json.loads(run(given, "llama-bench", "-m", file, *sizes, *flags))[0]["avg_ts"]

    with contextlib.ExitStack() as stack:
        engines = {
            name: stack.enter_context(modelbay.Engine(model, quantization=scheme, **options))
            for name, (model, scheme) in models.items()
        }
        for test, work in WORK.items():
            flash, rounds = max(("on", "off"), key=lambda flash: peer(work, flash)), []
            for _ in range(given.rounds):  # In turns, since a machine's speed drifts.
                ours = [measure(engine, work, 0, 1)["tokens_per_s"] for engine in engines.values()]
                rounds.append([peer(work, flash), *ours])
            theirs, same, mixed, plain = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{test}: Q4_K_M {same:.1f} / llama.cpp {theirs:.1f} = {same / theirs:.2f}; "
                f"q4_mixed {mixed:.1f} / q4 {plain:.1f} = {mixed / plain:.2f}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=["quality", "speed"])
    parser.add_argument("checkpoint")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--names", nargs="+", default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    {"quality": quality, "speed": speed}[given.test](given)


if __name__ == "__main__":
    main()
