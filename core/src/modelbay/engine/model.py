"""A model that is loaded and running."""

import math
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from modelbay.engine.batching.loop import Loop
from modelbay.engine.batching.scheduler import Scheduler
from modelbay.engine.batching.speculation import DraftModel, PromptLookup, Proposer
from modelbay.engine.batching.stepper import Stepper
from modelbay.engine.budget import Budget
from modelbay.engine.decoding.generation_config import read_generation_config
from modelbay.engine.decoding.grammar import Grammar, Grammars
from modelbay.engine.decoding.structure import Structure
from modelbay.engine.distributed import deploy
from modelbay.engine.options import Options
from modelbay.engine.saved import with_saved_options
from modelbay.errors import RequestError
from modelbay.pipeline.prepare import Prepared, prepare
from modelbay.pipeline.source import ModelName, Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.pipeline.weights.random import number_tokenizer
from modelbay.runtime.step import Runner
from modelbay.system import resources
from modelbay.target import usable_cores

if TYPE_CHECKING:
    from modelbay.cluster.deployment import Deployment


def _close(loop: Loop, grammars: Grammars) -> None:
    loop.close()
    grammars.close()


class LoadedModel:
    @resources.limits_explained()
    def __init__(self, name: ModelName, given: Mapping[str, Any]) -> None:
        asked = Options.read(given)
        source = Source.open(name, asked.plugin, asked.original_config)
        self.options = options = Options.read(with_saved_options(source, given))
        self.threads = options.threads or usable_cores()
        # The quick steps come first, so that a fault in them costs no conversion.
        if options.random_weights:
            self.tokenizer = number_tokenizer(source.config.vocab_size)
        else:
            source = source.fetched(weights=False)
            self.tokenizer = tokenizer_of(source, options.conv_template)
        self.sampling = read_generation_config(source.folder)
        self.name, self.vocab_size = source.name, source.config.vocab_size
        self.deployment: Deployment | None = None
        if options.uses_ray:
            self._start_on_workers(source)
        else:
            self._start_here(source)
        vocabulary, stops = self.tokenizer._vocabulary, self.tokenizer.stop_token_ids
        self._grammars = Grammars(vocabulary, self.vocab_size, stops)
        self.close = weakref.finalize(self, _close, self.loop, self._grammars)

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
        return self._grammars.compile(structure.kind, structure.text, structure.param)

    def check_generates(self) -> None:
        if not self._has_head:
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

    def _start_here(self, source: Source) -> None:
        options = self.options
        prepared = prepare(
            source,
            options.quantization,
            options.device,
            self.threads,
            dataset=options.dataset,
            random=options.random_weights,
            model_lib=options.model_lib,
        )
        self._adopt(prepared)
        free = prepared.device.free_memory() - self.manifest.weight_bytes
        room = min(free, prepared.device.largest_cache(self.manifest))
        self.budget = Budget.plan(options, self.source.config, [(self.manifest, room)])
        stepper = Stepper(prepared.start(self.budget.capacity), self.manifest.plugin)
        proposer = self._proposer(free - self.budget.bytes, prepared.device.name)
        self._run(stepper, proposer, self.threads)

    def _start_on_workers(self, source: Source) -> None:
        prepared, deployment = deploy(source, self.options)
        try:
            self._adopt(prepared)
            self.deployment, self.threads = deployment, deployment.threads
            self.budget = Budget.plan(self.options, self.source.config, deployment.rooms())
            proposer = self._proposer(prepared.device.free_memory(), "cpu")
            stepper = Stepper(deployment.start(self.budget.capacity), self.manifest.plugin)
            drafting = self.options.draft_model is not None
            self._run(stepper, proposer, min(self.threads, usable_cores()) if drafting else 1)
            deployment.workers.watch(self.loop.lose)
        except BaseException:
            deployment.workers.close()
            raise

    def _adopt(self, prepared: Prepared) -> None:
        self.source, self.manifest = prepared.source, prepared.library.manifest
        self._has_head = prepared.has_head

    def _run(self, stepper: Stepper, proposer: Proposer | None, threads: int) -> None:
        self.loop = Loop(Scheduler(stepper, self.options, self.budget, proposer), threads)

    def _proposer(self, free: int, device: str) -> Proposer | None:
        options = self.options
        if options.draft_model is None:
            return PromptLookup() if options.speculative_mode == "prompt_lookup" else None
        source = Source.open(options.draft_model).fetched(weights=False)
        ours, theirs = self.tokenizer._vocabulary, tokenizer_of(source, None)._vocabulary
        sample = range(0, min(ours.size, theirs.size), 7)
        ordinary = [token for token in sample if token not in ours.special_ids]
        if any(ours.token_bytes(token) != theirs.token_bytes(token) for token in ordinary):
            raise RequestError(
                f"The draft model {source.name} has another tokenizer than {self.name}. "
                "Choose a smaller model of the same family."
            )
        draft = prepare(
            source, options.quantization, device, self.threads, model_lib=options.draft_model_lib
        )
        manifest = draft.library.manifest
        alike = attrs.evolve(options, context_window_size=None, attention_sink_size=None)
        room = min(free - manifest.weight_bytes, draft.device.largest_cache(manifest))
        budget = Budget.plan(alike, source.config, [(manifest, room)])
        return DraftModel(
            draft.start(budget.capacity),
            budget,
            vocab_size=min(self.vocab_size, source.config.vocab_size),
            chunk_size=options.prefill_chunk_size,
        )
