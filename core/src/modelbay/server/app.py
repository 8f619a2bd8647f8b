"""The routes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import Route

from modelbay.server.doctor import Doctor
from modelbay.server.failure import HttpError
from modelbay.server.gate import Gate, error_response
from modelbay.server.metrics import Metrics
from modelbay.server.relay import Relay, unknown_model
from modelbay.server.replicas import Replicas
from modelbay.server.settings import Settings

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


def create_app(
    settings: Settings, models: Sequence[Replicas], doctor: Doctor, on_loopback: bool = True
) -> FastAPI:
    # FastAPI's own documentation pages would load scripts from the internet.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _wrong_route})
    metrics, created = Metrics(models), int(time.time())
    for path, call in _CALLS.items():
        app.router.routes.append(Route(path, Relay(call, models, metrics), methods=["POST"]))
    for path, (name, media_type) in _PAGE.items():
        app.add_route(path, _page_file(name, media_type))

    def describe(model: Replicas) -> dict[str, Any]:
        return {
            "id": model.model.name,
            "object": "model",
            "created": created,
            "owned_by": "modelbay",
            "status": model.status,
            "for_embeddings": model.model.for_embeddings,
            **model.abilities,
        }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [describe(model) for model in models]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        for model in models:
            if model.model.name == name:
                return JSONResponse(describe(model))
        raise unknown_model(name, models)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        states = {model.model.name: model.status for model in models}
        whole = all(model.ready == model.each for model in models)
        report: dict[str, Any] = {"status": "ok" if whole else "degraded", "models": states}
        if several := [model for model in models if len(model.each) > 1]:
            report["replicas"] = {m.model.name: [r.status for r in m.each] for m in several}
        return JSONResponse(report, 200 if all(model.ready for model in models) else 503)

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
        )
    return app


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (Path(__file__).with_name("page") / name).read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return endpoint


async def _wrong_route(request: Request, error: Any) -> Response:
    allowed = (error.headers or {}).get("Allow")
    advice = f"Use {allowed}." if allowed else "The API's base URL ends in /v1."
    message = f"There is no route {request.method} {request.scope['path'][:200]}. {advice}"
    response = error_response(HttpError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
