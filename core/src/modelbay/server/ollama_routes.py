"""The front process's part of Ollama's API: the lists of models, and loading and unloading them."""

import functools
import importlib.metadata
import math
import re
import time

import attrs
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from modelbay.json_types import Json, JsonObject
from modelbay.server.access import AccessRecord
from modelbay.server.body import parse_body, read_body
from modelbay.server.catalog import Catalog
from modelbay.server.encoding import timestamp
from modelbay.server.failure import HttpError
from modelbay.server.memory import Claim
from modelbay.server.offers import ListedModel
from modelbay.server.relay import Relay, RelayPlan
from modelbay.server.replicas import Replicas
from modelbay.server.settings import purpose_of
from modelbay.server.wire import Capabilities

API_VERSION = "0.14.0"
"""The Ollama version that is reported. Clients read it to learn which routes and fields exist."""

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})"
_NEVER = 9e9
"""A Unix time in the 23rd century. The API has no other way to say "never expires"."""
_INPUT_FIELDS = {"chat": "messages", "generate": "prompt", "embed": "input", "embeddings": "prompt"}
_EMPTY_REPLIES: dict[str, JsonObject] = {
    "chat": {"message": {"role": "assistant", "content": ""}},
    "generate": {"response": ""},
    "embed": {"embeddings": []},
    "embeddings": {"embedding": []},
}


class OllamaRelay(Relay):
    def _read(self, request: JsonObject, record: AccessRecord) -> RelayPlan:
        route = self._call.removeprefix("ollama.")
        plan = attrs.evolve(
            super()._read(request, record), keep_alive=read_keep_alive(request.get("keep_alive"))
        )
        if any(
            request.get(name) not in (None, "", [])
            for name in (_INPUT_FIELDS[route], "suffix", "images")
        ):
            return plan
        return attrs.evolve(plan, answer_locally=functools.partial(self._load, route, plan, record))

    async def _load(self, route: str, plan: RelayPlan, record: AccessRecord) -> Response:
        """A request with no input only loads its model, or unloads it if `keep_alive` is 0."""
        if unload := plan.keep_alive == 0:
            record.model = (await self._catalog.offer(_model_name(plan.model))).name
            await self._catalog.unload(record.model)
        else:
            async with self._catalog.use(
                plan.model,
                purpose=purpose_of(self._engine_call),
                keep_alive=plan.keep_alive,
            ) as (served, record.model):
                served.check_ready()
        head = {"model": record.model, "created_at": timestamp(time.time())}
        end = {"done": True, "done_reason": "unload" if unload else "load"}
        return JSONResponse(head | _EMPTY_REPLIES[route] | end)


def read_keep_alive(given: Json) -> float | None:
    """Parse a number of seconds or a Go duration such as "5m". A negative one means for ever."""
    match given:
        case None:
            return None
        case int() | float() if not isinstance(given, bool):
            seconds = float(max(min(given, _NEVER), -1))
        case str() if len(given) <= 64 and re.fullmatch(r"[-+]?\d+(\.\d+)?", given):
            seconds = float(given)
        case str() if len(given) <= 64 and re.fullmatch(rf"[-+]?(?:{_TERM})+", given):
            seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_TERM, given))
            seconds *= -1 if given.startswith("-") else 1
        case _:
            message = 'keep_alive must be a number of seconds, or a duration such as "5m".'
            raise HttpError(400, message, param="keep_alive", detail="keep_alive")
    return seconds if 0 <= seconds < _NEVER else math.inf


def _model_name(name: Json) -> str:
    if not (name and isinstance(name, str)):
        raise HttpError(400, "model must be a name from /api/tags.", param="model")
    return name


def add_ollama_reports(app: FastAPI, catalog: Catalog) -> None:
    version = {"version": API_VERSION, "modelbay": importlib.metadata.version("modelbay")}

    async def report_version(_: Request) -> Response:
        return JSONResponse(version)

    async def tags(_: Request) -> Response:
        return JSONResponse({"models": [*map(_listed, await catalog.offers())]})

    async def ps(_: Request) -> Response:
        loaded = [(offer, offer.served) for offer in await catalog.offers() if not offer.parent]
        return JSONResponse({"models": [_loaded(o, served) for o, served in loaded if served]})

    async def show(request: Request) -> Response:
        claim = Claim(catalog.quota)
        try:
            name = _named_in(parse_body(await read_body(request, claim)))
            offer = await catalog.offer(name)
        finally:
            claim.release()
        AccessRecord.of(request.scope).model = offer.name
        return JSONResponse(_shown(offer))

    for path, endpoint in {"version": report_version, "tags": tags, "ps": ps}.items():
        app.add_route(f"/api/{path}", endpoint)
    app.add_route("/api/show", show, ["POST"])


def _named_in(request: JsonObject) -> str:
    return _model_name(request.get("model") or request.get("name"))


def _details(offer: ListedModel) -> JsonObject:
    return {
        "parent_model": offer.parent or "",
        "format": "modelbay",
        "family": offer.model_type or "",
        "families": [offer.model_type] if offer.model_type else [],
        "parameter_size": "",
        "quantization_level": offer.quantization or "",
    }


def _listed(offer: ListedModel) -> JsonObject:
    return {
        "name": offer.name,
        "model": offer.name,
        "modified_at": timestamp(offer.modified),
        "size": offer.bytes,
        "digest": offer.digest,
        "details": _details(offer),
    }


def _loaded(offer: ListedModel, served: Replicas) -> JsonObject:
    on_gpu = served.device not in (None, "cpu")
    return _listed(offer) | {
        "size": served.memory_bytes,
        "size_vram": served.memory_bytes if on_gpu else 0,
        "expires_at": timestamp(min(served.expires_at or _NEVER, _NEVER)),
        "context_length": offer.context_length or 0,
    }


def _shown(offer: ListedModel) -> JsonObject:
    family = offer.model_type or "unknown"
    facts = {"general.architecture": family, "general.basename": offer.name}
    context = {f"{family}.context_length": offer.context_length} if offer.context_length else {}
    return {
        "modified_at": timestamp(offer.modified),
        "details": _details(offer),
        "model_info": facts | context,
        "capabilities": _capabilities(offer),
        **dict.fromkeys(("template", "modelfile", "parameters"), ""),
    }


def _capabilities(offer: ListedModel) -> list[str]:
    """Ollama's capability names. A model that is not loaded gets those that nearly all have."""
    if offer.purpose != "generation":
        return ["embedding"] if offer.purpose == "embeddings" else []
    known: Capabilities = offer.served.capabilities if offer.served else {}
    can = {
        "completion": True,
        "tools": known.get("has_chat_template", True),
        "thinking": known.get("thinks"),
        "vision": known.get("takes_pictures"),
        "insert": known.get("fills_in_the_middle"),
    }
    return [name for name, has in can.items() if has]
