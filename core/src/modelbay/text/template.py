"""Chat templates, rendered as transformers renders them, inside Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from modelbay.errors import CheckpointError, RequestError, describe
from modelbay.plugin import Message, Tool


class JinjaTemplate:
    """Implements `modelbay.plugin.ChatTemplate`."""

    def __init__(self, texts: Mapping[str, str], tokens: Mapping[str, str]) -> None:
        self._texts, self._tokens = texts, tokens

    def __call__(self, messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
        called = tools or any("tool_calls" in message for message in messages)
        name = "tool_use" if called and "tool_use" in self._texts else "default"
        tools = tools or [] if name == "tool_use" else tools  # That one loops over them.
        template = _compile(self._texts.get(name) or next(iter(self._texts.values())))
        variables = {"messages": messages, "tools": tools, "documents": None, **self._tokens}
        try:
            return template.render(add_generation_prompt=True, **variables)
        except RequestError:
            raise
        except jinja2.exceptions.SecurityError as error:
            raise CheckpointError(
                f"The chat template tried to leave its sandbox ({error}). Do not trust this "
                "checkpoint; --conv-template replaces its template."
            ) from error
        except Exception as error:
            raise RequestError(
                f"The model's chat template cannot render these messages ({describe(error)})."
            ) from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: object) -> NoReturn:
    raise RequestError(f"The model's chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(32)
def _compile(text: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    try:
        return environment.from_string(text)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise CheckpointError(
            f"The chat template is not valid Jinja ({describe(error)}). Restore the publisher's "
            "file, or give another with --conv-template."
        ) from error
