"""The routes that say what is served: the list of models, the probes, and `/ps`."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from modelbay.json_types import JsonObject
from modelbay.server.catalog import Catalog
from modelbay.server.dialects import is_from_anthropic_client
from modelbay.server.encoding import timestamp
from modelbay.server.failure import HttpError
from modelbay.server.offers import ListedModel
from modelbay.server.replicas import Replicas


def add_reports(app: FastAPI, catalog: Catalog) -> None:
    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        offers = await catalog.offers()
        if not is_from_anthropic_client(request.scope):
            return JSONResponse({"object": "list", "data": [*map(_describe, offers)]})
        first, last = (offers[0].name, offers[-1].name) if offers else (None, None)
        page = {"has_more": False, "first_id": first, "last_id": last}
        return JSONResponse({"data": [*map(_describe_for_anthropic, offers)], **page})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> Response:
        describe = _describe_for_anthropic if is_from_anthropic_client(request.scope) else _describe
        return JSONResponse(describe(await catalog.offer(name)))

    @app.get("/ps")
    async def list_loaded() -> Response:
        return JSONResponse({"models": [*map(_describe_loaded, catalog.models)]})

    _add_probes(app, catalog)


def _describe(offer: ListedModel) -> JsonObject:
    served = offer.served
    if served and served.status == "loading" and not offer.model.on_demand:
        served.check_ready()  # Scripts take an answer here to mean that the server is up.
    return {
        "id": offer.name,
        "object": "model",
        "created": served.created if served and not offer.model.on_demand else offer.modified,
        "owned_by": "modelbay",
        "parent": offer.parent,
        "status": served.status if served else "unloaded",
        **(served.capabilities if served else {}),
        "purpose": offer.purpose,
        "for_embeddings": offer.purpose == "embeddings",
    }


def _describe_for_anthropic(offer: ListedModel) -> JsonObject:
    return {
        "type": "model",
        "id": offer.name,
        "display_name": offer.name,
        "created_at": timestamp(offer.modified),
        "lifecycle": "active",
        "max_input_tokens": offer.context_length,
    }


def _describe_loaded(served: Replicas) -> JsonObject:
    return {
        "id": served.model.name,
        **served.progress,
        "adapters": list(served.model.adapters),
        "on_demand": served.model.on_demand,
        "device": served.device,
        "quantization": served.memory_use and served.memory_use.quantization,
        "max_model_len": served.capabilities.get("max_model_len"),
        "memory_bytes": served.memory_bytes,
        "requests": served.in_flight + served.waiting,
        "expires_at": served.expires_at,
    }


def _add_probes(app: FastAPI, catalog: Catalog) -> None:
    """Add `/live`, `/ready` and `/health`. A model that is loading on demand is shown, but does not
    make the server unready."""

    async def live(_: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def ready(request: Request) -> Response:
        shown, needed = catalog.models, catalog.pinned
        # Ids only: a route that needs no key must not confirm a guessed path.
        if (name := request.query_params.get("model")) is not None:
            shown = needed = [
                served for served in shown if name in (served.model.name, *served.model.adapters)
            ]
            if not shown:
                message = "No model with that id is loaded or loading. /ready lists them."
                raise HttpError(404, message, "model_not_found")
        whole = all(served.ready for served in needed)
        report = {"ready": whole, "models": {s.model.name: s.progress for s in shown}}
        return JSONResponse(report, 200 if whole else 503)

    async def health(_: Request) -> Response:
        models = catalog.models
        states = {served.model.name: served.status for served in models}
        counted = [s for s in models if not (s.model.on_demand and s.status == "loading")]
        whole = all(served.ready == served.supervisors for served in counted)
        report: JsonObject = {"status": "ok" if whole else "degraded", "models": states}
        if several := [served for served in models if len(served.supervisors) > 1]:
            report["replicas"] = {s.model.name: [r.status for r in s.supervisors] for s in several}
        return JSONResponse(report, 200 if all(s.ready for s in catalog.pinned) else 503)

    for path, endpoint in {"/live": live, "/ready": ready, "/health": health}.items():
        app.add_route(path, endpoint)
