"""The routes of the chat page: its files, and the rendering of its Markdown."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from modelbay.server.body import parse_body, read_body
from modelbay.server.failure import HttpError
from modelbay.server.memory import Claim, Quota
from modelbay.system.child import ChildError, ChildPool

_FOLDER = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
PAGE_FILES = {
    "/": _FOLDER / "index.html",
    **{f"/page/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in (".css", ".js")},
}
"""The page's files by URL path. They need no API key, since the page is what asks for one."""

_HEADERS = {
    # Inline styles are for the alignment of a table's cells. Nothing that they name can load.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "style-src-attr 'unsafe-inline'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # Or the browser looks up the host of each link in a reply.
    "cache-control": "no-cache",
}

MAX_TEXTS = 16
MAX_CHARACTERS = 200_000
_CPU_SECONDS, _MEMORY = 2, 512 << 20
_renderer = ChildPool("modelbay.server.markdown", size=1)


def add_page(app: FastAPI, quota: Quota) -> None:
    for path, file in PAGE_FILES.items():
        app.add_route(path, _file_endpoint(file))
    # Requests wait here, so that they do not hold the threads that the other routes share.
    rendering = asyncio.Lock()

    @app.post("/markdown")
    async def render_markdown(request: Request) -> Response:
        claim = Claim(quota)
        try:
            html = []
            for text in _read_texts(await read_body(request, claim)):
                async with rendering:
                    if await request.is_disconnected():
                        raise HttpError(499, "The client has gone.")
                    html.append(await asyncio.to_thread(_render, text))
            return JSONResponse({"html": html})
        finally:
            claim.release()


def _file_endpoint(file: Path) -> Callable[[Request], Awaitable[Response]]:
    content = file.read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return endpoint


def _read_texts(body: bytearray) -> list[str]:
    texts = parse_body(body).get("texts")
    if isinstance(texts, list) and len(texts) <= MAX_TEXTS and all(type(t) is str for t in texts):
        return [text.encode(errors="replace").decode() for text in texts]  # No lone surrogates.
    raise HttpError(400, f"texts must be a list of up to {MAX_TEXTS} strings.", param="texts")


def _render(text: str) -> str | None:
    """The HTML, or `None` if the text is too long or costly. The page then shows it unrendered."""
    if len(text) > MAX_CHARACTERS:
        return None
    try:
        html: str | None = _renderer.call(text, cpu_seconds=_CPU_SECONDS, memory=_MEMORY)
    except ChildError:
        return None
    return html
