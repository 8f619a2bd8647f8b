"""What more workers bring, on a Ray cluster of two nodes on this machine. Each has one thread.

    memory    each worker's share of the weights of Llama-3.2-1B's shape
    stages    two stages against one process, on a long prompt
    replicas  two replicas against a plain server, on several prompts at once
    estimate  step and transfer times at Llama-3-70B's width, and what follows for that model

The two ratios need two idle cores. It exits with 1 if a figure misses its limit.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
from shapes import shape

import modelbay
from modelbay.bench.speed import Workload, run_once
from modelbay.cluster.local import LocalRay

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from served import Served

LIMITS = {"memory": 0.65, "stages": 1.4, "replicas": 1.6}
ONE_B = shape("llama", 2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True)
WIDTH, BLOCKS, VOCABULARY = 8192, 80, 128256
ONE_BLOCK = shape("llama", WIDTH, 28672, 1, 64, 8, 64)
HOLLOW = shape("llama", WIDTH, 64, 2, 2, 2, 64, head_dim=32)
"""Its rows are as wide as the large model's, but its steps are nearly all transfer."""
CHUNK, PROMPT = 512, 4096


@contextlib.contextmanager
def two_nodes() -> Iterator[str]:
    with (
        contextlib.closing(LocalRay({"num_cpus": 1})) as head,
        contextlib.closing(LocalRay({"num_cpus": 1, "gcs_address": head.address})),
    ):
        try:
            yield head.address
        finally:
            if ray := sys.modules.get("ray"):
                ray.shutdown()


def start(model: str | dict[str, Any], **options: Any) -> modelbay.Engine:
    options = {"quantization": "q4", "device": "cpu", "threads": 1} | options
    if isinstance(model, str):
        return modelbay.Engine(model, **options)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        return modelbay.Engine(folder, random_weights=True, context_window_size=1024, **options)


def workers(engine: modelbay.Engine) -> list[dict[str, Any]]:
    assert engine._model.report_workers is not None
    return engine._model.report_workers()


def memory(arguments: argparse.Namespace) -> bool:
    shares = []
    for form in ("pipeline_parallel_stages", "tensor_parallel_shards"):
        with start(ONE_B, ray_address=arguments.address, **{form: 2}) as engine:
            run_once(engine, Workload(1, 4, 2), 0)  # Brings the weights into memory.
            whole, held = engine._model.manifest.weight_bytes, workers(engine)
        assert len({worker["node"] for worker in held}) == 2
        for worker in held:
            shares.append(worker["weight_bytes"] / whole)
            print(
                f"{worker['part']}: {worker['weight_bytes'] / 1e6:.0f} of {whole / 1e6:.0f} MB of "
                f"weights ({shares[-1]:.1%}); its process has {worker['memory_bytes'] / 1e6:.0f} MB"
            )
    return max(shares) <= LIMITS["memory"]


def compare(name: str, rounds: int, tokens: int, runs: dict[str, Callable[[], float]]) -> bool:
    """Each run returns its seconds. They take turns; the first is one worker, the second `name`."""
    seconds = [[run() for run in runs.values()] for _ in range(rounds)]
    ratios = [statistics.median(each[0] / each[n] for each in seconds) for n in range(len(runs))]
    for title, times, ratio in zip(runs, zip(*seconds, strict=True), ratios, strict=True):
        print(f"{title}: {tokens / statistics.median(times):.0f} tokens/s, x{ratio:.2f}")
    return ratios[1] >= LIMITS[name]


def stages(arguments: argparse.Namespace) -> bool:
    in_two = {"pipeline_parallel_stages": 2, "ray_address": arguments.address}
    long, waited = Workload(1, arguments.prompt_tokens, 0), []
    with start(arguments.model) as plain, start(arguments.model, **in_two) as staged:
        for engine in (plain, staged):
            run_once(engine, Workload(1, 64, 0), 0)

        def in_stages() -> float:
            waited.append(run_once(staged, long, 0).seconds)
            return waited[-1]

        before = workers(staged)
        runs = {"one worker": lambda: run_once(plain, long, 0).seconds, "two stages": in_stages}
        met = compare("stages", arguments.rounds, long.prompt, runs)
        for then, now in zip(before, workers(staged), strict=True):
            busy = (now["library_seconds"] - then["library_seconds"]) / sum(waited)
            print(f"{now['part']}, {now['blocks']} blocks: computing for {busy:.0%} of the time")
    return met


def replicas(arguments: argparse.Namespace) -> bool:
    flags = [arguments.model, "-q", "q4", "--device", "cpu", "--threads", 1]
    count, length = 4, arguments.prompt_tokens // 4

    def ask(*servers: Served, length: int = length) -> float:
        prompts = [random.choices(range(256), k=length) for _ in range(count)]
        began = time.perf_counter()
        with contextlib.ExitStack() as stack:
            sent = (
                server.connection("/v1/completions", prompt=prompt, max_tokens=1)
                for server, prompt in zip(itertools.cycle(servers), prompts)
            )
            for connection in list(map(stack.enter_context, sent)):
                assert json.load(connection.getresponse())["usage"]["prompt_tokens"] == length
        return time.perf_counter() - began

    with (
        Served(*flags) as plain,
        Served(*flags) as other,
        Served(*flags, "--replicas", 2, "--ray-address", arguments.address) as both,
    ):
        for server in (plain, other, both):
            ask(server, length=16)
        runs = {
            "one worker": lambda: ask(plain),
            "two replicas": lambda: ask(both),
            "two separate servers, the most that these cores give": lambda: ask(plain, other),
        }
        met = compare("replicas", arguments.rounds, count * length, runs)
        taken = [both.metric("replica_requests_total", replica=number) for number in (1, 2)]
        print("requests to each replica: {:.0f} and {:.0f}".format(*taken))
    return met


