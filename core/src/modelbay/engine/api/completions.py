"""`completions.create`: texts or token ids, continued."""

import codecs

import attrs

from modelbay.engine.api.call import MAX_TOP_LOGPROBS, CompletionCall, read_ids
from modelbay.engine.api.infill import InfillPrompt
from modelbay.engine.api.limits import MAX_SEQUENCES, check_total, prompt_limit, read_truncation
from modelbay.engine.api.replies import TextChoice, TextLogprobs
from modelbay.engine.batching.job import TokenScore, Update
from modelbay.engine.decoding.reply import ReplyState
from modelbay.engine.decoding.structure import Structure
from modelbay.engine.model import RunningModel
from modelbay.fields import Fields
from modelbay.text.messages import check_text


def read_prompts(
    model: RunningModel,
    fields: Fields,
    name: str,
    copies: int = 1,
    *,
    reply: int = 0,
    infill: InfillPrompt | None = None,
) -> list[tuple[str | None, list[int]]]:
    """Read the prompts in the field `name`. Each has its text, which is `None` if it was given as
    ids or was truncated, and its ids.

    `reply` is the number of tokens to be generated. Truncation keeps a prompt's end if there are
    any, and else its start.
    """
    given = fields.get(name)
    given = given.tolist() if hasattr(given, "tolist") else given
    several = isinstance(given, list | tuple) and read_ids(given[:1]) is None
    if several and len(given) > MAX_SEQUENCES:
        raise fields.error(name, f"may hold up to {MAX_SEQUENCES} entries")
    if several and len(given) * copies > MAX_SEQUENCES:
        raise fields.error("n", f"times the number of prompts may be up to {MAX_SEQUENCES}")
    prompts: list[tuple[str | None, list[int]]] = []
    kept = read_truncation(model, fields, reply)
    limit, total = prompt_limit(model, name, past_context=kept is not None), 0
    for prompt in given if several else [given]:
        text = prompt if isinstance(prompt, str) else None
        if text is None and isinstance(prompt, list | tuple) and len(prompt) > limit.tokens:
            model.check_length(len(prompt), name, reply=False)
            raise limit.exceeded()
        if infill and text is None:
            raise fields.error("suffix", "needs a prompt that is a string")
        encode = infill.encode if infill else model.tokenizer._encode_within
        ids = read_ids(prompt) if text is None else encode(text, limit)
        if ids is None:
            raise fields.error(name, "must be a string, a list of token ids, or a list of those")
        if kept is not None and len(ids) > kept:
            text, ids = None, ids[-kept:] if reply else ids[:kept]
        model.check_ids(ids, name)
        model.check_length(len(ids), name, reply=False)
        if len(ids) > limit.tokens:
            raise limit.exceeded()
        check_total(model, total := total + len(ids) * copies, name)
        prompts.append((text, ids))
    return prompts


class TextCall(CompletionCall):
    OBJECTS = ("text_completion", "text_completion")

    def __init__(self, model: RunningModel, fields: Fields) -> None:
        super().__init__(model, fields, "cmpl")
        self._echo = fields.flag("echo")
        self._top: int | None = fields.integer("logprobs", None, 0, MAX_TOP_LOGPROBS)
        fields.only("best_of", self._n)
        suffix = check_text(fields.text("suffix", ""), "suffix")
        infill = InfillPrompt(model, suffix) if suffix else None
        if infill and self._echo:
            raise fields.error("echo", "cannot be combined with suffix")
        scored = self._echo and self._top is not None
        params = self._read_params(fields, top_logprobs=self._top, score_prompt=scored)
        self._prompts = read_prompts(
            model, fields, "prompt", self._n, reply=params.max_tokens or 1, infill=infill
        )
        structure = Structure.read(fields)
        fields.finish()
        if infill:
            params = attrs.evolve(params, stop_tokens={*params.stop_tokens, *infill.stop_tokens})
        if structure:
            constraint = model.constraint(structure)
            params = attrs.evolve(params, constraint=constraint, checks=structure.checks)
        new_text = self._text_streams(params)
        for _, ids in self._prompts:
            model.check_length(len(ids), "prompt", reply=params.max_tokens != 0, whole=scored)
            self._add_jobs(ids, params, lambda: ReplyState(new_text(), min_tokens=self._min_tokens))
        self._prompt_lengths: dict[int, int] = {}

    def _choice(self, update: Update) -> TextChoice:
        text, logprobs = "", None if self._top is None else TextLogprobs([], [], [], [])
        if update.index not in self._prompt_lengths and (self._echo or logprobs):
            given, ids = self._prompts[update.index // self._n]
            prompt = self.model.tokenizer.decode(ids) if given is None else given
            self._prompt_lengths[update.index] = len(prompt)
            text = prompt if self._echo else ""
            if self._echo and logprobs:
                self._add_prompt(logprobs, update.index, prompt)
        if logprobs:
            start = self._prompt_lengths[update.index]
            for score in update.scores:
                self._add(logprobs, score.token, score, start + score.offset)
        text, stop = text + update.text, self._stop_reason(update)
        return TextChoice(
            update.index, text, update.finish_reason, logprobs, self._ids(update), stop
        )

    def _deltas(self, update: Update) -> list[TextChoice]:
        news = update.events or update.scores or update.finish_reason or self._with_ids
        return [self._choice(update)] if news else []

    def _add_prompt(self, logprobs: TextLogprobs, index: int, text: str) -> None:
        """Add the log-probabilities of an echoed prompt, with each token's offset in its text."""
        job, (_, ids) = self._generation(index), self._prompts[index // self._n]
        decoder, offset = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
        for token, score in zip(ids, [None, *job.prompt_scores], strict=True):
            self._add(logprobs, token, score, offset)
            piece = decoder.decode(self._vocabulary.token_bytes(token))
            # The text lacks an added BOS, and the space of a first word-start mark.
            if text.startswith(piece, offset):
                offset += len(piece)
            elif token not in self._vocabulary.special_ids:
                offset = min(offset + len(piece.removeprefix(" ")), len(text))

    def _add(
        self, logprobs: TextLogprobs, token: int, score: TokenScore | None, offset: int
    ) -> None:
        logprobs.tokens.append(self._token_text(token))
        logprobs.text_offset.append(offset)
        logprobs.token_logprobs.append(score.logprob if score else None)
        top: dict[str, float] = {}
        for other, logprob in [*score.top, (token, score.logprob)] if score else ():
            top.setdefault(self._token_text(other), logprob)
        logprobs.top_logprobs.append(top if score else None)
