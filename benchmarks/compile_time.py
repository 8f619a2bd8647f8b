"""How long a plugin with a matrix state of 96 by 192 for each head takes to compile, beside Llama.

python benchmarks/compile_time.py [--rounds N]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from modelbay.pipeline.library.compile import compile_library
from modelbay.pipeline.source import Source
from modelbay.quantization.schemes import SCHEMES
from modelbay.target import choose_isa
from modelbay.testing.subject import opened

ROOT = Path(__file__).parents[1]
OUTSIDE = ROOT / "tests" / "support" / "outside_plugin"
MODELS = {
    "Llama": min(ROOT.glob("plugins/llama/src/*/examples/*/config.json")).parent,
    "matrix state": OUTSIDE / "src" / "modelbay_outside" / "examples" / "matrix",
}


def seconds(folder):
    """With an empty cache, so that nothing is found."""
    with tempfile.TemporaryDirectory() as home:
        os.environ["MODELBAY_HOME"] = home
        source, start = Source.open(folder), time.perf_counter()
        compile_library(source, SCHEMES["q4"], choose_isa())
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with opened(OUTSIDE):
        seconds(MODELS["Llama"])  # Starts the compiler's process.
        times = [[seconds(folder) for folder in MODELS.values()] for _ in range(rounds)]
    medians = [statistics.median(each) for each in zip(*times, strict=True)]
    for name, median in zip(MODELS, medians, strict=True):
        print(f"{name}: {median:.1f} s, {median / medians[0]:.2f} of Llama's")


if __name__ == "__main__":
    main()
