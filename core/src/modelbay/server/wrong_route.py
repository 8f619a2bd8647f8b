"""The error for an unknown route or a wrong method, with advice for the client."""

from collections.abc import Collection
from typing import Any

from fastapi import Request, Response

from modelbay.server.access import AccessRecord
from modelbay.server.dialects import error_response
from modelbay.server.failure import HttpError

_APIS = ("/v1/", "/v2/", "/api/", "/rerank", "/tokenize", "/detokenize")
_MANAGING = {f"/api/{name}" for name in ("pull", "push", "create", "copy", "delete")}


async def wrong_route(request: Request, error: Any) -> Response:
    path, allowed = request.scope["path"], (error.headers or {}).get("Allow")
    paths = [route.path for route in request.app.routes if route.path.startswith(_APIS)]
    advice = f"Use {allowed}." if allowed else _advice(path, paths)
    message = f"There is no route {request.method} {path[:200]}. {advice}"
    AccessRecord.of(request.scope).failure = failure = HttpError(error.status_code, message)
    response = error_response(failure, request.scope)
    response.headers.update(error.headers or {})
    return response


def _advice(path: str, paths: Collection[str]) -> str:
    """Suggest another base URL only if that would lead to a route."""
    if f"/v1{path}" in paths:
        return f"There is /v1{path}: for OpenAI's clients, the base URL ends in /v1."
    if found := next((known for known in paths if path.endswith(known)), None):
        return f"There is {found}: take {path.removesuffix(found):.100} off the base URL's end."
    if path in _MANAGING:
        return "Clients cannot add or remove models. On the server's machine, use `modelbay pull`."
    start = "/api/" if path.startswith("/api/") else "/v1/"
    offered = ", ".join(known for known in paths if known.startswith(start) and "{" not in known)
    return f"Under {start} this server has {offered}."
