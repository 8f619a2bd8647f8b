"""`modelbay batch`: answers a file of requests, and can resume after a stop."""

import contextlib
import os
from typing import Any

import click

from modelbay.cli import options
from modelbay.errors import ModelbayError
from modelbay.paths import user_path
from modelbay.progress import notice

_CHANGE_REPLIES = ("quantization", "dataset", "conv_template", "plugin", "lora_modules")
"""The engine options that may not change when a batch resumes. Others, such as threads, may."""


@click.command(cls=options.WithLists)
@options.model()
@click.argument("requests", metavar="FILE")
@click.option("-o", "--output", required=True, metavar="FILE", help="A result for each line.")
@click.option("--overwrite", is_flag=True, help="Start afresh, whatever the output holds.")
@click.option(
    "--input-format", type=click.Choice(["jsonl", "text"]), help="Default: as FILE's lines look."
)
@options.sampling
@options.engine
@options.lora_modules
def batch(
    model: str,
    requests: str,
    output: str,
    overwrite: bool,
    input_format: str | None,
    system: str | None,
    allow_control_tokens: bool,
    **flags: Any,
) -> None:
    """Answer each line of FILE: a request in OpenAI's batch format, or a prompt.

    A bad line gets its own error. Run the same command again to go on after a stop.
    """
    import attrs

    from modelbay.batch.answering import Defaults, run_batch
    from modelbay.batch.lines import Lines
    from modelbay.batch.results import Results
    from modelbay.checkpoint.hub.names import hub_id
    from modelbay.server.names import local_path, name_models
    from modelbay.server.settings import ServedModel

    with contextlib.suppress(OSError):
        if os.path.samefile(0 if requests == "-" else user_path(requests), user_path(output)):
            raise click.UsageError("The results would replace the requests. Choose another -o.")
    sampling = options.take_sampling(flags)
    defaults = Defaults(sampling=sampling, system=system, allow_control_tokens=allow_control_tokens)
    (served,) = name_models([ServedModel(model, options.engine_options(flags))], ())
    settings = [local_path(model) or hub_id(model), attrs.astuple(defaults)]
    settings += [served.options.get(name) for name in _CHANGE_REPLIES]
    with Lines.open(requests, input_format) as lines, Results(output, settings) as results:
        tally = run_batch(served, defaults, lines, results, resume=not overwrite)
    report = f"{tally.total - tally.failed:,} of {tally.total:,} lines are answered in {output}."
    if tally.failed:
        report += f" The others have an error there, such as:\n{tally.first_error}"
    if tally.failed == tally.total or tally.statuses[500]:
        raise ModelbayError(report)
    notice(report)
