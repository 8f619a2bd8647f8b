"""`cache`."""

import datetime
from collections.abc import Sequence

import attrs
import click

from modelbay import cache as store
from modelbay.cache import inventory
from modelbay.cli import options
from modelbay.errors import RequestError
from modelbay.progress import in_bytes


@click.group()
def cache() -> None:
    """Show and remove what was kept from earlier runs."""


@cache.command("list")
@options.as_json
def list_entries(as_json: bool) -> None:
    """Show each entry, with its size and its last use."""
    entries = inventory.entries()
    total = sum(entry.bytes for entry in entries)
    if as_json:
        rows = [attrs.asdict(entry) | {"path": str(entry.path)} for entry in entries]
        return options.print_json({"path": str(store.home()), "bytes": total, "entries": rows})
    shown = [
        (e.id, e.kind, e.model, e.form, in_bytes(e.bytes), datetime.date.fromtimestamp(e.used))
        for e in entries
        if e.kind in ("downloads", "weights", "libraries")
    ]
    if shown:
        options.print_table([("ID", "KIND", "MODEL", "FORM", "SIZE", "USED"), *shown])
    return click.echo(f"{in_bytes(total)} in {store.home()}")


@cache.command()
def path() -> None:
    """Print the cache's folder."""
    click.echo(store.home())


@cache.command()
@click.argument("names", metavar="MODEL_OR_ID...", nargs=-1)
@click.option("--unused-for", type=click.FloatRange(0), metavar="DAYS", help="Only those this old.")
@options.as_json
def remove(names: tuple[str, ...], unused_for: float | None, as_json: bool) -> None:
    """Remove all that belongs to a model, or single entries."""
    if not names and unused_for is None:
        raise click.UsageError("Give a model, an id from `cache list`, or --unused-for.")
    entries = inventory.entries()
    for name in names:
        if not any(entry.is_named(name) for entry in entries):
            raise RequestError(f"The cache holds nothing of {name}. See `modelbay cache list`.")
    latest = datetime.datetime.now().timestamp() - (unused_for or 0) * 86400
    named = (entry for entry in entries if not names or any(map(entry.is_named, names)))
    _remove([entry for entry in named if unused_for is None or entry.used <= latest], as_json)


@cache.command()
@options.as_json
def clear(as_json: bool) -> None:
    """Remove every entry. Converted folders lie outside the cache, and stay."""
    _remove(inventory.entries(), as_json)


def _remove(entries: Sequence[inventory.Entry], as_json: bool) -> None:
    for entry in entries:
        entry.remove()
    size = sum(entry.bytes for entry in entries)
    if as_json:
        options.print_json({"removed": [entry.id for entry in entries], "bytes": size})
    else:
        click.echo(f"Removed {in_bytes(size)}.")
