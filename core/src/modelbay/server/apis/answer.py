"""What the dispatcher gives to an API, and what it gets back."""

import abc
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import attrs

from modelbay.engine.api.call import ApiCall
from modelbay.engine.api.sync import CALLS
from modelbay.engine.batching.job import Update
from modelbay.engine.mlc_names import request_fields
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.server.encoding import DONE, encode_chunks, encode_reply
from modelbay.server.wire import Envelope, as_json

COMMENT = b": keep-alive\n\n"


@attrs.define
class Question:
    """A request, as it reaches the worker."""

    model: RunningModel
    envelope: Envelope
    values: dict[str, Any]
    stored: bytes
    """What the front process has kept of the responses that it refers to."""
    notices: dict[str, None] = attrs.field(factory=dict)
    _readers: list[Fields] = attrs.field(factory=list)

    def read(self, values: Mapping[str, Any]) -> Fields:
        self._readers.append(fields := Fields(values))
        return fields

    def engine_fields(self, values: Mapping[str, Any]) -> Fields:
        values = request_fields(values)
        # Every salt is hashed with the request's own key, so no client can write another key's.
        if isinstance(salt := values.get("cache_salt"), str | None):  # The engine refuses others.
            values["cache_salt"] = hashlib.sha256(as_json([self.envelope.tenant, salt])).hexdigest()
        # A client may use another of the model's names; the reply has its id.
        return self.read(values | {"model": self.envelope.model})

    def call(self, kind: str, values: Mapping[str, Any]) -> ApiCall:
        return CALLS[kind](self.model, self.engine_fields(values))

    def notice(self, text: str) -> None:
        """For the reply's header and the log, so `text` must not quote the request."""
        self.notices[text] = None

    def field_at_fault(self, error: RequestError) -> str | None:
        """The log may name it, unless that name is the client's own invention."""
        field = re.split(r"[.\[]", error.param or "")[0]
        return field if any(fields.was_read(field) for fields in self._readers) else None


class Answer(abc.ABC):
    """Turns a call's updates into the bytes of a reply."""

    def __init__(self, call: ApiCall, values: Mapping[str, Any], *, stream: bool) -> None:
        """`values` are the fields that `call` was made from."""
        self.call, self.stream = call, stream
        self.keeps_reply = not stream
        self.held_bytes = 0
        """The memory of what it keeps of the request."""
        self.asked = {name: values.get(name) for name in ("n", "echo", "logprobs", "top_logprobs")}
        """The fields that decide how much memory it takes."""

    @abc.abstractmethod
    def add(self, updates: list[Update]) -> bytes:
        """The next events of a stream."""

    @abc.abstractmethod
    def finish(self) -> bytes:
        """A stream's last events, or the whole reply."""

    def keep_alive(self) -> bytes:
        """What a stream sends when it has been silent for long."""
        return COMMENT

    def to_store(self) -> bytes:
        """After `finish`, what the front process is to keep for later requests."""
        return b""


class EngineAnswer(Answer):
    """The engine's reply as it is."""

    def __init__(self, call: ApiCall, values: Mapping[str, Any]) -> None:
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
