"""What other requests notice while a long prompt is read, and what sharing costs that prompt."""

import argparse
import concurrent.futures
import random
import time

import numpy as np

import modelbay

PLAIN = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def first_token_seconds(engine, tokens):
    prompt = random.choices(range(100, 30000), k=tokens)  # Never cached.
    start = time.perf_counter()
    engine.completions.create(prompt=prompt, max_tokens=1, **PLAIN)
    return time.perf_counter() - start


def short_requests(engine, long, pause):
    seconds = []
    while not concurrent.futures.wait([long], random.uniform(0.5, 1.5) * pause).done:
        seconds.append(first_token_seconds(engine, 40))
    return seconds


def stream_gaps(stream, long):
    times = [time.perf_counter()]
    while not long.done() and next(stream, None):
        times.append(time.perf_counter())
    return np.diff(times)


def report(name, seconds):
    median, p99, worst = np.percentile(seconds, [50, 99, 100]) * 1000
    print(f"  {name}, {len(seconds)}: median {median:.0f}, p99 {p99:.0f}, worst {worst:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--pause", type=float, default=2, help="seconds between short requests")
    arguments = parser.parse_args()
    model, tokens = arguments.model, arguments.tokens
    # With a single place nobody else can be served, so every step takes a whole chunk.
    for mode in ("interactive", "server"):
        with modelbay.Engine(model, quantization="q4", mode=mode) as engine:
            first_token_seconds(engine, 64)
            print(f"Alone, mode {mode}: {first_token_seconds(engine, tokens):.1f} s", flush=True)
    with (
        modelbay.Engine(model, quantization="q4") as engine,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        first_token_seconds(engine, 64)
        long = pool.submit(first_token_seconds, engine, tokens)
        shorts = short_requests(engine, long, arguments.pause)
        print(f"With short requests: {long.result():.1f} s")
        report("first tokens", shorts)
        with engine.completions.create(prompt="Once", stream=True, **PLAIN) as stream:
            next(stream)
            long = pool.submit(first_token_seconds, engine, tokens)
            shorts = pool.submit(short_requests, engine, long, arguments.pause)
            gaps = stream_gaps(stream, long)
        print(f"With short requests and a stream: {long.result():.1f} s")
        report("first tokens", shorts.result())
        report("gaps", gaps)


if __name__ == "__main__":
    main()
