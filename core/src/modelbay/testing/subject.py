"""The plugin under test: an installed one, or a folder that is treated as installed meanwhile."""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import attrs

from modelbay import cache
from modelbay.errors import PluginError
from modelbay.json_types import JsonObject
from modelbay.paths import user_path
from modelbay.registry.discovery import GROUP, HEAD_GROUP, PluginInfo, installed_plugins


@attrs.frozen
class PluginUnderTest:
    info: PluginInfo
    packages: dict[str, Path]
    """Each top-level package that an entry point names: its folder, or its one file."""


@contextlib.contextmanager
def opened(plugin: str | os.PathLike[str]) -> Iterator[PluginUnderTest]:
    """Yield a plugin, given its distribution's name or the folder with its `pyproject.toml`."""
    folder = user_path(plugin)
    if (folder / "pyproject.toml").is_file():
        with _as_installed(folder.absolute()) as name:
            yield _installed(name)
    else:
        yield _installed(os.fspath(plugin))


def _installed(name: str) -> PluginUnderTest:
    plugins = {plugin.name: plugin for plugin in installed_plugins()}
    wanted = re.sub(r"[-_.]+", "-", name).lower()
    if (info := plugins.get(wanted) or plugins.get(f"modelbay-{wanted}")) is None:
        raise PluginError(
            f"{name} is neither a folder with a pyproject.toml nor an installed plugin "
            f"(installed: {', '.join(plugins) or 'none'})."
        )
    packages = {}
    for package in sorted({module.split(".")[0] for module in info.claims.values()}):
        if (spec := importlib.util.find_spec(package)) is None:
            raise PluginError(
                f"An entry point of {info} names the module {package}, which is not there. Give "
                'it the module that holds the hooks, as in: acme = "modelbay_acme"'
            )
        packages[package] = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
    return PluginUnderTest(info, packages)


@contextlib.contextmanager
def _as_installed(folder: Path) -> Iterator[str]:
    """Put the folder's code and metadata first on the import path, which child processes share."""
    project = _read_project(folder / "pyproject.toml")
    packages = {module.split(".")[0] for module in _hook_modules(project)}

    def unload() -> dict[str, ModuleType]:
        importlib.invalidate_caches()
        cache.code_digest.cache_clear()
        names = [name for name in sys.modules if name.split(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    with tempfile.TemporaryDirectory() as scratch:
        _write_metadata(Path(scratch), project)
        added = [scratch, str(folder / "src" if (folder / "src").is_dir() else folder)]
        sys.path[:0] = added
        shadowed = unload()
        try:
            yield project["name"]
        finally:
            for entry in added:
                sys.path.remove(entry)
            unload()
            sys.modules.update(shadowed)


def _entry_points(project: JsonObject) -> dict[str, JsonObject]:
    groups = project.get("entry-points")
    given = groups.items() if isinstance(groups, dict) else ()
    return {group: entries for group, entries in given if isinstance(entries, dict)}


def _hook_modules(project: JsonObject) -> list[str]:
    """The modules of the plugin's model types and draft heads."""
    groups = _entry_points(project)
    return [module for group in (GROUP, HEAD_GROUP) for module in groups.get(group, {}).values()]


def _read_project(file: Path) -> JsonObject:
    try:
        project = tomllib.loads(file.read_text(encoding="utf-8")).get("project", {})
    except (ValueError, OSError) as error:
        raise PluginError(f"Cannot read {file} as TOML ({error}).") from error
    modules = _hook_modules(project)
    if (
        isinstance(project.get("name"), str)
        and modules
        and all(isinstance(m, str) for m in modules)
    ):
        return project
    raise PluginError(
        f"{file} declares no plugin. It needs a name under [project], and under "
        f'[project.entry-points."{GROUP}"] a line for each model type: acme = "modelbay_acme"'
    )


def _write_metadata(site: Path, project: JsonObject) -> None:
    version = project.get("version", "0")
    record = site / f"{re.sub(r'[^A-Za-z0-9]+', '_', project['name'])}-0.dist-info"
    record.mkdir()
    fields = ["Metadata-Version: 2.1", f"Name: {project['name']}", f"Version: {version}"]
    fields += [f"Requires-Dist: {need}" for need in project.get("dependencies", [])]
    (record / "METADATA").write_text("\n".join(fields), encoding="utf-8")
    lines = []
    for group, entries in _entry_points(project).items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
    (record / "entry_points.txt").write_text("\n".join(lines), encoding="utf-8")
