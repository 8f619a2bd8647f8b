"""Names the architecture and operating system that run a library's host code."""

import platform
import re

from modelbay.errors import RequestError

_SPELLINGS = {"amd64": "x86_64", "arm64": "aarch64"}
_SYSTEMS = {"apple": "darwin", "android": "android", "linux": "linux", "windows": "windows"}


def machine(triple: str | None = None) -> str:
    """The architecture in an LLVM triple, or else this machine's."""
    name = triple.partition("-")[0] if triple else platform.machine().lower()
    return _SPELLINGS.get(name, name)


def system(triple: str | None = None) -> str:
    """The operating system in an LLVM triple, or else this machine's."""
    if triple is None:
        return platform.system().lower()
    if "-ios" in triple:
        return "ios"
    return next((name for word, name in _SYSTEMS.items() if word in triple), "none")


def read_triple(host: str) -> str | None:
    """Validate `--host` as an LLVM triple; `None` for `auto`, the device's usual host."""
    if host == "auto":
        return None
    shaped = re.fullmatch(r"\w+(-[\w.]+){1,3}", host)
    if not shaped or machine(host) not in ("x86_64", "aarch64", "wasm32"):
        raise RequestError(
            f"The host {host!r} is not supported. Use auto, or an LLVM triple for x86_64, aarch64 "
            "or wasm32, such as x86_64-linux-gnu, aarch64-linux-android or arm64-apple-darwin."
        )
    return host
