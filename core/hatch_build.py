"""Puts the sources of the browser's host, which lie outside this project, into its packages."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCES = ("package.json", "package-lock.json", "build.js", "src", "wasm")


class CustomBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        host = Path(self.root).parent / "hosts/js"
        if version != "editable" and host.is_dir():  # A source distribution has them in place.
            place = f"{'src/' if self.target_name == 'sdist' else ''}modelbay/shipping/js"
            build_data["force_include"] |= {str(host / n): f"{place}/{n}" for n in _SOURCES}
