"""Assembles the ASGI application: its routes and its middleware."""

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from modelbay.server.access import ID_HEADERS, AccessLog
from modelbay.server.catalog import Catalog
from modelbay.server.doctor import Doctor
from modelbay.server.gate import Gate
from modelbay.server.metrics import Metrics
from modelbay.server.ollama_routes import OllamaRelay, add_ollama_reports
from modelbay.server.page_routes import add_page
from modelbay.server.relay import NOTICE_HEADER, Relay
from modelbay.server.reports import add_reports
from modelbay.server.responses_routes import ResponsesRelay, add_stored_responses
from modelbay.server.stored import ResponseStore
from modelbay.server.wrong_route import wrong_route

# Each path maps to the name of its handler in the worker, and the engine call that serves it.
_OPENAI = {
    "/v1/chat/completions": ("chat", "chat"),
    "/v1/completions": ("completions", "completions"),
    "/v1/embeddings": ("embeddings", "embeddings"),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), ("rerank", "rerank")),
    "/tokenize": ("tokenize", "tokenize"),
    "/detokenize": ("detokenize", "detokenize"),
}
_RESPONSES = {
    "/v1/responses": ("responses", "chat"),
    "/v1/responses/input_tokens": ("responses.count", "tokenize"),
}
_ANTHROPIC = {
    "/v1/messages": ("messages", "chat"),
    "/v1/messages/count_tokens": ("messages.count", "tokenize"),
}
_OLLAMA = {
    "/api/chat": ("ollama.chat", "chat"),
    "/api/generate": ("ollama.generate", "chat"),
    "/api/embed": ("ollama.embed", "embeddings"),
    "/api/embeddings": ("ollama.embeddings", "embeddings"),
}


def create_app(
    catalog: Catalog, metrics: Metrics, doctor: Doctor, store: ResponseStore, on_loopback: bool
) -> ASGIApp:
    """Build the application for the catalog's current settings. A reload builds a new one."""
    settings = catalog.settings
    # FastAPI's own documentation pages would load scripts from the internet.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: wrong_route})
    relays = {path: Relay(*c, catalog, metrics) for path, c in (_OPENAI | _ANTHROPIC).items()}
    relays |= {path: ResponsesRelay(*c, catalog, metrics, store) for path, c in _RESPONSES.items()}
    relays |= {path: OllamaRelay(*c, catalog, metrics) for path, c in _OLLAMA.items()}
    app.router.routes += [Route(path, relay, methods=["POST"]) for path, relay in relays.items()]
    add_stored_responses(app, store)
    add_ollama_reports(app, catalog)
    add_page(app, catalog.quota)
    add_reports(app, catalog)

    @app.get("/metrics")
    async def report_metrics() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/plugins")
    async def report_plugins() -> Response:
        return JSONResponse({"plugins": await doctor.plugins()})

    app.add_middleware(Gate, settings=settings, on_loopback=on_loopback)
    if settings.allow_origins:  # Added last to run first: a preflight request has no API key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origins,
            allow_methods=settings.allow_methods,
            allow_headers=settings.allow_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=[*ID_HEADERS, NOTICE_HEADER, "retry-after"],
        )
    return AccessLog(app, metrics, relays)
