"""`modelbay bench`: measures a model's speed and memory, or its quality after quantization."""

import contextlib
from typing import Any, BinaryIO

import click

from modelbay.cli import options
from modelbay.progress import in_bytes

_TESTS = ("prefill", "decode", "batch", "depth")
_NOT_FOR_QUALITY = (
    "random_weights",
    "model_lib",
    "pipeline_parallel_stages",
    "tensor_parallel_shards",
    "overrides",
)


def _size(flag: str, default: int, help: str) -> options.Decorator:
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
@click.option("--quality", is_flag=True, help="Measure the loss beside the float model instead.")
@click.option("--text", type=click.File("rb"), help="For --quality. Default: a page of prose.")
@_size("--tokens", 4096, "How much of that text.")
@click.option("--reference", metavar="MODEL", help="For --quality, if MODEL is already quantized.")
@options.engine
@options.as_json
def bench(model: str, tests: tuple[str, ...], profile: bool, as_json: bool, **flags: Any) -> None:
    """Measure MODEL's speed and memory on this machine, or its quality."""
    text, tokens, reference = flags.pop("text"), flags.pop("tokens"), flags.pop("reference")
    if flags.pop("quality"):
        figures = _quality(model, reference, text, tokens, flags)
        return options.print_json(figures) if as_json else _print_quality(figures)
    if text or reference:
        raise click.UsageError("--text and --reference go with --quality.")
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
    # No prompt is sent twice, so a prefix cache would only add to the memory.
    usual = {"prefix_cache_mode": "disable", "max_num_sequence": workloads["batch"].sequences}
    with Engine(model, **options.engine_options(flags, **usual)) as engine:
        report = benchmark(engine, chosen, temperature, rounds, profile)
    return options.print_json(report) if as_json else _print(report)


def _quality(
    model: str, reference: str | None, text: BinaryIO | None, tokens: int, flags: dict[str, Any]
) -> dict[str, Any]:
    from modelbay.checkpoint.files import decode_text
    from modelbay.pipeline.prepare import prepare
    from modelbay.pipeline.source import Source
    from modelbay.target import usable_cores
    from modelbay.testing.quality import FloatReference
    from modelbay.testing.running import PROSE

    for name in _NOT_FOR_QUALITY:
        if flags[name]:
            raise click.UsageError(f"--quality does not go with --{name.replace('_', '-')}.")
    prose = decode_text(text.read(), text.name) if text else PROSE.read_text("utf-8")
    source = Source.open(model, flags["plugin"], flags["original_config"])
    original = Source.open(reference, flags["plugin"]) if reference else source
    threads = flags["threads"] or usable_cores()
    with contextlib.closing(FloatReference(original, prose, tokens, threads)) as floats:
        rounded = prepare(
            source, flags["quantization"], flags["device"], threads, dataset=flags["dataset"]
        )
        return {"model": model, "quantization": rounded.scheme.name, **floats.compare(rounded)}


def _print_quality(figures: dict[str, Any]) -> None:
    perplexity = "{perplexity:.3f}, {perplexity_ratio:.3f} times the float model's"
    options.print_table(
        [
            ("quantization", figures["quantization"]),
            ("weights", in_bytes(figures["weight_bytes"])),
            ("tokens", f"{figures['tokens']:,}"),
            ("perplexity", perplexity.format(**figures)),
            ("KL divergence", f"{figures['kl_divergence']:.4f}"),
            ("same top token", f"{figures['same_top_token']:.1%}"),
        ]
    )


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
