"""`serve`."""

import json
from typing import Any

import click

from modelbay.cli import options

_OF_THE_FIRST_MODEL = (
    "conv_template",
    "draft_model",
    "draft_model_lib",
    "original_config",
    "model_lib",
    "plugin",
    "spec_draft_length",
    "speculative_mode",
)
_OF_ANY_MODEL = ("dataset", "device", "gpu_memory_utilization", "mode", "quantization", "threads")


class _Serve(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """MLC's `--additional-models A B`, which click knows only as the flag given twice."""
        flag, listing = "--additional-models", False
        spread: list[str] = []
        for argument in args:
            if argument.startswith("-"):
                listing = argument == flag
            elif listing and spread[-1] != flag:
                spread.append(flag)
            spread.append(argument)
        return super().parse_args(ctx, spread)


def _json_list(_: click.Context, __: click.Parameter, text: str) -> list[str]:
    try:
        values = json.loads(text)
    except ValueError:
        values = None
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise click.BadParameter("""give a JSON list of strings, such as '["*"]'""")
    return values


def _api_key(_: click.Context, __: click.Parameter, key: str | None) -> str | None:
    if key is not None and not (key and key.isascii() and key == key.strip()):
        raise click.BadParameter("give ASCII text that is not empty and has no space at its ends")
    return key


@click.command(cls=_Serve)
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="Default: 8000.")
@click.option(
    "--api-key",
    envvar="MODELBAY_API_KEY",
    show_envvar=True,
    callback=_api_key,
    help="Clients must send it as a bearer token.",
)
@click.option(
    "--mode",
    type=click.Choice(["interactive", "local", "server"]),
    default="local",
    show_default=True,
    help="Run 1, 4 or 128 sequences at once.",
)
@options.engine
@click.option(
    "--replicas",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    help="Run N copies of the model on Ray, behind the one endpoint.",
)
@click.option(
    "--additional-models", multiple=True, metavar="MODEL[,LIB]...", help="Serve these too."
)
@click.option("--embedding-model", metavar="MODEL", help="The model for /v1/embeddings.")
@click.option("--embedding-model-lib", metavar="LIB", help="Its library from `compile`.")
@click.option(
    "--speculative-mode",
    metavar="MODE",
    help="disable, prompt_lookup, or small_draft, which drafts with the first additional model.",
)
@click.option("--prefix-cache-mode", type=click.Choice(["radix", "disable"]))
@click.option("--allow-picture-urls", is_flag=True, help="Fetch pictures from public addresses.")
@click.option("--allow-private-picture-urls", is_flag=True, help="From your own network too.")
@click.option(
    "--allow-hosts",
    default="[]",
    callback=_json_list,
    help="Names by which clients may call the server, beside localhost, as a JSON list.",
)
@click.option(
    "--allow-origins", default="[]", callback=_json_list, help="For CORS, as a JSON list."
)
@click.option("--allow-methods", default='["*"]', callback=_json_list, help="For those origins.")
@click.option("--allow-headers", default='["*"]', callback=_json_list, help="For those origins.")
@click.option("--allow-credentials", is_flag=True, help="For those origins.")
@click.option(
    "--max-queue",
    type=click.IntRange(1),
    default=1024,
    show_default=True,
    help="The most requests that a model holds, running or waiting.",
)
@click.option(
    "--hang-timeout",
    type=click.FloatRange(1),
    default=600,
    show_default=True,
    help="Restart a model after this many seconds without progress.",
)
# MLC's flags that have no effect here.
@click.option("--prefill-mode", type=click.Choice(["hybrid", "chunked"]), hidden=True)
@click.option("--enable-debug", is_flag=True, hidden=True)
@click.option("--enable-tracing", is_flag=True, hidden=True)
@click.pass_context
def serve(context: click.Context, **flags: Any) -> None:
    """Serve MODEL through OpenAI's API, with a chat page at /."""
    import attrs

    from modelbay.server.lifecycle import run_server
    from modelbay.server.settings import Settings

    own = {name: flags.pop(name) for name in attrs.fields_dict(Settings) if name in flags}
    run_server(Settings(models=_models(**flags), debug="debug" in context.meta, **own))


def _models(
    model: str,
    additional_models: tuple[str, ...],
    embedding_model: str | None,
    embedding_model_lib: str | None,
    allow_picture_urls: bool,
    allow_private_picture_urls: bool,
    replicas: int,
    **flags: Any,
) -> list[Any]:
    from modelbay.engine import mlc_names
    from modelbay.engine.options import Options
    from modelbay.server.settings import ServedModel

    additional = [text.partition(",") for text in additional_models]  # MODEL[,LIB]
    first = mlc_names.engine_options(options.engine_options(flags))
    if "picture_sources" in first:
        raise click.UsageError("A server never reads local pictures. See --allow-picture-urls.")
    if embedding_model_lib is not None and embedding_model is None:
        raise click.UsageError("--embedding-model-lib goes together with --embedding-model.")
    allowed = {"public_url": allow_picture_urls, "url": allow_private_picture_urls}
    first["picture_sources"] = [source for source, wanted in allowed.items() if wanted]
    others = mlc_names.take_draft_model(first, [(name, lib or None) for name, _, lib in additional])
    # The share of memory is the whole server's, as in MLC.
    read, count = Options.read(first), 1 + len(others) + (embedding_model is not None)
    first["gpu_memory_utilization"] = read.gpu_memory_utilization / count
    first["ray_engines"] = read.ray_engines * replicas * (1 + len(others))
    local_ray = (read.uses_ray or replicas > 1) and read.ray_address is None
    spread: dict[str, Any] = {"replicas": replicas, "uses_local_ray": local_ray}
    shared = {name: value for name, value in first.items() if name not in _OF_THE_FIRST_MODEL}
    models = [ServedModel(model, first, **spread)]
    models += [ServedModel(name, shared | {"model_lib": lib}, **spread) for name, lib in others]
    if embedding_model is not None:
        general = {name: value for name, value in first.items() if name in _OF_ANY_MODEL}
        own: dict[str, Any] = {"picture_sources": [], "model_lib": embedding_model_lib}
        models.append(ServedModel(embedding_model, general | own, for_embeddings=True))
    names = [served.name for served in models]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise click.UsageError(f"{repeated[0]} is given twice. Once serves it on every route.")
    return models
