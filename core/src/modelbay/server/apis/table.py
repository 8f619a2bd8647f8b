"""What answers each call that the front process can name."""

from collections.abc import Callable
from typing import Any

from modelbay.engine.model import RunningModel
from modelbay.fields import Fields
from modelbay.server import tokens
from modelbay.server.apis import messages, ollama, responses
from modelbay.server.apis.answer import Answer, EngineAnswer, Question

Handler = Callable[[Question], Answer | dict[str, Any]]
"""A dict is a whole reply, for which the model need not run."""


def _in_the_engine(question: Question) -> Answer:
    return EngineAnswer(question.call(question.envelope.call, question.values), question.values)


def _at_once(answer: Callable[[RunningModel, Fields], dict[str, Any]]) -> Handler:
    return lambda question: answer(question.model, question.engine_fields(question.values))


_HANDLERS: dict[str, Handler] = {
    "tokenize": _at_once(tokens.tokenize),
    "detokenize": _at_once(tokens.detokenize),
    "responses": responses.ResponseAnswer,
    "responses.count": responses.count_tokens,
    "messages": messages.MessageAnswer,
    "messages.count": messages.count_tokens,
    "ollama.chat": ollama.chat,
    "ollama.generate": ollama.generate,
    "ollama.embed": ollama.embed,
    "ollama.embeddings": ollama.embed_one,
}


def answer(question: Question) -> Answer | dict[str, Any]:
    return _HANDLERS.get(question.envelope.call, _in_the_engine)(question)
