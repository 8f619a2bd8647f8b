"""The `modelbay` command. Each subcommand imports what it needs only when it runs."""

import os
import sys

import click

from modelbay.cli import completion
from modelbay.cli.batch import batch
from modelbay.cli.bench import bench
from modelbay.cli.cache import cache
from modelbay.cli.chat import chat
from modelbay.cli.compile import compile_model
from modelbay.cli.convert import convert, convert_weight, gen_config
from modelbay.cli.deliver import deliver
from modelbay.cli.embed import embed
from modelbay.cli.inspect import inspect
from modelbay.cli.package import package
from modelbay.cli.plugin import plugin
from modelbay.cli.plugins import doctor, list_plugins
from modelbay.cli.ps import ps
from modelbay.cli.pull import pull
from modelbay.cli.run import run
from modelbay.cli.serve import serve
from modelbay.cli.verify import verify
from modelbay.errors import ModelbayError, describe, was_interrupted
from modelbay.progress import notice
from modelbay.system import native


def _remember_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    if value:
        context.meta["debug"] = True


def _error_message(error: BaseException) -> str:
    from modelbay.system import resources

    if isinstance(error, ModelbayError):
        return resources.explain_limit(error) or str(error)
    unexpected = f"{describe(error)}\nThis is a bug in modelbay; --debug shows where."
    return resources.explain(error) or unexpected


class _Commands(click.Group):
    """The command group. It shows a failure as a short message, or as a traceback if `--debug` is
    anywhere on the command line."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        for inner in getattr(cmd, "commands", {}).values():
            completion.add_completion(_debug(inner))
        super().add_command(completion.add_completion(_debug(cmd)), name)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(1)
        except (KeyboardInterrupt, Exception) as error:
            if was_interrupted(error):
                notice("\nInterrupted.")
                ctx.exit(130)
            if ctx.meta.get("debug"):
                raise
            raise click.ClickException(_error_message(error)) from error


_debug = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_remember_debug, help="Show tracebacks."
)


@click.group("modelbay", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="modelbay")
@_debug
def main() -> None:
    """Quantize, compile and run language models.

    MODEL is a hub id (org/name) or a folder. What is missing is downloaded, compiled and
    converted on first use, and kept under MODELBAY_HOME.
    """
    # transformers would otherwise advise installing torch, which no command here needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding=native.output_encoding(), errors="replace")


for _command in (
    *(run, chat, batch, embed, serve, pull, ps),
    *(bench, inspect, list_plugins, doctor, cache, plugin, verify),
    *(convert, convert_weight, gen_config, compile_model, package, deliver),
):
    main.add_command(_command)
