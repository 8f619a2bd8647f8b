"""The front process's part of `/v1/responses`: storing responses, and looking them up."""

import functools
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from modelbay.json_types import Json, JsonObject
from modelbay.server.access import AccessRecord
from modelbay.server.body import check_size
from modelbay.server.catalog import Catalog
from modelbay.server.failure import HttpError
from modelbay.server.metrics import Metrics
from modelbay.server.relay import PIECE_BYTES, Relay, RelayPlan
from modelbay.server.stored import (
    ResponseStore,
    StoredResponse,
    new_response_id,
    not_stored,
    response_of,
)


class ResponsesRelay(Relay):
    def __init__(
        self, call: str, engine_call: str, catalog: Catalog, metrics: Metrics, store: ResponseStore
    ) -> None:
        super().__init__(call, engine_call, catalog, metrics)
        self._store = store

    def _read(self, request: JsonObject, record: AccessRecord) -> RelayPlan:
        id = record.response_id = new_response_id()
        previous = self._previous(request.get("previous_response_id"), record.tenant)
        found = (self._store.find(record.tenant, each) for each in _referred_to(request))
        outputs = [stored.output for stored in found if stored]
        check_size(sum(map(len, outputs)))
        parts = id.encode(), previous.messages, previous.output, b",".join(outputs)
        return RelayPlan(
            request.get("model"),
            stored=b'{"id":"%b","messages":%b,"output":%b,"referred_to":[%b]}' % parts,
            store=functools.partial(self._store.put, record.tenant, id),
        )

    def _previous(self, id: Json, tenant: str) -> StoredResponse:
        if not isinstance(id, str):  # The worker refuses any such value but null.
            return StoredResponse(b"null", b"[]", b"[]")
        if (stored := self._store.find(tenant, id)) is None:
            field = "previous_response_id"
            raise HttpError(400, not_stored(id), "previous_response_not_found", field, field)
        return stored


def _referred_to(request: JsonObject) -> set[str]:
    """The ids of the stored responses whose items the input refers to by id alone."""
    items = request.get("input")
    return {
        response_of(item["id"])
        for item in (items if isinstance(items, list) else ())
        if isinstance(item, dict) and isinstance(item.get("id"), str)
        if item.get("type") in ("item_reference", None) and item.get("role") is None
    }


def add_stored_responses(app: FastAPI, store: ResponseStore) -> None:
    async def stored_response(request: Request) -> Response:
        tenant, id = AccessRecord.of(request.scope).tenant, request.path_params["id"]
        if request.method == "DELETE":
            store.remove(tenant, id)
            return JSONResponse({"id": id, "object": "response.deleted", "deleted": True})
        if request.query_params.get("stream") == "true":
            message = "A stored response cannot be streamed again. Leave out stream."
            raise HttpError(400, message, param="stream")
        pieces = _in_pieces(store.get(tenant, id).response)
        return StreamingResponse(pieces, media_type="application/json")

    app.add_route("/v1/responses/{id}", stored_response, ["GET", "DELETE"])


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    """Yield `body` in pieces, so that a client that does not read causes no whole copy of it."""
    for start in range(0, len(body), PIECE_BYTES):
        yield body[start : start + PIECE_BYTES]
