"""Whether each plugin works, as `modelbay doctor` and the server's `/plugins` report it."""

from collections.abc import Sequence

from modelbay.errors import PluginError
from modelbay.json_types import JsonObject
from modelbay.registry.discovery import PluginInfo
from modelbay.system.child import kill_all
from modelbay.system.resources import usable_cores


def describe(plugin: PluginInfo) -> JsonObject:
    return {
        "name": plugin.name,
        "version": plugin.version,
        "model_types": sorted(plugin.modules),
        "draft_heads": sorted({name.partition(".")[0] for name in plugin.heads}),
    }


def examine(plugins: Sequence[PluginInfo], *, quick: bool) -> list[JsonObject]:
    """Try each plugin in its own process. If `quick`, only import it, and build no model."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(usable_cores()) as pool:
        try:
            return list(pool.map(lambda each: describe(each) | _examine(each, quick), plugins))
        except KeyboardInterrupt:
            pool.shutdown(wait=False, cancel_futures=True)
            kill_all()
            raise


def _examine(plugin: PluginInfo, quick: bool) -> JsonObject:
    from modelbay.registry.probe import probe

    if reason := plugin.incompatibility():
        return {"status": "incompatible", "error": reason}
    one_type_for_each_module = {module: name for name, module in plugin.claims.items()}
    for model_type in one_type_for_each_module.values():
        try:
            error = probe(
                plugin,
                model_type,
                "modelbay.registry.probe"
                if quick or model_type not in plugin.modules
                else "modelbay.pipeline.trial",
            )
        except PluginError as crash:
            error = str(crash)
        if error:
            return {"status": "broken", "error": error}
    return {"status": "ok", "error": None}
