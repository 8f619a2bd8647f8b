"""`RunningModel`: a loaded model with its scheduler thread, and the checks on what it accepts."""

import contextlib
import copy
import functools
import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple, Self

from modelbay.checkpoint.sentence_files import EmbeddingRecipe, read_recipe
from modelbay.engine.batching.draft_policy import DraftPolicy
from modelbay.engine.batching.drafts import DraftHead, DraftModel
from modelbay.engine.batching.loop import Loop
from modelbay.engine.batching.pictures import PictureEncoder
from modelbay.engine.batching.scheduler import Scheduler
from modelbay.engine.batching.sequence import Picture
from modelbay.engine.batching.speculation import PromptLookup, Proposer
from modelbay.engine.batching.stepper import Stepper
from modelbay.engine.decoding.generation_config import GenerationConfig, read_generation_config
from modelbay.engine.decoding.grammar import Grammar, Grammars
from modelbay.engine.decoding.structure import Structure
from modelbay.errors import RequestError
from modelbay.loading.drafts import Draft
from modelbay.loading.model import LoadedModel
from modelbay.loading.options import Options
from modelbay.manifest import LOGITS, SCORES
from modelbay.plugin import Placement
from modelbay.runtime.step import Runner
from modelbay.system import resources
from modelbay.text.tokenizer import Tokenizer


class _Adapter(NamedTuple):
    """What a LoRA adapter replaces in its view of the base model."""

    number: int
    tokenizer: Tokenizer
    sampling: GenerationConfig
    grammars: Grammars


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
        self.generates = has_logits and not self.manifest.whole_sequences
        self.adapter: int | None = None
        self._base: Self | None = None
        """In an adapter's view, keeps the base from being collected, which would close the loop."""

        cleanup = contextlib.ExitStack()
        cleanup.callback(loaded.holds.release)
        try:
            self.sampling = read_generation_config(self.source.folder)
            grammars = {}
            for each in {self.tokenizer, *(own for _, own in loaded.adapters.values())}:
                grammars[each] = Grammars(each._vocabulary, self.vocab_size, each.stop_token_ids)
                cleanup.callback(grammars[each].close)
            self._grammars = grammars[self.tokenizer]
            self._adapters = {
                name: _Adapter(number, own, read_generation_config(source.folder), grammars[own])
                for number, (name, (source, own)) in enumerate(loaded.adapters.items())
            }
            stepper = Stepper(backend.runner, backend.draft.reads if backend.draft else None)
            pictures = PictureEncoder(
                backend.runner, self.manifest.plugin, self.budget.caches_prefixes
            )
            proposer = _proposer(self.options, backend.draft, bool(self.budget.slot_bytes))
            scheduler = Scheduler(stepper, self.options, self.budget, proposer, pictures)
            self.loop = Loop(scheduler, backend.local_threads, backend.restart)
            cleanup.callback(self.loop.close)
            backend.watch(self.loop.lose)
        except BaseException:
            backend.runner.close()
            cleanup.close()
            raise
        self.close = weakref.finalize(self, cleanup.close)

    def adapted(self, name: str) -> Self:
        """A view with that adapter's tokenizer and defaults, which shares this model's loop. If no
        adapter has that name, this model itself."""
        if name not in self._adapters:
            return self
        view = copy.copy(self)
        view.adapter, view.tokenizer, view.sampling, view._grammars = self._adapters[name]
        view.name, view._base = name, self
        return view

    def named(self, name: str | None) -> Self:
        """The model that a request's `model` field selects. If there are adapters, an unknown name
        is refused, so that the base never answers for a misspelt adapter."""
        if not (name and self._adapters):
            return self
        if name not in (self.name, self.source.folder.path.absolute().name, *self._adapters):
            choices = ", ".join([self.name, *self._adapters])
            raise RequestError(
                f"This engine has no model {name!r:.200}. Choose from: {choices}.",
                param="model",
                code="model_not_found",
            )
        return self.adapted(name)

    @property
    def runner(self) -> Runner:
        return self.loop.live_scheduler().stepper.runner

    @property
    def purpose(self) -> str:
        if self.generates:
            return "generation"
        return "rerank" if self.reranks else "embeddings"

    @property
    def reranks(self) -> bool:
        return self.manifest.widths.get(SCORES) == 1

    @property
    def takes_pictures(self) -> bool:
        return self.manifest.picture is not None

    @property
    def longest(self) -> float:
        """How many tokens a prompt and its reply may have together."""
        return self.budget.context if self.options.attention_sink_size is None else math.inf

    @functools.cached_property
    def recipe(self) -> EmbeddingRecipe:
        """How the checkpoint turns texts into embeddings: its prompts, pooling and last layers."""
        return read_recipe(self.source.folder, is_encoder=self.manifest.whole_sequences)

    @property
    def longest_text(self) -> int:
        """The most tokens in a text to embed or rerank. A context size that the user chose
        overrides the checkpoint's limit."""
        stated = None if self.options.context_window_size else self.recipe.longest
        return min(stated or self.budget.context, self.budget.context)

    def constraint(self, structure: Structure | None) -> Grammar | None:
        """Compile the grammar for a request's structured output, if it has one."""
        if structure is None:
            return None
        return self._grammars.compile(
            structure.kind, structure.text, structure.param, structure.schemas
        )

    def place(self, tokens: list[int], pictures: Iterable[Picture]) -> Placement:
        """Ask the plugin for the rope positions and bidirectional spans of a prompt's pictures."""
        firsts = {picture.tokens()[0]: picture for picture in pictures}
        if not firsts:
            return Placement()
        placed = {
            index: firsts[token].given for index, token in enumerate(tokens) if token in firsts
        }
        return self.source.family.place_tokens(self.source.config, len(tokens), placed)

    def width_of(self, entry_point: str, purpose: str) -> int:
        """The size of an entry point's output row. Refuses the request if the model lacks it."""
        if entry_point not in self.manifest.entry_points:
            raise RequestError(f"{self.name} cannot make {purpose}. Choose another model.")
        return self.manifest.widths[entry_point]

    def check_generates(self) -> None:
        if not self.generates:
            kinds = {
                "rerank": ("a reranker", "reranking"),
                "embeddings": ("an embedding model", "embeddings"),
            }
            kind, use = kinds[self.purpose]
            raise RequestError(f"{self.name} is {kind}: it has no output layer. Use it for {use}.")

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


def _proposer(options: Options, draft: Draft | None, recurrent: bool) -> Proposer | None:
    if draft is None:
        return PromptLookup() if options.speculative_mode == "prompt_lookup" else None
    policy = DraftPolicy(
        adapts=options.adapts_draft, tree_width=options.spec_tree_width, recurrent=recurrent
    )
    return (DraftHead if draft.reads else DraftModel)(draft, policy, options.prefill_chunk_size)
