"""Peak resident memory beside llama.cpp's, for a 2,048-token prompt and 64 more tokens.

python benchmarks/memory.py MODEL MODEL-Q4_0.gguf PATH/TO/llama-bench
"""

import os
import subprocess
import sys


def peak_megabytes(*command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command[0]} failed"
    return usage.ru_maxrss * 1024 / 1e6


def main(model, gguf, llama_bench):
    bench = [sys.executable, "-m", "modelbay", "bench", model, "-q", "q4", "--rounds", "1"]
    peak_megabytes(*bench, "--test", "decode")  # Converts, which is not what is measured.
    ours = peak_megabytes(*bench, "--test", "depth")
    shape = [
        "-p",
        "0",
        "-n",
        "64",
        "-d",
        "2048",
        "-r",
        "1",
        "-t",
        str(len(os.sched_getaffinity(0))),
    ]
    theirs = peak_megabytes(llama_bench, "-m", gguf, *shape, "-fa", "on")
    print(f"modelbay {ours:.0f} MB, llama.cpp {theirs:.0f} MB; {ours - theirs:+.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
