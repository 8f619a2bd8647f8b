"""Runs the checks in order, on any number of plugins, while their libraries compile ahead."""

import contextlib
import functools
import io
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs

from modelbay.errors import ModelbayError, PluginError
from modelbay.pipeline.library.compile import Library, compile_library
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.quantization.schemes import SCHEMES
from modelbay.registry.probe import load_family
from modelbay.target import choose_isa, usable_cores
from modelbay.testing.check.example import ExampleChecks
from modelbay.testing.check.imports import import_problems
from modelbay.testing.check.published import compile_published
from modelbay.testing.examples import PUBLISHED, examples_of
from modelbay.testing.results import NotApplicableError, Report, Result, UnavailableError
from modelbay.testing.subject import PluginUnderTest, opened

_BOUNDS_THE_CORE = re.compile(r"modelbay\s*(\[.*\])?[\s(]*[<>=~!]", re.IGNORECASE)


def _distinct_quantizations() -> list[str]:
    """One quantization for each way of storing weights, except float32, which is always checked."""
    names: dict[object, str] = {}
    for name, scheme in SCHEMES.items():
        names.setdefault(repr((scheme.layout, scheme.calibrated)), name)
    return [name for name in names.values() if name != "q0f32"]


def check_plugins(
    plugins: Sequence[str | os.PathLike[str]],
    *,
    example: str | None = None,
    quantizations: Sequence[str] | None = (),
    published: bool = False,
    on_result: Callable[[str, Result], None] = lambda plugin, result: None,
) -> list[Report]:
    """Check every example in float32, and the first of each plugin in `quantizations` too.

    `None` stands for all that the plugin has. With `published`, the examples that state a real
    model's size are also compiled at that size.
    """
    with contextlib.ExitStack() as stack:
        subjects = [stack.enter_context(opened(plugin)) for plugin in plugins]
        # Hide the progress bars of parallel compilations, which would garble the results.
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        pool = ThreadPoolExecutor(min(usable_cores(), 4))
        stack.callback(pool.shutdown, cancel_futures=True)
        suites = [_Suite(subject, example, quantizations, published, pool) for subject in subjects]
        reports = []
        for suite in suites:
            reports.append(report := Report(str(suite.subject.info), []))
            for result in suite.results():
                report.results.append(result)
                on_result(report.plugin, result)
        return reports


