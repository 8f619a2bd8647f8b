"""What HTTP costs: concurrent streams from `modelbay serve`, against one batch in this process."""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

import modelbay

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from served import Served

FLOOR = 0.85


def in_process(engine: modelbay.Engine, prompts: Sequence[str], request: dict[str, Any]) -> int:
    return engine.completions.create(prompt=prompts, **request).usage.completion_tokens


def over_http(server: Served, prompts: Sequence[str], request: dict[str, Any]) -> int:
    """The client shares the cores, so it does little: it reads each chunk and parses the last."""
    request = request | {"stream": True, "stream_options": {"include_usage": True}}
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(server.connection("/v1/completions", prompt=prompt, **request))
            for prompt in prompts
        ]
        unfinished = {connection.getresponse(): bytearray() for connection in connections}
        tokens = 0
        while unfinished:
            for response, received in list(unfinished.items()):
                received += (data := response.read1())
                if not data:
                    *_, usage, _done, _ = unfinished.pop(response).split(b"\n\n")
                    tokens += json.loads(usage.removeprefix(b"data: "))["usage"][
                        "completion_tokens"
                    ]
    return tokens


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("-q", "--quantization", default="q4")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()

    prompts = [f"Chapter {number}. It was early, and" for number in range(flags.streams)]
    request = {"max_tokens": flags.tokens, "temperature": 0, "ignore_eos": True}
    serve = ("-q", flags.quantization, "--mode", "server", "--prefix-cache-mode", "disable")
    with (
        modelbay.Engine(
            flags.model, quantization=flags.quantization, prefix_cache_mode="disable"
        ) as engine,
        Served(flags.model, *serve) as server,
    ):
        ways = {
            "in process": lambda: in_process(engine, prompts, request),
            "over HTTP": lambda: over_http(server, prompts, request),
        }
        for way in ways.values():  # The first run pays for mapping the weights.
            tokens = way()
        front = psutil.Process(server.process.pid)
        front_before = cpu_seconds(front)
        speeds: dict[str, list[float]] = {name: [] for name in ways}
        for number in range(flags.rounds):
            for name in sorted(ways, reverse=number % 2 == 1):
                began = time.perf_counter()
                speeds[name].append(ways[name]() / (time.perf_counter() - began))
        front_cost = (cpu_seconds(front) - front_before) / (flags.rounds * tokens)

    print(f"{flags.model}, {flags.quantization}, {flags.streams} x {flags.tokens} tokens")
    for name, values in speeds.items():
        spread = f"{min(values):.0f} to {max(values):.0f}"
        print(f"{name:<11} {statistics.median(values):.0f} tokens/s ({spread})")
    share = statistics.median(h / p for p, h in zip(*speeds.values(), strict=True))
    print(f"HTTP reaches {share:.1%}; the floor is {FLOOR:.0%}")
    print(f"The front process takes {front_cost * 1e6:.0f} microseconds of CPU a token")
    sys.exit(share < FLOOR)


if __name__ == "__main__":
    main()
