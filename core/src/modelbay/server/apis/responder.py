"""The interface between the dispatcher and an API: an incoming request, and its responder."""

import abc
import hashlib
import re
from collections.abc import Mapping

import attrs

from modelbay.engine.api.call import ApiCall
from modelbay.engine.api.sync import CALLS
from modelbay.engine.batching.job import Update
from modelbay.engine.mlc_names import request_fields
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.json_types import Json, JsonObject
from modelbay.server.encoding import DONE, encode_chunks, encode_reply
from modelbay.server.wire import Envelope, as_json

COMMENT = b": keep-alive\n\n"


@attrs.define
class IncomingRequest:
    """A request, as it reaches the worker."""

    model: RunningModel
    envelope: Envelope
    values: JsonObject
    stored: bytes
    """The stored responses that the request refers to, as JSON from the front process."""
    notices: dict[str, None] = attrs.field(factory=dict)
    _readers: list[Fields] = attrs.field(factory=list)

    def read(self, values: Mapping[str, Json]) -> Fields:
        """Wrap `values` as `Fields`, and remember them for `field_at_fault`."""
        self._readers.append(fields := Fields(values))
        return fields

    def engine_fields(self, values: Mapping[str, Json]) -> Fields:
        """The fields for the engine, with the tenant's cache salt and the model's id."""
        values = request_fields(values)
        # The salt is hashed with the tenant, so no client can reach another key's prefix cache.
        if isinstance(salt := values.get("cache_salt"), str | None):  # The engine refuses others.
            values["cache_salt"] = hashlib.sha256(as_json([self.envelope.tenant, salt])).hexdigest()
        # A client may use another of the model's names; the reply has its id.
        return self.read(values | {"model": self.envelope.model})

    def call(self, kind: str, values: Mapping[str, Json]) -> ApiCall:
        return CALLS[kind](self.model, self.engine_fields(values))

    def notice(self, text: str) -> None:
        """Add a notice to the reply's header and the log. `text` must not quote the request."""
        self.notices[text] = None

    def field_at_fault(self, error: RequestError) -> str | None:
        """The top-level field that `error` is about, for the log. `None` if it is no field that we
        know, since the name is then the client's own text."""
        field = re.split(r"[.\[]", error.param or "")[0]
        return field if any(fields.was_read(field) for fields in self._readers) else None


class Responder(abc.ABC):
    """Turns an engine call's updates into the bytes of an API's reply."""

    def __init__(self, call: ApiCall, values: Mapping[str, Json], *, stream: bool) -> None:
        """`values` are the fields that `call` was made from."""
        self.call, self.stream = call, stream
        self.keeps_reply = not stream
        self.held_bytes = 0
        """The size of what the responder keeps of the request."""
        self.asked = {name: values.get(name) for name in ("n", "echo", "logprobs", "top_logprobs")}
        """The request fields that decide how much memory the reply takes."""

    @abc.abstractmethod
    def add(self, updates: list[Update]) -> bytes:
        """Take in a step's updates, and return the stream's next events, if any."""

    @abc.abstractmethod
    def finish(self) -> bytes:
        """A stream's last events, or the whole reply."""

    def keep_alive(self) -> bytes:
        """The bytes that a stream sends after a long silence."""
        return COMMENT

    def to_store(self) -> bytes:
        """After `finish`, what the front process should store for later requests, if anything."""
        return b""


class EngineResponder(Responder):
    """Sends the engine's reply unchanged, for the routes of OpenAI's API that it implements."""

    def __init__(self, call: ApiCall, values: Mapping[str, Json]) -> None:
        super().__init__(call, values, stream=call.stream)
        self._updates: list[Update] = []

    def add(self, updates: list[Update]) -> bytes:
        if self.stream:
            return encode_chunks(self.call.chunks(updates))
        self._updates += updates
        return b""

    def finish(self) -> bytes:
        if self.stream:
            return encode_chunks(self.call.last_chunks()) + DONE
        return encode_reply(self.call.reply(self._updates))
