"""Checks that a worker has the driver's code. Workers of any version must be able to answer."""

from importlib import metadata
from pathlib import Path

from modelbay import cache
from modelbay.errors import ModelbayError
from modelbay.registry.discovery import installed_plugins

Versions = dict[str, tuple[str, str]]
"""For each distribution that is installed, its version and a hash of its code."""


def installed(plugin: str) -> Versions:
    core = metadata.version("modelbay"), cache.code_digest(Path(__file__).parent.parent)
    plugins = (each for each in installed_plugins() if each.name == plugin)
    return {"modelbay": core} | {each.name: (each.version, each.code_digest()) for each in plugins}


def check_same(worker: str, theirs: Versions, ours: Versions) -> None:
    for name, (version, code) in ours.items():
        if name not in theirs:
            found = f"lacks {name}"
        elif theirs[name][0] != version:
            found = f"has {name} {theirs[name][0]}"
        elif theirs[name][1] != code:
            found = f"has other code under the name {name} {version}"
        else:
            continue
        raise ModelbayError(
            f"{worker} {found}, but this machine has {name} {version}. Install the same on "
            "every node."
        )
