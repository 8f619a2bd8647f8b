"""What live LoRA adapters cost: streams spread over several, against an engine that has none."""

import argparse
import concurrent.futures
import statistics
import sys
import tempfile
import time
from pathlib import Path

import modelbay
from modelbay.pipeline.source import Source

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from adapters import write_adapter

FLOOR = 0.8


def run(engine: modelbay.Engine, models: list[str | None], tokens: int) -> tuple[float, float]:
    """Tokens for each second of the clock, and for each second of CPU time."""

    def stream(number: int) -> int:
        chunks = engine.completions.create(
            model=models[number],
            prompt=f"Chapter {number}. It was early, and",
            max_tokens=tokens,
            temperature=0,
            ignore_eos=True,
            return_token_ids=True,
            stream=True,
        )
        return sum(len(chunk.choices[0].token_ids) for chunk in chunks)

    began, began_cpu = time.perf_counter(), time.process_time()
    with concurrent.futures.ThreadPoolExecutor(len(models)) as pool:
        total = sum(pool.map(stream, range(len(models))))
    return total / (time.perf_counter() - began), total / (time.process_time() - began_cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("-q", "--quantization", default="q4")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--modules", default="_proj", help="a regex; default: every block matrix")
    parser.add_argument("--tokens", type=int, default=64, help="in each reply")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()

    options = {"quantization": flags.quantization, "threads": flags.threads}
    options["prefix_cache_mode"] = "disable"
    base = Source.open(flags.model).fetched(weights=True).folder.path
    with tempfile.TemporaryDirectory() as scratch:
        folders = {
            f"adapter-{n}": write_adapter(
                base, Path(scratch, str(n)), flags.modules, flags.rank, n, 0.01
            )
            for n in range(flags.adapters)
        }
        names = [list(folders)[n % flags.adapters] for n in range(flags.streams)]
        with (
            modelbay.Engine(flags.model, **options) as plain,
            modelbay.Engine(flags.model, **options, lora_modules=folders) as adapted,
        ):
            ways = {"without": (plain, [None] * flags.streams), "with": (adapted, names)}
            for way in ways.values():  # The first run pays for mapping the weights.
                run(*way, 4)
            speeds: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
            for number in range(flags.rounds):
                for name in sorted(ways, reverse=number % 2 == 1):
                    speeds[name].append(run(*ways[name], flags.tokens))

    print(
        f"{flags.model}, {flags.quantization}, {flags.streams} x {flags.tokens} tokens, "
        f"{flags.adapters} adapters of rank {flags.rank} on {flags.modules}"
    )
    for name, rounds in speeds.items():
        values = [by_clock for by_clock, _ in rounds]
        spread = f"{min(values):.0f} to {max(values):.0f}"
        print(f"{name:<7} {statistics.median(values):.0f} tokens/s ({spread})")
    pairs = list(zip(speeds["with"], speeds["without"], strict=True))
    share, by_cpu = (statistics.median(a[n] / b[n] for a, b in pairs) for n in range(2))
    print(f"Adapters keep {share:.1%}, and {by_cpu:.1%} by CPU time; the floor is {FLOOR:.0%}")
    sys.exit(share < FLOOR)


if __name__ == "__main__":
    main()
