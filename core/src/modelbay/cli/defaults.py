"""Reads a command's flags from the environment and from a TOML file.

The command line overrides the environment, which overrides the file. The values become click's
defaults, so they pass the same checks as typed ones.
"""

import difflib
import json
import os
import tomllib
from typing import Any

import click
from click.core import ParameterSource

from modelbay.paths import user_path

_ORIGINS = "modelbay.origins"


class StringList(click.ParamType):
    """A JSON list of strings."""

    name = "list"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[str]:
        if (values := _json_strings(value)) is None:
            self.fail("""give a JSON list of strings, such as '["*"]'""", param, ctx)
        return values


def read_defaults(context: click.Context, config: click.Parameter, path: str | None) -> None:
    """Set the command's defaults. This is the callback of the eager option `--config`."""
    params = {
        _key(param): param
        for param in context.command.params
        if param is not config and param.name != "help"
    }
    path = path or os.environ.get("MODELBAY_CONFIG")
    values, origins = {}, {}
    for key, value in (_read_file(path) if path else {}).items():
        if (param := params.get(key.replace("_", "-"))) is None:
            close = difflib.get_close_matches(key, params, 1, 0.7)
            advice = f"Did you mean {close[0]}?" if close else "The keys are the flags' names."
            raise click.UsageError(f"{path} has the unknown key {key!r}. {advice}")
        origins[param.name] = origin = f"{key} in {path}"
        values[param.name] = _from_toml(param, value, origin)
    for key, param in params.items():
        variable = "MODELBAY_" + key.upper().replace("-", "_")
        if _is_set(variable, text := os.environ.get(variable)):
            several = _json_strings(text)
            values[param.name] = (
                ([text] if several is None else several) if param.multiple else text
            )
            origins[param.name] = variable
    context.default_map, context.meta[_ORIGINS] = values, origins


def name_origin(context: click.Context, error: click.BadParameter) -> None:
    """Make an error name the variable or the file that its value came from."""
    name = error.param.name if error.param else None
    if name and context.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
        error.param_hint = context.meta.get(_ORIGINS, {}).get(name, error.param_hint)


def _key(param: click.Parameter) -> str:
    return max(param.opts, key=len).removeprefix("--")


def _is_set(variable: str, text: str | None) -> bool:
    if variable == "MODELBAY_API_KEY":  # An empty one is a secret that failed to arrive.
        return text is not None
    # Kubernetes sets NAME_PORT to such a URL in every pod, for a service called NAME.
    return bool(text) and not (variable == "MODELBAY_PORT" and str(text).startswith("tcp://"))


def _read_file(path: str) -> dict[str, object]:
    try:
        return tomllib.loads(user_path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise click.UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise click.UsageError(f"{path} is not in UTF-8, as TOML must be. Save it so.") from error
    except tomllib.TOMLDecodeError as error:
        raise click.UsageError(f"{path} is not valid TOML: {error}.") from error


def _from_toml(param: click.Parameter, value: object, origin: str) -> object:
    """Convert a TOML value to text as if typed, so `port = 80.5` is refused, not rounded."""
    if param.multiple or isinstance(param.type, StringList):
        values = value if isinstance(value, list) else [value]
        if all(isinstance(each, str) for each in values):
            return values if param.multiple else json.dumps(values)
        raise click.BadParameter("give a string or a list of strings", param_hint=origin)
    if isinstance(value, dict) and param.name == "overrides":
        return ";".join(f"{name}={each}" for name, each in value.items())
    if isinstance(value, str):
        return value
    if param.type.name == "text":
        raise click.BadParameter("give a string", param_hint=origin)
    return str(value)


def _json_strings(text: Any) -> list[str] | None:
    try:
        values = json.loads(text)
    except ValueError:
        return None
    return values if isinstance(values, list) and all(type(v) is str for v in values) else None
