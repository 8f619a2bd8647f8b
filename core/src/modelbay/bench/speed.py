"""Measures tokens per second through the public API: scheduling, sampling and text included."""

import random
import statistics
import time
from typing import Any

import attrs

from modelbay.engine.api.sync import Engine


@attrs.frozen
class Workload:
    """A number of sequences, each with `prompt` random tokens."""

    sequences: int
    prompt: int
    steps: int
    """The decode steps to time. With 0, the prefill is timed instead."""
    top_p: float = 1.0


@attrs.frozen
class Timing:
    tokens: int
    seconds: float
    first_token_seconds: float


def run_once(engine: Engine, work: Workload, temperature: float) -> Timing:
    """Run a workload. Decode is timed from the moment when every sequence has its first token."""
    ids = range(min(engine._model.vocab_size, 30000))
    prompts = [random.choices(ids, k=work.prompt) for _ in range(work.sequences)]  # Never cached.
    cut: dict[str, Any] = {"top_p": work.top_p} if work.top_p < 1 else {}
    stream = engine.completions.create(
        prompt=prompts,
        max_tokens=work.steps + 1,
        temperature=temperature,
        **cut,
        ignore_eos=True,
        return_token_ids=True,
        stream=True,
    )
    begun: set[int] = set()
    tokens, start = 0, time.perf_counter()
    first = start
    for chunk in stream:
        choice = chunk.choices[0]
        if len(begun) == work.sequences:
            tokens += len(choice.token_ids)
            continue
        begun.add(choice.index)
        first = time.perf_counter()
    if work.steps:
        return Timing(tokens, time.perf_counter() - first, first - start)
    return Timing(work.sequences * work.prompt, first - start, first - start)


def measure(engine: Engine, work: Workload, temperature: float, rounds: int) -> dict[str, float]:
    """The median speed and time to first token of `rounds` runs."""
    timings = [run_once(engine, work, temperature) for _ in range(rounds)]
    return {
        "tokens_per_s": statistics.median(each.tokens / each.seconds for each in timings),
        "first_token_s": statistics.median(each.first_token_seconds for each in timings),
    }
