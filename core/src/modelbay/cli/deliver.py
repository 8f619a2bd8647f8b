"""`modelbay deliver`: converts the models that a spec lists, and publishes them."""

import functools
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import click

from modelbay.cli import options
from modelbay.errors import ModelbayError, RequestError, describe, was_interrupted
from modelbay.paths import user_path
from modelbay.progress import in_bytes, notice

if TYPE_CHECKING:
    from modelbay.shipping.delivery.run import Outcome
    from modelbay.shipping.delivery.spec import Delivery

_DONE = {"converted": "delivered", "renewed": "config renewed"}
_DRY_RUN = {"converted": "would convert", "renewed": "would renew the config"}


@click.command()
@click.argument("spec", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Say what would be done, and publish nothing.")
@click.option("--config-only", is_flag=True, help="Renew all but the weights that are there.")
@click.option("--reconvert", is_flag=True, help="Convert weights that are up to date too.")
@click.option("--overwrite", is_flag=True, help="Replace another model there, or edits to this.")
@click.option("--only", multiple=True, metavar="MODEL_ID", help="Just this model. May be repeated.")
@click.option("--username", help="For {username} in a destination. Default: who is logged in.")
@click.option("--threads", type=click.IntRange(1), help="Default: every core.")
@options.as_json
def deliver(
    spec: Path,
    only: tuple[str, ...],
    username: str | None,
    threads: int | None,
    as_json: bool,
    **switches: bool,
) -> None:
    """Convert the models that SPEC lists, and publish each to a folder or the hub."""
    from modelbay.shipping.delivery import run
    from modelbay.shipping.delivery.checkpoint import SourceCheckpoint
    from modelbay.shipping.delivery.hub import logged_in_user
    from modelbay.shipping.delivery.spec import read_spec
    from modelbay.target import usable_cores

    flags = run.Flags(threads=threads or usable_cores(), **switches)
    if flags.config_only and flags.reconvert:
        raise click.UsageError("--config-only converts nothing. Leave it out, or --reconvert.")
    deliveries = read_spec(user_path(spec), functools.cache(lambda: username or logged_in_user()))
    deliveries = _chosen(deliveries, only)
    open_checkpoint, results = functools.lru_cache(1)(SourceCheckpoint), []
    for number, delivery in enumerate(deliveries, 1):
        notice(f"[{number}/{len(deliveries)}] {delivery} to {delivery.destination}")
        try:
            outcome = run.deliver(delivery, open_checkpoint(delivery.model), flags)
        except Exception as error:
            if was_interrupted(error):
                raise
            outcome = run.Outcome(status="failed", error=_error_message(error))
            debug = click.get_current_context().meta.get("debug")
            notice(traceback.format_exc() if debug else f"Failed: {outcome.error}")
        results.append((delivery, outcome))

    (_print_json if as_json else _print_table)(results, flags.dry_run)
    if failures := [f"\n  {each}: {outcome.error}" for each, outcome in results if outcome.error]:
        count = f"{len(failures)} of {len(results)}"
        raise click.ClickException(f"{count} deliveries failed:{''.join(failures)}")


def _chosen(deliveries: "list[Delivery]", only: Sequence[str]) -> "list[Delivery]":
    known = dict.fromkeys(each.model_id for each in deliveries)
    if unknown := [name for name in only if name not in known]:
        raise RequestError(f"The spec has no model {unknown[0]}. Give one of {', '.join(known)}.")
    return [each for each in deliveries if not only or each.model_id in only]


def _error_message(error: Exception) -> str:
    from modelbay.system import resources

    if isinstance(error, ModelbayError):
        return resources.explain_limit(error) or str(error)
    unexpected = f"{describe(error)}. This is a bug in modelbay; --debug shows where."
    return resources.explain(error) or unexpected


def _print_json(results: "Sequence[tuple[Delivery, Outcome]]", dry_run: bool) -> None:
    rows = [
        {"model_id": each.model_id, "quantization": each.quantization}
        | {"destination": str(each.destination), **attrs.asdict(outcome)}
        for each, outcome in results
    ]
    options.print_json({"dry_run": dry_run, "deliveries": rows})


def _print_table(results: "Sequence[tuple[Delivery, Outcome]]", dry_run: bool) -> None:
    rows = [("MODEL", "QUANTIZATION", "DESTINATION", "RESULT")]
    for each, outcome in results:
        visibility = {None: "", True: " (private)", False: " (public)"}[outcome.private]
        result = (_DRY_RUN if dry_run else _DONE).get(outcome.status)
        result = result or outcome.status.replace("_", " ")
        result += f", {in_bytes(outcome.bytes)}" if outcome.bytes else ""
        result += f"; your {', '.join(outcome.kept)} kept" if outcome.kept else ""
        rows.append((each.model_id, each.quantization, f"{each.destination}{visibility}", result))
    options.print_table(rows)
