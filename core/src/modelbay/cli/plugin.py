"""`plugin new` and `plugin check`: the commands for a plugin's author."""

import json
import shlex
from pathlib import Path

import attrs
import click

from modelbay.cli import options


@click.group()
def plugin() -> None:
    """Write a plugin for a new model family, and check it."""


@plugin.command()
@click.argument("name")
@click.option("--from", "model", metavar="MODEL", help="Start from this checkpoint's architecture.")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="The new folder. Default: modelbay-NAME.",
)
@options.as_json
def new(name: str, model: str | None, output: Path | None, as_json: bool) -> None:
    """Write the distribution modelbay-NAME: hooks, config, model, an example and tests.

    With --from, it reads the config and the tensor names of MODEL, but none of its weights, fills
    in what it recognises, marks each guess, and lists the rest.
    """
    from modelbay.testing.scaffold.write import new_plugin

    made = new_plugin(name, model, output)
    if as_json:
        return options.print_json(attrs.asdict(made))
    keys = [f"{key}: {json.dumps(value):.60}" for key, value in made.unclaimed_keys.items()]
    sections = {
        f"Wrote {made.folder}, for the model type {made.model_type}:": made.files,
        "Unclaimed keys. Read or refuse those that change the maths, in config.py:": keys,
        "Unclaimed tensors. Give each a parameter in model.py, or a rule:": made.unclaimed_tensors,
        "Parameters that no tensor fills. Add a rule, or take them out:": made.unfilled_parameters,
        "Shapes that differ:": made.wrong_shapes,
        "Guesses. Hold each against the publisher's code, then delete its comment:": made.guesses,
        "Note:": made.notes,
    }
    for title, lines in sections.items():
        if lines:
            click.echo("\n  ".join([title, *lines]))
    return click.echo(f"Next: modelbay plugin check {shlex.quote(made.folder)}")


@plugin.command()
@click.argument("plugins", metavar="NAME_OR_FOLDER...", nargs=-1)
@click.option("--all", "every", is_flag=True, help="Check every installed plugin.")
@click.option("--example", help="Only this example.")
@click.option(
    "-q",
    "--quantization",
    "quantizations",
    multiple=True,
    help="Only this quantization besides q0f32; may be repeated. Default: all.",
)
@click.option("--no-published-size", is_flag=True, help="Compile no model at its real size.")
@options.as_json
def check(
    plugins: tuple[str, ...],
    every: bool,
    example: str | None,
    quantizations: tuple[str, ...],
    no_published_size: bool,
    as_json: bool,
) -> None:
    """Check plugins on tiny models with seeded weights.

    A folder need not be installed. Every example runs in q0f32, and the first in every other
    quantization too. Exits with 1 if a check fails, or has no reference to compare with.
    """
    from modelbay.registry.discovery import installed_plugins
    from modelbay.testing.check.suite import check_plugins
    from modelbay.testing.results import Result, verdict

    if every:
        plugins += tuple(each.name for each in installed_plugins())
    if not plugins:
        raise click.UsageError("Give a plugin's name or folder, or --all with some installed.")
    announced = set()

    def show(name: str, result: Result) -> None:
        if as_json:
            return
        if name not in announced:
            announced.add(name)
            click.echo(name)
        click.echo(result)
        if result.traceback and click.get_current_context().meta.get("debug"):
            click.echo(result.traceback)

    chosen = [name for name in quantizations if name != "q0f32"] if quantizations else None
    reports = check_plugins(
        plugins,
        example=example,
        quantizations=chosen,
        published=not no_published_size,
        on_result=show,
    )
    passed = all(report.passed for report in reports)
    if as_json:
        rows = [attrs.asdict(report) | {"passed": report.passed} for report in reports]
        options.print_json({"passed": passed, "plugins": rows})
    else:
        click.echo(verdict([result for report in reports for result in report.results]))
    raise click.exceptions.Exit(0 if passed else 1)