class _Suite:
    """One plugin's checks. Creating it starts their compilations in `pool`."""

    def __init__(
        self,
        subject: PluginUnderTest,
        only: str | None,
        quantizations: Sequence[str] | None,
        published: bool,
        pool: ThreadPoolExecutor,
    ) -> None:
        self.subject = subject
        self._examples = [ExampleChecks(e, subject.info.name) for e in examples_of(subject, only)]
        self._quantizations = self._chosen(quantizations)
        self._libraries = {
            (checks, name): pool.submit(_compile_ahead, checks, name)
            for checks in self._examples
            for name in ("q0f32", *self._quantizations_of(checks))
        }
        self._published = {
            checks: pool.submit(compile_published, checks.example, subject.info.name)
            for checks in self._examples
            if published and checks.example.has_published_size
        }
        self._lacks_published = published and not only and not self._published

    def results(self) -> Iterator[Result]:
        yield (loaded := _result("hooks", self._hooks))
        yield _result("imports", self._imports)
        yield _result("examples", self._coverage)
        if loaded.status != "failed":
            for checks in self._examples:
                for result in self._example_results(checks):
                    yield attrs.evolve(result, example=checks.example.name)
        if self._lacks_published and self._examples:
            advice = f"No example has a {PUBLISHED}, with the sizes of a real model."
            yield Result("published size", "skipped", advice)

    def _chosen(self, asked: Sequence[str] | None) -> Sequence[str]:
        try:
            source = self._examples[0].bare
            own = [each.name for each in source.family.quantizations(source.config)]
        except (IndexError, ModelbayError):
            return ()  # A check will report it.
        for name in set(asked or ()) - {*SCHEMES, *own}:
            choose_scheme(source, name)  # Refuses it, and names those that exist.
        return [*_distinct_quantizations(), *own] if asked is None else asked

    def _quantizations_of(self, checks: ExampleChecks) -> Sequence[str]:
        return self._quantizations if checks is self._examples[0] else ()

    def _example_results(self, checks: ExampleChecks) -> Iterator[Result]:
        library = functools.cache(lambda: _compile(checks.source, "q0f32"))

        def compiles() -> str:
            _ = checks.source  # Its weights are made while the compiler works.
            self._libraries[checks, "q0f32"].result()
            return f"{len(library().manifest.parameters)} parameters"

        foundations = {
            "config": checks.config,
            "compile": compiles,
            "tensors": lambda: checks.tensors(library().manifest.parameters),
            "run": checks.runs,
        }
        for name, check in foundations.items():
            yield (result := _result(name, check))
            if result.status == "failed":
                return
        for number, name in enumerate(checks.entry_points):
            title = f"entry point {name}" if number else checks.oracle.name_for(name)
            yield _result(title, functools.partial(checks.compare, name))
        yield _result("prefill equals decode", lambda: checks.state.chunked())
        yield _result("batch equals its parts", lambda: checks.state.batched())
        yield _result("after a snapshot", lambda: checks.state.after_snapshot())
        yield _result("after a wrong guess", lambda: checks.state.after_wrong_guess())
        yield _result("template", checks.template)
        if checks.pictures.apply:
            yield (result := _result("pictures", checks.pictures.counts))
            if result.status == "passed":
                yield _result("picture embeddings", checks.pictures.embeddings)
                yield _result("a prompt with pictures", checks.pictures.prompt)
        for name in self._quantizations_of(checks):
            yield _result(name, functools.partial(checks.quantization, name))
        if checks in self._published:
            yield _result("published size", self._published[checks].result)

    def _hooks(self) -> str:
        info = self.subject.info
        for model_type in {module: name for name, module in info.claims.items()}.values():
            load_family(model_type, info.name)
        if not any(_BOUNDS_THE_CORE.match(need) for need in info.requirements):
            raise PluginError(
                "The plugin does not say which cores it accepts. Add to pyproject.toml: "
                'dependencies = ["modelbay>=0.1,<1"]'
            )
        return "well formed"

    def _imports(self) -> str:
        try:
            problems = import_problems(self.subject)
        except SyntaxError as error:
            problems = [f"{error.filename}, line {error.lineno}: {error.msg}."]
        if problems:
            raise PluginError("\n".join(problems))
        return "only the public API, and TVM late"

    def _coverage(self) -> str:
        info, examples = self.subject.info, examples_of(self.subject)
        if not info.modules:
            raise NotApplicableError("It has only draft heads, which its own tests must check.")
        if not examples:
            raise PluginError(
                f"There is nothing to run. Add {next(iter(self.subject.packages))}/examples/"
                f"{next(iter(info.modules))}/config.json: a config with 2 layers, a hidden size "
                "near 64 and a vocabulary of 320."
            )
        if untried := info.modules.keys() - {example.model_type for example in examples}:
            raise NotApplicableError(f"No example has the model type {', '.join(sorted(untried))}.")
        return ", ".join(example.name for example in examples)


def _result(name: str, check: Callable[[], str]) -> Result:
    try:
        return Result(name, "passed", check())
    except NotApplicableError as error:
        return Result(name, "skipped", str(error))
    except UnavailableError as error:
        return Result(name, "unavailable", str(error))
    except ModelbayError as error:
        # The registry's advice is for those who use a plugin, not for its author.
        message = str(error).split("\nOther plugins are not affected")[0]
        cause = "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else None
        return Result(name, "failed", message, traceback=cause)


def _compile(source: Source, quantization: str) -> Library:
    return compile_library(source, choose_scheme(source, quantization), choose_isa())


def _compile_ahead(checks: ExampleChecks, quantization: str) -> None:
    """Compile into the cache. A failure is ignored: the check that needs the library reports it."""
    with contextlib.suppress(ModelbayError):
        checks.config()
        _compile(checks.bare, quantization)
