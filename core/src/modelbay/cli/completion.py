"""Shell completion for the values of arguments and flags. It imports no plugin."""

import glob
import os
from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

from modelbay.cache import inventory


def _models(typed: str) -> list[str]:
    downloaded = sorted({entry.model for entry in inventory.entries(kinds=["listings"])})
    start = os.path.expanduser(typed)  # Not a Path, which would drop a final slash.
    folders = (typed + path[len(start) : -1] for path in glob.glob(f"{glob.escape(start)}*/"))
    files = (typed + path[len(start) :] for path in glob.glob(f"{glob.escape(start)}*.gguf"))
    return [*downloaded, *sorted([*folders, *files])]


def _plugins(_: str) -> list[str]:
    from modelbay.registry.discovery import installed_plugins

    return [plugin.name for plugin in installed_plugins()]


def _quantizations(_: str) -> Iterable[str]:
    from modelbay.quantization.schemes import SCHEMES

    return SCHEMES


def _devices(_: str) -> list[str]:
    from modelbay.target import GPUS

    compiling = click.get_current_context().command.name == "compile"
    return ["auto", "cpu", "cuda", *(GPUS if compiling else ())]


_COMPLETERS: dict[str, Callable[[str], Iterable[str]]] = {
    **dict.fromkeys(("model", "embedding_model", "rerank_model", "lora_adapter"), _models),
    **dict.fromkeys(("plugin", "plugins"), _plugins),
    **dict.fromkeys(("quantization", "quantizations"), _quantizations),
    "device": _devices,
}
_FILES = ("images", "dataset", "model_lib", "conv_template", "requests")


class _Text(click.types.StringParamType):
    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        if param.name in _FILES:
            return [CompletionItem(incomplete, type="file")]
        with ctx.scope(cleanup=False):
            offers = _COMPLETERS[str(param.name)](incomplete)
        return [CompletionItem(offer) for offer in offers if offer.startswith(incomplete)]


def add_completion(command: click.Command) -> click.Command:
    """Add completion to the command's text parameters that have known values or name files."""
    for param in command.params:
        if param.type is click.STRING and param.name in (*_COMPLETERS, *_FILES):
            param.type = _Text()
    return command