@attrs.frozen
class Measured:
    """Seconds. Each pair is for one row, and for `CHUNK` rows."""

    block_bytes: int
    block: tuple[float, float]
    hop: tuple[float, float]
    total: tuple[float, float]
    """One sum between two shards."""


def step_seconds(engine: modelbay.Engine, rows: int, steps: int, spent: str) -> tuple[float, float]:
    """A step's whole time, and what each worker has `spent` in it."""

    def clock() -> list[float]:
        if engine._model.report_workers is None:
            return [engine._model.runner.library_seconds]
        return [worker[spent] for worker in workers(engine)]

    before, began = clock(), time.perf_counter()
    for work in [Workload(1, 1, steps - 1)] if rows == 1 else [Workload(1, rows, 0)] * steps:
        run_once(engine, work, 0)
    whole = time.perf_counter() - began
    return whole / steps, (sum(clock()) - sum(before)) / len(before) / steps


def measure(address: str) -> Measured:
    sizes = (1, 200), (CHUNK, 10)
    with start(ONE_BLOCK) as engine:
        run_once(engine, Workload(1, 1, 1), 0)
        manifest = engine._model.manifest
        size = sum(manifest.weights[number].nbytes for number in manifest.blocks[0].weights)
        decode = step_seconds(engine, 1, 16, "library_seconds")[1]
        prefill = step_seconds(engine, 128, 1, "library_seconds")[1] * CHUNK / 128
    options = {"ray_address": address, "prefill_chunk_size": 2 * CHUNK}
    with start(HOLLOW, pipeline_parallel_stages=2, **options) as engine:
        run_once(engine, Workload(1, CHUNK, 8), 0)
        steps = [step_seconds(engine, *each, "library_seconds") for each in sizes]
        hops = [whole / 2 - computing for whole, computing in steps]
    with start(HOLLOW, tensor_parallel_shards=2, **options) as engine:
        run_once(engine, Workload(1, CHUNK, 8), 0)
        # Two sums a block. The head's join is counted in with them.
        sums = [step_seconds(engine, *each, "collective_seconds")[1] / 4 for each in sizes]
    return Measured(size, (decode, prefill), (hops[0], hops[1]), (sums[0], sums[1]))


def estimate(arguments: argparse.Namespace) -> bool:
    known = measure(arguments.address)
    print(f"\n| At Llama-3-70B's width, in ms | 1 token | {CHUNK} tokens |\n|---|---|---|")
    for name, pair in (
        ("A block on one core", known.block),
        ("Handing a step to a stage", known.hop),
        ("A sum between two shards", known.total),
    ):
        print(f"| {name} | {pair[0] * 1e3:.2f} | {pair[1] * 1e3:.1f} |")

    def wire(size: float) -> float:
        return arguments.latency_us * 1e-6 + size * 8 / (arguments.gbit * 1e9)

    def for_rows(pair: tuple[float, float], rows: float) -> float:
        return pair[0] + (pair[1] - pair[0]) * (rows - 1) / (CHUNK - 1)

    def hop(rows: float) -> float:
        return for_rows(known.hop, rows) + wire(rows * WIDTH * 4)

    def total(shards: int, rows: float) -> float:
        """A ring has 2 (shards - 1) rounds, of which two shards' sum has 2."""
        piece = rows / shards
        return (shards - 1) * (for_rows(known.total, 2 * piece) + 2 * wire(piece * WIDTH * 4))

    reading = min(arguments.cores * known.block_bytes / known.block[0], arguments.memory_gb * 1e9)
    head = VOCABULARY * WIDTH * 8.5 / 8
    weights = BLOCKS * known.block_bytes + head
    token, logits = weights / reading, wire(VOCABULARY * 4)
    row = BLOCKS * known.block[1] / CHUNK / arguments.cores
    print(
        f"\nAn estimate for machines of {arguments.cores} such cores and {arguments.memory_gb:g} "
        f"GB/s, on a network of {arguments.gbit:g} Gbit/s and {arguments.latency_us:g} us:\n\n"
        "| Machines | Form | Weights on each, GB | One user, tokens/s | A user a machine, tokens/s "
        f"in all | A prompt of {PROMPT}, s |\n|---|---|---|---|---|---|"
    )

    def show(count: int, form: str, alone: float, together: float, prompt: float) -> None:
        figures = weights / count / 1e9, 1 / alone, count / together
        print(
            "| {} | {} | {:.1f} | {:.1f} | {:.1f} | {:.0f} |".format(count, form, *figures, prompt)
        )

    show(1, "whole", token, token, PROMPT * row)
    for count in (2, 4, 8):
        chunk, through = CHUNK / count, token + count * hop(1) + logits
        stage = chunk * row / count + hop(chunk)
        show(count, "stages", through, through, (PROMPT / chunk + count - 1) * stage)

        def step(rows: int, count: int = count) -> float:
            computing = max(token, rows * row) / count
            return computing + 2 * BLOCKS * total(count, rows) + hop(rows)

        together = step(count) + count * logits
        show(count, "shards", step(1) + logits, together, PROMPT / CHUNK * step(CHUNK))
    return True


def main() -> int:
    parts = {part.__name__: part for part in (memory, stages, replicas, estimate)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cores", type=int, default=16, help="of the estimate's machines")
    parser.add_argument("--memory-gb", type=float, default=100, help="their GB/s from memory")
    parser.add_argument("--gbit", type=float, default=10, help="their network's Gbit/s")
    parser.add_argument("--latency-us", type=float, default=50, help="and its delay, one way")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    with two_nodes() as arguments.address:
        missed = [name for name in arguments.parts if not parts[name](arguments)]
    for name in missed:
        print(f"{name} misses its limit of {LIMITS[name]}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
