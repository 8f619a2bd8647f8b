"""`modelbay serve`: its flags, and their conversion to `ServerSettings`."""

import functools
import math
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from modelbay.cli import defaults, options
from modelbay.errors import ModelbayError, RequestError

if TYPE_CHECKING:
    from modelbay.server.settings import ServedModel, ServerSettings

_OF_THE_FIRST_MODEL = (
    "conv_template",
    "draft_model",
    "draft_model_lib",
    "lora_modules",
    "original_config",
    "model_lib",
    "plugin",
    "spec_draft_length",
    "spec_tree_width",
    "speculative_mode",
)
"""The engine options that apply only to MODEL, and not to additional or on-demand models."""
_OF_ANY_MODEL = ("dataset", "device", "gpu_memory_utilization", "mode", "quantization", "threads")
"""The engine options that apply to the embedding and rerank models too."""
_ARGUMENTS = "modelbay.arguments"
_LIST = defaults.StringList()


class _Serve(options.WithLists):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)  # A reload parses them again.
        try:
            return super().parse_args(ctx, args)
        except click.BadParameter as error:
            defaults.name_origin(ctx, error)
            raise


def _check_keys(
    context: click.Context, _: click.Parameter, keys: tuple[str, ...]
) -> tuple[str, ...]:
    if not keys and "api_keys" in (context.default_map or {}):
        raise click.BadParameter("give at least one key, or leave the setting out")
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise click.BadParameter("give ASCII text that is not empty and has no space at its ends")
    return keys


def _read_keep_alive(_: click.Context, __: click.Parameter, seconds: float) -> float:
    if math.isnan(seconds):
        raise click.BadParameter("give a number of seconds")
    return math.inf if seconds < 0 else seconds


@click.command(cls=_Serve)
@options.model(required=False)
@click.option(
    "--config",
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=defaults.read_defaults,
    help="A TOML file whose keys are these flags' names, and model.",
)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="Default: 8000.")
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    callback=_check_keys,
    help="Clients must send it as a bearer token. Repeat it for several keys.",
)
@click.option(
    "--served-model-name",
    "served_names",
    multiple=True,
    metavar="NAME[=MODEL]",
    help="The id of the first model, or of MODEL. Repeat it for further names.",
)
@click.option(
    "--on-demand", is_flag=True, help="Beside MODEL, offer the models in the cache as without one."
)
@click.option(
    "--keep-alive",
    type=float,
    default=300,
    callback=_read_keep_alive,
    show_default=True,
    metavar="SECONDS",
    help="Unload a model that was loaded on demand once it is idle for so long; -1 for never.",
)
@click.option(
    "--max-loaded-models",
    type=click.IntRange(1, 64),
    default=3,
    show_default=True,
    help="The most models that are loaded on demand at a time.",
)
@click.option(
    "--mode",
    type=click.Choice(["interactive", "local", "server"]),
    default="local",
    show_default=True,
    help="Run 1, 4 or 128 sequences at once.",
)
@options.engine
@options.lora_modules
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
@click.option("--rerank-model", metavar="MODEL", help="The cross-encoder for /v1/rerank.")
@click.option(
    "--speculative-mode",
    metavar="MODE",
    help="prompt_lookup or mtp; small_draft, eagle or eagle3, with the first additional model.",
)
@click.option("--prefix-cache-mode", type=click.Choice(["radix", "disable"]))
@click.option("--allow-picture-urls", is_flag=True, help="Fetch pictures from public addresses.")
@click.option("--allow-private-picture-urls", is_flag=True, help="From your own network too.")
@click.option("--allow-embedding-ids", is_flag=True, help="Let /v1/embeddings take token ids.")
@click.option(
    "--allow-hosts",
    default="[]",
    type=_LIST,
    help="Names by which clients may call the server, beside localhost, as a JSON list.",
)
@click.option("--allow-origins", default="[]", type=_LIST, help="For CORS, as a JSON list.")
@click.option("--allow-methods", default='["*"]', type=_LIST, help="For those origins.")
@click.option("--allow-headers", default='["*"]', type=_LIST, help="For those origins.")
@click.option("--allow-credentials", is_flag=True, help="For those origins.")
@click.option(
    "--max-queue",
    type=click.IntRange(1),
    default=1024,
    show_default=True,
    help="The most requests that a model holds, running or waiting.",
)
@click.option(
    "--max-queue-mib",
    type=click.IntRange(1),
    default=512,
    show_default=True,
    help="The memory that waiting requests and unread replies may hold in each process.",
)
@click.option(
    "--max-connections",
    type=click.IntRange(1),
    default=4096,
    show_default=True,
    help="The most clients that may be connected at once.",
)
@click.option(
    "--hang-timeout",
    type=click.FloatRange(1),
    default=600,
    show_default=True,
    help="Restart a model after this many seconds without progress.",
)
@click.option(
    "--grace-period",
    type=click.FloatRange(0),
    default=30,
    show_default=True,
    help="After SIGTERM, the seconds that the requests in flight get to finish.",
)
@click.option(
    "--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True
)
# MLC's flags that have no effect here.
@click.option("--prefill-mode", type=click.Choice(["hybrid", "chunked"]), hidden=True)
@click.option("--enable-debug", is_flag=True, hidden=True)
@click.option("--enable-tracing", is_flag=True, hidden=True)
@click.pass_context
def serve(context: click.Context, **flags: Any) -> None:
    """Serve MODEL through OpenAI's API, with a chat page at /.

    Without MODEL, every model in the cache is offered, and loaded at its first request.
    `modelbay pull` adds one.

    Each flag can also come from the environment, as --max-queue does from MODELBAY_MAX_QUEUE, or
    from the file of --config. SIGHUP reads that file and the models again.
    """
    from modelbay.server import logs
    from modelbay.server.lifecycle import run_server

    with logs.to_stderr(flags["log_format"], "debug" in context.meta):
        try:
            run_server(read_settings(context), functools.partial(_read_settings_again, context))
        except ModelbayError as error:
            if flags["log_format"] != "json":
                raise
            logs.log.error(str(error))
            context.exit(1)


