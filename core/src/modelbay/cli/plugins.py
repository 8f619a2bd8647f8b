"""`modelbay list` and `modelbay doctor`: the installed plugins, and whether they work."""

import platform
from importlib import metadata
from typing import Any

import click

from modelbay import cache, target
from modelbay.cli import options
from modelbay.errors import ModelbayError, PluginError
from modelbay.imports import TVM, tvm_versions, unusable_tvm
from modelbay.progress import in_bytes
from modelbay.registry import status
from modelbay.registry.discovery import conflict, installed_plugins

_PACKAGES = ("modelbay", *TVM)


@click.command("list")
@options.as_json
def list_plugins(as_json: bool) -> None:
    """Show the installed plugins and their model types."""
    rows = [status.describe(plugin) for plugin in installed_plugins()]
    if as_json:
        options.print_json({"plugins": rows})
    else:
        _print_plugins(rows, "name", "version", "model_types")


@click.command()
@click.argument("names", nargs=-1, metavar="[PLUGIN]...")
@click.option("--quick", is_flag=True, help="Only import each plugin; build no model.")
@options.as_json
def doctor(names: tuple[str, ...], quick: bool, as_json: bool) -> None:
    """Try the plugins, and describe this machine.

    Each plugin, or each named one, is tried in its own process. Exits with 1 if anything is wrong.
    """

    plugins = installed_plugins()
    for name in names:
        if not any(plugin.is_named(name) for plugin in plugins):
            raise PluginError(f"No plugin named {name!r} is installed; `modelbay list` shows all.")
    chosen = [plugin for plugin in plugins if not names or any(map(plugin.is_named, names))]
    rows = status.examine(chosen, quick=quick)
    problems = _installation_problems()
    for model_type in sorted({name for plugin in plugins for name in plugin.modules}):
        if len(claims := [plugin for plugin in plugins if model_type in plugin.modules]) > 1:
            problems.append(conflict(model_type, claims))
    system = _system()
    errors = [row["error"] for row in rows if row["error"]] + problems
    if as_json:
        options.print_json({"plugins": rows, **system, "problems": problems})
    else:
        cpu = system["cpu"]
        options.print_table(
            [
                *((name, version or "missing") for name, version in system["versions"].items()),
                ("cpu", f"{cpu['machine']}, {cpu['cores']} cores"),
                ("instruction sets", ", ".join(cpu["instruction_sets"])),
                *([("gpu", _describe_gpu(gpu)) for gpu in system["gpus"]] or [("gpus", "none")]),
                ("cache", system["cache"]),
            ]
        )
        click.echo()
        _print_plugins(rows, "name", "version", "status", "model_types")
        for error in errors:
            click.echo(f"\n{error}")
    raise click.exceptions.Exit(1 if errors else 0)


def _describe_gpu(gpu: dict[str, Any]) -> str:
    name = gpu["name"]
    if "device" in gpu:
        name = f"{gpu['device']}, {name}, {gpu['architecture']}, {in_bytes(gpu['memory_bytes'])}"
    return f"{name}; it cannot be used: {gpu['obstacle']}" if gpu["obstacle"] else name


def _print_plugins(rows: list[dict[str, Any]], *columns: str) -> None:
    if not rows:
        click.echo("No plugin is installed. In a clone of the repository: pip install .")
        return
    cells = [[_types_of(r) if c == "model_types" else r[c] for c in columns] for r in rows]
    options.print_table([[column.replace("_", " ").upper() for column in columns], *cells])


def _types_of(row: dict[str, Any]) -> str:
    return ", ".join([*row["model_types"], *(f"{name} (head)" for name in row["draft_heads"])])


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _installation_problems() -> list[str]:
    try:
        missing = TVM.keys() - tvm_versions().keys()
    except ModelbayError as error:
        return [str(error)]
    return [str(unusable_tvm(f"{min(missing)} is missing"))] if missing else []


def _system() -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
        "cpu": {
            "machine": target.machine(),
            "cores": target.usable_cores(),
            "instruction_sets": [isa.name for isa in target.available_isas()],
        },
        "gpus": target.gpu_report(),
        "cache": str(cache.home()),
    }
