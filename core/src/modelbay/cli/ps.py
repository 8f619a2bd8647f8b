"""`modelbay ps`: asks a running server which models it has loaded."""

import contextlib
import json
import time
from typing import Any

import click

from modelbay.cli import options
from modelbay.cli.serve import serve
from modelbay.errors import ModelbayError, describe
from modelbay.json_types import JsonObject
from modelbay.progress import in_bytes

_TIMEOUT_SECONDS, _LONGEST_ANSWER = 10, 1 << 20
_OWN_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_HEADINGS = ("MODEL", "STATUS", "FORM", "DEVICE", "MEMORY", "CONTEXT", "REQUESTS", "UNLOADS")


@click.command()
@click.option("--config", metavar="FILE", help="The server's settings file.")
@click.option("--host", help="Default: 127.0.0.1.")
@click.option("--port", type=click.IntRange(1, 65535), help="Default: 8000.")
@click.option("--api-key")
@options.as_json
def ps(as_json: bool, **flags: Any) -> None:
    """Show the models that a running server holds.

    Its address and key come from the flags, the environment or the file, as for `serve`.
    """
    given = [f"--{n.replace('_', '-')}={value}" for n, value in flags.items() if value is not None]
    settings = serve.make_context("ps", given).params
    host = _OWN_ADDRESS.get(settings["host"], settings["host"])
    models = _ask(host, settings["port"], next(iter(settings["api_keys"]), None))
    if as_json:
        options.print_json({"models": models})
    elif models:
        options.print_table([_HEADINGS, *map(_row, models)])
    else:
        click.echo("No model is loaded.")


def _ask(host: str, port: int, key: str | None) -> list[JsonObject]:
    import http.client  # Unlike urllib, it hands the key to no proxy and follows no redirect.

    where = f"port {port} of {host}"
    try:
        connection = http.client.HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            headers = {"authorization": f"Bearer {key}"} if key else {}
            connection.request("GET", "/ps", headers=headers)
            response = connection.getresponse()
            body = response.read(_LONGEST_ANSWER)
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        raise ModelbayError(
            f"No server answers on {where} ({getattr(error, 'strerror', 0) or describe(error)}). "
            "Start one with `modelbay serve`, or give its --host and --port."
        ) from error
    with contextlib.suppress(ValueError):
        match response.status, json.loads(body):
            case 200, {"models": list(models)}:
                return models
            case 401, _:
                raise ModelbayError(f"The server on {where} wants a valid --api-key.")
            case 403 | 503, {"error": {"message": str(message)}}:
                raise ModelbayError(message)
    raise ModelbayError(
        f"What answers on {where} is not modelbay's server (HTTP {response.status}). Check --host "
        "and --port."
    )


def _row(model: JsonObject) -> list[object]:
    status = model["status"]
    if "stage" in model:
        done = f", {model['progress']:.0%}" if model["progress"] else ""
        status += f" ({model['stage']}{done})"
    memory = model["memory_bytes"] and in_bytes(model["memory_bytes"])
    facts = (model["quantization"], model["device"], memory, model["max_model_len"])
    return [model["id"], status, *(f or "-" for f in facts), model["requests"], _unloads(model)]


def _unloads(model: JsonObject) -> str:
    if model["expires_at"] is None:
        return "for memory" if model["on_demand"] else "never"
    seconds = max(model["expires_at"] - time.time(), 0)
    return f"in {seconds:.0f} s" if seconds < 120 else f"in {seconds / 60:.0f} min"
