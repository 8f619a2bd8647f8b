"""`modelbay cache`: lists, verifies and removes the entries under MODELBAY_HOME."""

import datetime
from collections.abc import Sequence

import attrs
import click

from modelbay import cache as store
from modelbay import progress
from modelbay.cache import inventory
from modelbay.cli import options
from modelbay.errors import ModelbayError, RequestError
from modelbay.progress import in_bytes


@click.group()
def cache() -> None:
    """Show, check and remove what was kept from earlier runs."""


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
        if e.kind in ("weights", "libraries", "history")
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
    latest = datetime.datetime.now().timestamp() - (unused_for or 0) * 86400
    _remove([e for e in _named(names) if unused_for is None or e.used <= latest], as_json)


@cache.command()
@options.as_json
def clear(as_json: bool) -> None:
    """Remove all that is not in use, and the chat's history. The models' own files stay."""
    _remove(inventory.entries(), as_json)


@cache.command()
@click.argument("names", metavar="[MODEL_OR_ID]...", nargs=-1)
@options.as_json
def verify(names: tuple[str, ...], as_json: bool) -> None:
    """Read every file against its checksum, and discard those that are damaged."""
    entries, damaged = _named(names), list[str]()
    size = sum(entry.bytes for entry in entries)
    with progress.bar("Reading the cache", size, unit="B", unit_scale=True) as bar:
        for entry in entries:
            damaged += map(str, entry.discard_damaged())
            bar.update(entry.bytes)
    if as_json:
        options.print_json({"damaged": damaged, "bytes": size})
    elif not damaged:
        click.echo(f"Checked {in_bytes(size)}. Nothing is damaged.")
    if damaged:
        raise ModelbayError(
            "These files were damaged and are discarded. The next start of their model makes "
            "them again, so restart it if it is running:\n  " + "\n  ".join(damaged)
        )


def _named(names: Sequence[str]) -> list[inventory.CacheEntry]:
    """The entries that match any of `names`, or all of them if there are no names."""
    entries = inventory.entries()
    for name in names:
        if not any(entry.is_named(name) for entry in entries):
            raise RequestError(f"The cache holds nothing of {name}. See `modelbay cache list`.")
    return [entry for entry in entries if not names or any(map(entry.is_named, names))]


def _remove(entries: Sequence[inventory.CacheEntry], as_json: bool) -> None:
    users = {entry: entry.remove() for entry in entries}
    removed, kept = [e for e in entries if not users[e]], [e for e in entries if users[e]]
    size = sum(entry.bytes for entry in removed)
    if as_json:
        in_use = [{"id": entry.id, "processes": users[entry]} for entry in kept]
        options.print_json({"removed": [e.id for e in removed], "bytes": size, "in_use": in_use})
        return
    click.echo(f"Removed {in_bytes(size)}.")
    for process in sorted({process for entry in kept for process in users[entry]}):
        own = [entry for entry in kept if process in users[entry]]
        models = ", ".join(sorted({entry.model for entry in own if entry.model}))
        click.echo(
            f"Kept {in_bytes(sum(entry.bytes for entry in own))}{models and f' of {models}'}, "
            f"in use by process {process}. Run this again when that has ended."
        )
