"""Flags that several commands share, and the printing of reports."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

Decorator = Callable[[Any], Any]

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
quantization = click.option(
    "-q", "--quantization", help="Such as q8, q6 or q4_mixed. Default: as stored, or by size."
)
dataset = click.option("--dataset", help="Your own text to calibrate on: a text or .jsonl file.")
device = click.option("--device", default="auto", show_default=True, help="auto, cpu or cuda[:N].")
threads = click.option(
    "--threads", type=click.IntRange(1), help="Default: every core, shared among workers."
)
kv_cache_dtype = click.option(
    "--kv-cache-dtype",
    type=click.Choice(["auto", "int8", "float16", "float32"]),
    help="Default: int8 on a CPU with integer weights, and else floats.",
)
conv_template = click.option(
    "--conv-template", help="Another chat format: a name such as chatml, or a Jinja file."
)
plugin = click.option("--plugin", help="The plugin to use, if several claim the model's type.")
original_config = click.option(
    "--original-config",
    metavar="CHECKPOINT",
    help="For a folder of MLC-LLM's: the hub id, folder or config.json that it was made from.",
)


def together(*decorators: Decorator) -> Decorator:
    """Combine several click decorators into one, keeping their order in the help."""

    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _keep_revision(context: click.Context, _: click.Parameter, revision: str | None) -> None:
    context.meta["revision"] = revision


def _at_revision(context: click.Context, _: click.Parameter, model: str | None) -> str | None:
    if (revision := context.meta.get("revision")) is None or context.resilient_parsing:
        return model
    from modelbay.checkpoint.hub.names import at_revision

    if model is None:
        raise click.UsageError("--revision needs a MODEL.")
    return at_revision(model, revision)


def model(*, required: bool = True) -> Decorator:
    """The MODEL argument and `--revision`, which is merged into it as `org/name@revision`."""
    return together(
        click.argument("model", required=required, callback=_at_revision),
        click.option(
            "--revision",
            is_eager=True,
            expose_value=False,
            callback=_keep_revision,
            help="For a model on the hub: a branch, a tag or a commit. Also as MODEL@REVISION.",
        ),
    )


def parse_assignments(text: str) -> dict[str, str]:
    """Parse MLC-LLM's syntax `name=value;name=value`."""
    pairs = [part.partition("=") for part in text.split(";") if part.strip()]
    for name, equals, _ in pairs:
        if not equals or not name.strip():
            raise ValueError(f"{name.strip()!r} is not of the form name=value")
    return {name.strip(): value.strip() for name, _, value in pairs}


def as_number(text: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def read_overrides(
    _: click.Context, __: click.Parameter, text: str
) -> dict[str, int | float | str]:
    try:
        return {name: as_number(value) for name, value in parse_assignments(text).items()}
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


engine = together(
    quantization,
    dataset,
    device,
    click.option("--model-lib", help="A library from `compile`. Default: compile one."),
    threads,
    kv_cache_dtype,
    click.option(
        "--pipeline-parallel-stages",
        type=click.IntRange(1),
        metavar="N",
        help="Give each of N workers a range of blocks.",
    ),
    click.option(
        "--tensor-parallel-shards",
        type=click.IntRange(1),
        metavar="N",
        help="Split every block among N workers.",
    ),
    click.option(
        "--ray-address", metavar="HOST:PORT", help="A Ray cluster for the workers. Default: here."
    ),
    plugin,
    original_config,
    conv_template,
    click.option(
        "--overrides",
        default="",
        callback=read_overrides,
        help='Engine options, as "context_window_size=4096;prefill_chunk_size=256".',
    ),
)


def _read_adapters(
    _: click.Context, __: click.Parameter, texts: Sequence[str]
) -> dict[str, str] | None:
    """Parse vLLM's two forms: `NAME=PATH`, and a JSON object with `name` and `path`."""
    adapters: dict[str, str] = {}
    for text in texts:
        name, _equals, place = text.partition("=")
        with contextlib.suppress(ValueError):
            match json.loads(text):
                case {"name": str(name), "path": str(place)}:
                    pass
                case _:
                    name = ""
        if not (name and place):
            raise click.BadParameter(f"{text!r} is not of the form NAME=PATH")
        if name in adapters:
            raise click.BadParameter(f"two adapters are named {name}")
        adapters[name] = place
    return adapters or None


lora_modules = click.option(
    "--lora-modules",
    multiple=True,
    callback=_read_adapters,
    metavar="NAME=PATH...",
    help="LoRA adapters of MODEL, which a request chooses by its model.",
)


class WithLists(click.Command):
    """Reads MLC's and vLLM's `--flag A B`, which click knows only as `--flag A --flag B`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        repeated: list[str] = []
        flag = None
        for argument in args:
            if argument.startswith("-"):
                flag = argument if argument in ("--additional-models", "--lora-modules") else None
            elif flag == "--lora-modules" and not re.search("[={]", argument):
                flag = None  # The command's own arguments may follow.
            elif flag and repeated[-1] != flag:
                repeated.append(flag)
            repeated.append(argument)
        return super().parse_args(ctx, repeated)


sampling = together(
    click.option("--system", help="A system message."),
    click.option("--max-tokens", type=click.IntRange(0), help="The longest reply."),
    click.option("--temperature", type=click.FloatRange(0), help="0 takes the likeliest token."),
    click.option("--top-p", type=click.FloatRange(0, 1)),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option(
        "--reasoning-effort",
        metavar="EFFORT",
        help="For a model that can think: none switches that off; low, medium or high, on.",
    ),
    click.option(
        "--allow-control-tokens",
        is_flag=True,
        help="Read a name such as <|im_end|> in a message as that token, not as text.",
    ),
)


def take_sampling(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the sampling flags from `flags`, and return them as request fields."""
    names = ("max_tokens", "temperature", "top_p", "seed", "reasoning_effort")
    return {name: flags.pop(name) for name in names}


def engine_options(flags: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Merge the options for `Engine`: `--overrides` wins over flags, and flags over `defaults`."""
    given = defaults | flags
    overrides = given.pop("overrides")
    if taken := overrides.keys() & {"model", "self"}:  # `Engine` itself refuses any other name.
        raise click.BadParameter(f"{min(taken)} is no engine option", param_hint="--overrides")
    return given | overrides


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2, ensure_ascii=False))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(str(c).ljust(w) for c, w in zip(row, widths, strict=True)).rstrip())
