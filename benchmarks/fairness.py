"""What other clients notice while a server reads a long prompt, and what that prompt takes alone.

It fails if a stream's gaps reach 250 ms at the 99th percentile, if a short request waits a second
for its first token, or if the prompt alone is over 5% slower than on the `--baseline`.
"""

import argparse
import concurrent.futures
import contextlib
import json
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from served import Served

MOST_GAP, MOST_WAIT, MOST_SLOWDOWN = 0.25, 1, 1.05
SHORT_TOKENS = 40
PLAIN = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def first_token_seconds(server, tokens):
    prompt = random.choices(range(100, 30000), k=tokens)  # Never cached.
    start = time.perf_counter()
    with server.connection("/v1/completions", prompt=prompt, max_tokens=1, **PLAIN) as connection:
        connection.sock.settimeout(None)
        reply = json.load(connection.getresponse())
    assert reply.get("usage", {}).get("prompt_tokens") == tokens, reply
    return time.perf_counter() - start


def short_requests(server, long, pause):
    seconds = []
    while not concurrent.futures.wait([long], random.uniform(0.5, 1.5) * pause).done:
        seconds.append(first_token_seconds(server, SHORT_TOKENS))
    return seconds


def arrivals(response):
    return (time.perf_counter() for line in response if b'"choices"' in line)


def stream_gaps(stream, long):
    times = [next(stream)]
    while not long.done():
        times.append(next(stream))
    return np.diff(times)


def report(name, seconds):
    median, p99, worst = np.percentile(seconds, [50, 99, 100]) * 1000
    print(f"  {name}, {len(seconds)}: median {median:.0f}, p99 {p99:.0f}, worst {worst:.0f} ms")


def beside_others(server, tokens, pause):
    """Whether the gaps and the first tokens are within their limits."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        long = pool.submit(first_token_seconds, server, tokens)
        waits = short_requests(server, long, pause)
        print(f"With short requests: {long.result():.1f} s")
        report("first tokens", waits)
        with server.connection("/v1/completions", prompt="Once", stream=True, **PLAIN) as reading:
            stream = arrivals(reading.getresponse())
            long = pool.submit(first_token_seconds, server, tokens)
            shorts = pool.submit(short_requests, server, long, pause)
            gaps = stream_gaps(stream, long)
    print(f"With short requests and a stream: {long.result():.1f} s")
    report("first tokens", shorts.result())
    report("gaps", gaps)
    return np.percentile(gaps, 99) < MOST_GAP and max(waits + shorts.result()) < MOST_WAIT


def alone(servers, tokens, rounds):
    """Whether the first server is as fast as the second, if there is one. They take turns."""
    seconds = {name: [] for name in servers}
    for number in range(rounds):
        for name in sorted(servers, reverse=number % 2 == 1):
            seconds[name].append(first_token_seconds(servers[name], tokens))
    for name, values in seconds.items():
        print(f"Alone, {name}: {', '.join(f'{value:.1f}' for value in values)} s")
    if len(servers) == 1:
        return True
    ratio = statistics.median(new / old for new, old in zip(*seconds.values(), strict=True))
    print(f"  median ratio of the times: {ratio:.3f}")
    return ratio <= MOST_SLOWDOWN


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("-q", "--quantization", help="default: the model's")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--pause", type=float, default=2, help="seconds between short requests")
    parser.add_argument("--baseline", help="a Python that has another version of modelbay")
    parser.add_argument("--rounds", type=int, default=3, help="of the prompt alone")
    flags = parser.parse_args()

    serve = (flags.model, "-q", flags.quantization) if flags.quantization else (flags.model,)
    pythons = {"this version": sys.executable, "baseline": flags.baseline}
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(Served(*serve, python=python))
            for name, python in pythons.items()
            if python
        }
        for server in servers.values():  # The first request pays for mapping the weights.
            first_token_seconds(server, 64)
        fair = beside_others(servers["this version"], flags.tokens, flags.pause)
        fast = alone(servers, flags.tokens, flags.rounds)
    sys.exit(not (fair and fast))


if __name__ == "__main__":
    main()
