"""The functions that `modelbay.testing` exports."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from modelbay.errors import RequestError
from modelbay.pipeline.source import Source
from modelbay.testing.check.suite import check_plugins
from modelbay.testing.examples import examples_of, seeded_checkpoint
from modelbay.testing.subject import opened


def example_names(plugin: str | os.PathLike[str]) -> list[str]:
    """The names of the folders in the plugin's `examples`."""
    with opened(plugin) as subject:
        return [example.name for example in examples_of(subject)]


def assert_conforms(
    plugin: str | os.PathLike[str], example: str | None = None, *, quantizations: Sequence[str] = ()
) -> None:
    """Raise `AssertionError`, saying what to change, unless the plugin passes every check.

    The checks run in float32 on `example`, or on every example. The first of them is also checked
    in each of `quantizations`. A check that has no reference to compare with does not pass.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    (report,) = check_plugins([plugin], example=example, quantizations=quantizations)
    if not report.passed:
        failures = (f"{result}\n{result.traceback or ''}" for result in report.failures)
        raise AssertionError(f"{report.plugin} fails:\n{''.join(failures)}")


def write_example(
    plugin: str | os.PathLike[str], folder: str | os.PathLike[str], example: str | None = None
) -> Path:
    """Write an example, by default the first, as a checkpoint that `modelbay.Engine` can run.

    Its weights are random, and the same each time. Unless the example has a tokenizer, a byte's id
    is its value, `<s>`, `<|im_start|>` and `<|im_end|>` are 256 to 258, and the template is ChatML.
    `folder` must be new or empty.
    """
    target = Path(folder)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise RequestError(f"{target} exists already. Give a new or an empty folder.")
    with opened(plugin) as subject:
        if not (examples := examples_of(subject, example)):
            raise RequestError(f"{subject.info} has no examples. Add one: see docs/plugins.md.")
        source = Source.open(examples[0].folder, subject.info.name)
        checkpoint = seeded_checkpoint(examples[0], source)
    shutil.copytree(
        checkpoint.folder, target, ignore=shutil.ignore_patterns("entry.json"), dirs_exist_ok=True
    )
    return target
