"""`chat.completions.create`: the next message of a chat."""

from modelbay.engine.call import MAX_TOP_LOGPROBS, CompletionCall
from modelbay.engine.fields import Fields
from modelbay.engine.job import Update
from modelbay.engine.model import LoadedModel
from modelbay.engine.prompt import chat_prompt
from modelbay.engine.replies import (
    ChatChoice,
    ChatChunkChoice,
    ChatLogprobs,
    ChatMessage,
    TokenLogprob,
    TopLogprob,
)
from modelbay.text.messages import read_messages


class ChatCall(CompletionCall):
    OBJECTS = ("chat.completion", "chat.completion.chunk")

    def __init__(self, model: LoadedModel, fields: Fields) -> None:
        super().__init__(model, fields, "chatcmpl")
        self._scored = fields.flag("logprobs")
        top = fields.integer("top_logprobs", 0, 0, MAX_TOP_LOGPROBS)
        if top and not self._scored:
            raise fields.error("top_logprobs", "needs logprobs to be true")
        rules = self._read_rules(fields, top_logprobs=top if self._scored else None)
        messages, sources = read_messages(fields.get("messages"))
        fields.finish()
        tokens, pictures = chat_prompt(model, messages, sources, None)
        self._add_jobs(tokens, pictures, rules, model.tokenizer._conversation.reply_prefix)
        self._begun: set[int] = set()

    def _choice(self, update: Update) -> ChatChoice:
        message = ChatMessage("assistant", update.text)
        logprobs = self._logprobs(update)
        return ChatChoice(update.index, message, update.finish_reason, logprobs, self._ids(update))

    def _delta(self, update: Update) -> ChatChunkChoice | None:
        first = update.index not in self._begun
        if self._is_empty(update) and not first:
            return None
        self._begun.add(update.index)
        delta, logprobs = (
            ChatMessage("assistant" if first else None, update.text),
            self._logprobs(update),
        )
        return ChatChunkChoice(
            update.index, delta, update.finish_reason, logprobs, self._ids(update)
        )

    def _logprobs(self, update: Update) -> ChatLogprobs | None:
        def describe(token: int, logprob: float) -> tuple[str, float, list[int]]:
            return self._token_text(token), logprob, list(self._vocabulary.token_bytes(token))

        entries = [
            TokenLogprob(*describe(s.token, s.logprob), [TopLogprob(*describe(*t)) for t in s.top])
            for s in update.scores
        ]
        return ChatLogprobs(entries) if self._scored else None
