"""The child process that renders chat templates, as transformers does, in Jinja's sandbox.

The sandbox keeps a template from Python's objects, but not from looping or allocating. The
process's limits on CPU time and memory stop those. This module imports little, so that the process
is small and starts quickly.
"""

import datetime
import functools
import json
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from modelbay.system import parent


class _RefusalError(Exception):
    """Raised when a template calls `raise_exception`."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: object) -> NoReturn:
    raise _RefusalError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys, as no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(32)
def _compile(text: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(text)


def _render(text: str, variables: str, longest: int) -> tuple[str, str]:
    """Render a template with `variables`, which is JSON.

    Returns `("done", prompt)`, or the kind of failure and its cause.
    """
    failure = "invalid"
    try:
        template, failure = _compile(text), "failed"
        prompt = template.render(json.loads(variables))
    except MemoryError:
        raise
    except _RefusalError as error:
        return "refused", str(error)[:1000]
    except jinja2.exceptions.SecurityError as error:
        return "escaped", str(error)[:300]
    except Exception as error:
        return failure, f"{type(error).__name__}: {error!s:.300}"
    return ("done", prompt) if len(prompt) <= longest else ("long", "")


if __name__ == "__main__":
    parent.serve(_render)