def read_settings(context: click.Context) -> "ServerSettings":
    import attrs

    from modelbay.server.names import name_models
    from modelbay.server.settings import ServerSettings

    flags = dict(context.params)
    fields = attrs.fields_dict(ServerSettings).keys() - {"on_demand"}
    own = {name: flags.pop(name) for name in fields if name in flags}
    names = flags.pop("served_names")
    models, on_demand = _models(own["max_loaded_models"], **flags)
    try:
        models = name_models(models, names)
    except RequestError as error:
        raise click.UsageError(str(error)) from error
    exact = any(name.partition("=")[2] in ("", models[0].source) for name in names)
    return ServerSettings(
        models=models,
        on_demand=on_demand,
        exact_names=exact or on_demand is not None or bool(models[0].adapters),
        debug="debug" in context.meta,
        **own,
    )


def _read_settings_again(first: click.Context) -> "ServerSettings":
    """For a reload: parse the first command line again, which rereads the `--config` file."""
    try:
        context = first.command.make_context(first.info_name, list(first.meta[_ARGUMENTS]))
        if (
            first.parent
            and first.parent.get_parameter_source("debug") is ParameterSource.COMMANDLINE
        ):
            context.meta["debug"] = True
        return read_settings(context)
    except click.ClickException as error:
        raise RequestError(error.format_message()) from error


def _models(
    max_loaded_models: int,
    model: str | None,
    on_demand: bool,
    additional_models: tuple[str, ...],
    embedding_model: str | None,
    embedding_model_lib: str | None,
    rerank_model: str | None,
    allow_picture_urls: bool,
    allow_private_picture_urls: bool,
    replicas: int,
    **flags: Any,
) -> tuple[list["ServedModel"], "ServedModel | None"]:
    """The pinned models, and the template for on-demand models if those are offered."""
    from modelbay.engine import mlc_names
    from modelbay.loading.options import Options
    from modelbay.server.settings import ServedModel

    additional = [text.partition(",") for text in additional_models]  # MODEL[,LIB]
    first = mlc_names.engine_options(options.engine_options(flags))
    if "picture_sources" in first:
        raise click.UsageError("A server never reads local pictures. See --allow-picture-urls.")
    if embedding_model_lib is not None and embedding_model is None:
        raise click.UsageError("--embedding-model-lib goes together with --embedding-model.")
    if model is None:
        on_demand = True
        if unused := [name for name in _OF_THE_FIRST_MODEL if first.get(name) is not None]:
            raise click.UsageError(f"--{unused[0].replace('_', '-')} needs a MODEL to apply to.")
    allowed = {"public_url": allow_picture_urls, "url": allow_private_picture_urls}
    first["picture_sources"] = [source for source, wanted in allowed.items() if wanted]
    others = mlc_names.take_draft_model(first, [(name, lib or None) for name, _, lib in additional])
    # As in MLC, gpu_memory_utilization is for the whole server, so the models divide it.
    read, generating = Options.read(first), (model is not None) + len(others)
    count = generating + (embedding_model is not None) + (rerank_model is not None) + on_demand
    first["gpu_memory_utilization"] = read.gpu_memory_utilization / count
    first["ray_engines"] = (
        read.ray_engines * replicas * (generating + on_demand * max_loaded_models)
    )
    local_ray = (read.uses_ray or replicas > 1) and read.ray_address is None
    replication: dict[str, Any] = {"replicas": replicas, "uses_local_ray": local_ray}
    shared = {name: value for name, value in first.items() if name not in _OF_THE_FIRST_MODEL}
    models = [] if model is None else [ServedModel(model, first, **replication)]
    models += [
        ServedModel(name, shared | {"model_lib": lib}, **replication) for name, lib in others
    ]
    general = {name: value for name, value in first.items() if name in _OF_ANY_MODEL}
    general["picture_sources"] = []
    if embedding_model is not None:
        own = general | {"model_lib": embedding_model_lib}
        models.append(ServedModel(embedding_model, own, purpose="embeddings"))
    if rerank_model is not None:
        models.append(ServedModel(rerank_model, general, purpose="rerank"))
    return models, ServedModel("", shared, on_demand=True, **replication) if on_demand else None
