"""Maps each call name that the front process can send to its handler."""

from collections.abc import Callable

from modelbay.engine.model import RunningModel
from modelbay.fields import Fields
from modelbay.json_types import JsonObject
from modelbay.server import tokens
from modelbay.server.apis import messages, ollama, responses
from modelbay.server.apis.responder import EngineResponder, IncomingRequest, Responder

Handler = Callable[[IncomingRequest], Responder | JsonObject]
"""Returns a responder, or a whole JSON reply if the model need not run."""


def _in_the_engine(incoming: IncomingRequest) -> Responder:
    return EngineResponder(incoming.call(incoming.envelope.call, incoming.values), incoming.values)


def _without_running(compute: Callable[[RunningModel, Fields], JsonObject]) -> Handler:
    return lambda incoming: compute(incoming.model, incoming.engine_fields(incoming.values))


_HANDLERS: dict[str, Handler] = {
    "tokenize": _without_running(tokens.tokenize),
    "detokenize": _without_running(tokens.detokenize),
    "responses": responses.ResponsesRenderer,
    "responses.count": responses.count_tokens,
    "messages": messages.MessagesRenderer,
    "messages.count": messages.count_tokens,
    "ollama.chat": ollama.chat,
    "ollama.generate": ollama.generate,
    "ollama.embed": ollama.embed,
    "ollama.embeddings": ollama.embed_one,
}


def handle(incoming: IncomingRequest) -> Responder | JsonObject:
    return _HANDLERS.get(incoming.envelope.call, _in_the_engine)(incoming)
