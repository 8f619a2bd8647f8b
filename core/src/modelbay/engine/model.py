"""A loaded model with the loop that steps it, and what it accepts."""

import contextlib
import math
import weakref
from collections.abc import Iterable

from modelbay.engine.batching.loop import Loop
from modelbay.engine.batching.scheduler import Scheduler
from modelbay.engine.batching.sequence import Picture
from modelbay.engine.batching.speculation import DraftModel, PromptLookup, Proposer
from modelbay.engine.batching.stepper import Stepper
from modelbay.engine.decoding.generation_config import read_generation_config
from modelbay.engine.decoding.grammar import Grammar, Grammars
from modelbay.engine.decoding.structure import Structure
from modelbay.errors import RequestError
from modelbay.loading.model import Draft, LoadedModel
from modelbay.loading.options import Options
from modelbay.manifest import LOGITS
from modelbay.plugin import PictureInput, Placement
from modelbay.runtime.step import Runner
from modelbay.system import resources


class RunningModel:
    @resources.limits_explained()
    def __init__(self, loaded: LoadedModel) -> None:
        # Only the loop keeps the runners, so that closing it frees the weights and the KV cache.
        backend = loaded.backend
        self.options, self.tokenizer = loaded.options, loaded.tokenizer
        self.source, self.manifest, self.budget = loaded.source, loaded.manifest, backend.budget
        self.name, self.vocab_size = self.source.name, self.source.config.vocab_size
        self.threads, self.report_workers = backend.threads, backend.report_workers
        has_logits = LOGITS in self.manifest.entry_points and backend.prepared.has_head
        self._generates = has_logits and not self.manifest.whole_sequences

        cleanup = contextlib.ExitStack()
        cleanup.callback(loaded.holds.release)
        try:
            self.sampling = read_generation_config(self.source.folder)
            vocabulary, stops = self.tokenizer._vocabulary, self.tokenizer.stop_token_ids
            self._grammars = Grammars(vocabulary, self.vocab_size, stops)
            cleanup.callback(self._grammars.close)
            stepper = Stepper(backend.runner, self.manifest.plugin)
            proposer = _proposer(self.options, backend.draft)
            scheduler = Scheduler(stepper, self.options, self.budget, proposer)
            self.loop = Loop(scheduler, backend.local_threads, backend.restart)
            cleanup.callback(self.loop.close)
            backend.watch(self.loop.lose)
        except BaseException:
            backend.runner.close()
            cleanup.close()
            raise
        self.close = weakref.finalize(self, cleanup.close)

    @property
    def runner(self) -> Runner:
        return self.loop.live_scheduler().stepper.runner

    @property
    def takes_pictures(self) -> bool:
        return self.manifest.picture is not None

    @property
    def longest(self) -> float:
        """How many tokens a prompt and its reply may have together."""
        return self.budget.context if self.options.attention_sink_size is None else math.inf

    def constraint(self, structure: Structure | None) -> Grammar | None:
        if structure is None:
            return None
        return self._grammars.compile(
            structure.kind, structure.text, structure.param, structure.schemas
        )

    def place(self, tokens: list[int], pictures: Iterable[Picture]) -> Placement:
        firsts = {picture.tokens()[0]: picture for picture in pictures}
        if not firsts:
            return Placement()
        placed = {
            index: PictureInput(firsts[token].arrays, firsts[token].count)
            for index, token in enumerate(tokens)
            if token in firsts
        }
        return self.source.family.place_tokens(self.source.config, len(tokens), placed)

    def width_of(self, entry_point: str, purpose: str) -> int:
        if entry_point not in self.manifest.entry_points:
            raise RequestError(f"{self.name} cannot make {purpose}. Choose another model.")
        return self.manifest.widths[entry_point]

    def check_generates(self) -> None:
        if not self._generates:
            raise RequestError(
                f"{self.name} is an embedding model: it has no output layer. Use it for embeddings."
            )

    def check_takes_pictures(self) -> None:
        if not self.takes_pictures:
            raise RequestError(
                f"{self.name} is a text model and takes no pictures. Leave them out, or choose "
                "a vision model.",
                param="messages",
            )

    def check_length(self, tokens: int, param: str, *, reply: bool, whole: bool = False) -> None:
        """Refuse a prompt that is empty, or leaves no room for a `reply`.

        With attention sinks any length will do, unless the `whole` prompt must be seen.
        """
        if tokens == 0:
            raise RequestError("The prompt is empty. Give it at least one token.", param=param)
        if tokens + reply > (self.budget.context if whole else self.longest):
            raise RequestError(
                f"The prompt has {tokens} tokens, but the context holds {self.budget.context}, "
                "the reply included. Shorten the prompt, or choose a larger context_window_size "
                "if the model allows it.",
                param=param,
                code="context_length_exceeded",
            )

    def check_ids(self, ids: list[int], param: str) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"The token id {token} is out of range: this model's ids run from 0 to "
                    f"{self.vocab_size - 1}. Use the model's own tokenizer.",
                    param=param,
                )


def _proposer(options: Options, draft: Draft | None) -> Proposer | None:
    if draft is None:
        return PromptLookup() if options.speculative_mode == "prompt_lookup" else None
    chunk = options.prefill_chunk_size
    return DraftModel(draft.runner, draft.budget, vocab_size=draft.vocab_size, chunk_size=chunk)
