"""The routes."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from modelbay.server.access import AccessLog, Record
from modelbay.server.catalog import Catalog
from modelbay.server.doctor import Doctor
from modelbay.server.failure import HttpError
from modelbay.server.gate import Gate, error_response
from modelbay.server.metrics import Metrics
from modelbay.server.relay import Relay
from modelbay.server.replicas import Replicas

_CALLS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/embeddings": "embeddings",
    "/tokenize": "tokenize",
    "/detokenize": "detokenize",
}
_PAGE = {
    "/": ("chat.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


def create_app(catalog: Catalog, metrics: Metrics, doctor: Doctor, on_loopback: bool) -> ASGIApp:
    """For the catalog's present settings. After a reload, another is made."""
    settings = catalog.settings
    # FastAPI's own documentation pages would load scripts from the internet.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _wrong_route})
    for path, call in _CALLS.items():
        app.router.routes.append(Route(path, Relay(call, catalog, metrics), methods=["POST"]))
    for path, (name, media_type) in _PAGE.items():
        app.add_route(path, _page_file(name, media_type))
    _add_model_routes(app, catalog)
    _add_probes(app, catalog)

    @app.get("/metrics")
    async def report_metrics() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/plugins")
    async def report_plugins() -> Response:
        return JSONResponse({"plugins": await doctor.plugins()})

    app.add_middleware(Gate, settings=settings, on_loopback=on_loopback)
    if settings.allow_origins:  # Added last, it comes first: a preflight request carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origins,
            allow_methods=settings.allow_methods,
            allow_headers=settings.allow_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["x-request-id", "retry-after"],
        )
    return AccessLog(app, metrics, _CALLS)


def _add_model_routes(app: FastAPI, catalog: Catalog) -> None:
    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(_describe, catalog.models))})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return JSONResponse(_describe(catalog.named(name)))


def _describe(served: Replicas) -> dict[str, Any]:
    if served.status == "loading":  # Scripts take an answer here to mean that the server is up.
        served.check_ready()
    return {
        "id": served.model.name,
        "object": "model",
        "created": served.created,
        "owned_by": "modelbay",
        "status": served.status,
        "for_embeddings": served.model.for_embeddings,
        **served.abilities,
    }


def _add_probes(app: FastAPI, catalog: Catalog) -> None:
    async def live(_: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def ready(request: Request) -> Response:
        models = catalog.models
        # Ids only: a route that needs no key must not confirm a guessed path.
        if (name := request.query_params.get("model")) is not None:
            models = [served for served in models if served.model.name == name]
        if not models:
            raise HttpError(404, "No model has that id. /ready lists them.", "model_not_found")
        whole = all(served.ready for served in models)
        report = {"ready": whole, "models": {s.model.name: s.progress for s in models}}
        return JSONResponse(report, 200 if whole else 503)

    async def health(_: Request) -> Response:
        models = catalog.models
        states = {served.model.name: served.status for served in models}
        whole = all(served.ready == served.each for served in models)
        report: dict[str, Any] = {"status": "ok" if whole else "degraded", "models": states}
        if several := [served for served in models if len(served.each) > 1]:
            report["replicas"] = {s.model.name: [r.status for r in s.each] for s in several}
        return JSONResponse(report, 200 if all(served.ready for served in models) else 503)

    for path, endpoint in {"/live": live, "/ready": ready, "/health": health}.items():
        app.add_route(path, endpoint)


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (Path(__file__).with_name("page") / name).read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return endpoint


async def _wrong_route(request: Request, error: Any) -> Response:
    allowed = (error.headers or {}).get("Allow")
    advice = f"Use {allowed}." if allowed else "The API's base URL ends in /v1."
    message = f"There is no route {request.method} {request.scope['path'][:200]}. {advice}"
    Record.of(request.scope).failure = failure = HttpError(error.status_code, message)
    response = error_response(failure)
    response.headers.update(error.headers or {})
    return response
