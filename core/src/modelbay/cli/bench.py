"""`bench`."""

from typing import Any

import click

from modelbay.cli import options
from modelbay.progress import in_bytes

_TESTS = ("prefill", "decode", "batch", "depth")


def _size(flag: str, default: int, help: str) -> Any:
    return click.option(flag, type=click.IntRange(1), default=default, show_default=True, help=help)


@click.command()
@options.model()
@click.option("--test", "tests", type=click.Choice(_TESTS), multiple=True, help="Default: all.")
@_size("--prompt-tokens", 512, "The prompt of the prefill test.")
@_size("--batch", 16, "Sequences in the batch test.")
@_size("--depth", 2048, "The prompt after which the depth test decodes.")
@_size("--steps", 64, "Tokens that each sequence decodes.")
@_size("--rounds", 3, "Each figure is the median of so many.")
@click.option("--temperature", type=click.FloatRange(0), default=0.0, help="Default: greedy.")
@click.option("--profile", is_flag=True, help="Add each kernel's time and the machine's limits.")
@click.option("--random-weights", is_flag=True, help="Need only the model's config.json.")
@options.engine
@options.as_json
def bench(model: str, tests: tuple[str, ...], profile: bool, as_json: bool, **flags: Any) -> None:
    """Measure MODEL's speed and memory on this machine."""
    from modelbay.bench.report import benchmark
    from modelbay.bench.speed import Workload
    from modelbay.engine.api.sync import Engine

    steps, rounds, temperature = flags.pop("steps"), flags.pop("rounds"), flags.pop("temperature")
    workloads = {
        "prefill": Workload(1, flags.pop("prompt_tokens"), 0),
        "decode": Workload(1, 16, steps),
        "batch": Workload(flags.pop("batch"), 32, steps),
        "depth": Workload(1, flags.pop("depth"), steps),
    }
    chosen = {name: workloads[name] for name in tests or _TESTS}
    # Nothing is asked twice, so a prefix cache would only add to the memory.
    usual = {"prefix_cache_mode": "disable", "max_num_sequence": workloads["batch"].sequences}
    with Engine(model, **options.engine_options(flags, **usual)) as engine:
        report = benchmark(engine, chosen, temperature, rounds, profile)
    if as_json:
        options.print_json(report)
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    click.echo(
        f"{report['model']}, {report['quantization']}, {report['instruction_set']}, "
        f"{report['threads']} threads; weights {in_bytes(report['weight_bytes'])}, "
        f"peak memory {in_bytes(report['peak_memory_bytes'])}\n"
    )
    limits = report.get("limits", {})

    def rate(value: float | None, limit: str) -> str:
        if value is None:
            return ""
        return f"{value:.1f}" + (f" ({value / limits[limit]:.0%})" if limits else "")

    rows = [
        (
            name,
            f"{test['tokens_per_s']:.1f}",
            f"{test['first_token_s']:.3f} s",
            rate(test.get("gb_per_s"), "memory_gb_per_s"),
            rate(test["gops"], "int8_gops"),
        )
        for name, test in report["tests"].items()
    ]
    options.print_table([("TEST", "TOKENS/S", "FIRST TOKEN", "GB/S", "GOPS"), *rows])
    if workers := report.get("workers"):
        click.echo()
        held = [
            (
                w["part"],
                w["host"],
                w["target"],
                in_bytes(w["weight_bytes"]),
                in_bytes(w["memory_bytes"]),
            )
            for w in workers
        ]
        options.print_table([("WORKER", "NODE", "TARGET", "WEIGHTS", "MEMORY"), *held])
    if limits:
        click.echo(
            f"\nThis machine reads {limits['memory_gb_per_s']:.1f} GB/s "
            f"and does {limits['int8_gops']:.0f} int8 GOPS."
        )
    for name, parts in report.get("profile", {}).items():
        click.echo(f"\n{name}: {parts['step_ms']:.2f} ms")
        times = {**parts["kernel_ms"], "Python": parts["python_ms"]}
        options.print_table(
            [
                (f"  {k}", f"{ms:8.2f} ms", f"{ms / parts['step_ms']:4.0%}")
                for k, ms in times.items()
            ]
        )
