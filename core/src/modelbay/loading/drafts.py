"""Loads the draft for speculative decoding: a smaller model or a draft head, in this process."""

from collections.abc import Mapping

import attrs
import numpy as np

from modelbay.errors import RequestError
from modelbay.loading.budget import Budget
from modelbay.loading.options import SPECULATIVE_MODES, Options
from modelbay.manifest import FEATURES, FED_BACK, STATES
from modelbay.pipeline.heads import HeadSource, open_head, prepare_head
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.prepare import Prepared, prepare
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.runtime.memory import memory_of
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Runner
from modelbay.text.tokenizer import Tokenizer


@attrs.frozen(kw_only=True, eq=False)
class Draft:
    runner: Runner
    budget: Budget
    vocab_size: int
    """The number of token ids that both models have."""
    reads: str | None = None
    """For a draft head, the target model's entry point whose output it reads as features."""
    stream_sizes: Mapping[str, int] = attrs.field(factory=dict)
    """For a draft head, the row size of each input stream."""
    token_ids: np.ndarray | None = None
    """The token id of each logit, if the draft has a reduced vocabulary."""


def open_draft(options: Options, source: Source, tokenizer: Tokenizer) -> Source | None:
    """Open the draft that the options name, if any, and check that it suits the model."""
    if (mode := options.speculative_mode) not in SPECULATIVE_MODES:
        head = open_head(mode, options.draft_model, source, weights=not options.random_weights)
        if head.config.feature_blocks and options.model_lib:
            raise RequestError(
                f"The draft head {head.name} reads values inside the model, which model_lib was "
                "compiled without. Leave model_lib out."
            )
        return head
    if options.draft_model is None:
        return None
    draft = Source.open(options.draft_model).fetched(weights=False)
    ours, theirs = tokenizer._vocabulary, tokenizer_of(draft, None)._vocabulary
    sample = range(0, min(ours.size, theirs.size), 7)
    ordinary = [token for token in sample if token not in ours.special_ids]
    if any(ours.token_bytes(token) != theirs.token_bytes(token) for token in ordinary):
        raise RequestError(
            f"The draft model {draft.name} has another tokenizer than {source.name}. "
            "Choose a smaller model of the same family."
        )
    return draft


def feature_blocks(draft: Source | None) -> tuple[int, ...]:
    """The target model's blocks whose hidden states a draft head reads."""
    return draft.config.feature_blocks if isinstance(draft, HeadSource) else ()


def start_draft(
    source: Source | None,
    target: Prepared,
    runner: LocalRunner | None,
    options: Options,
    threads: int,
    free: int,
) -> Draft | None:
    """Prepare the draft and start its runner, within `free` bytes.

    `runner` is the target model's, if that runs in this process. A head then shares its weights.
    """
    if source is None:
        return None
    alike = attrs.evolve(options, context_window_size=None, attention_sink_size=None)
    vocab_size = min(target.source.config.vocab_size, source.config.vocab_size)
    if not isinstance(source, HeadSource):
        package = Package.read(options.draft_model_lib) if options.draft_model_lib else None
        draft = prepare(source, options.quantization, target.device.name, threads, package=package)
        budget = Budget.of(alike, draft, free - draft.library.manifest.weight_bytes)
        return Draft(runner=draft.start(budget.capacity), budget=budget, vocab_size=vocab_size)

    head, config = prepare_head(source, target, threads, options.random_weights), source.config
    if runner or not head.borrowed:
        borrowed = {own: runner.weight(theirs) for own, theirs in head.borrowed.items() if runner}
    else:
        numbers = sorted(set(head.borrowed.values()))
        loaded = memory_of(target.device).weights(target.library.manifest, target.weights, numbers)
        borrowed = {own: loaded[numbers.index(theirs)] for own, theirs in head.borrowed.items()}
    own_bytes = head.prepared.library.manifest.without_weights(borrowed).weight_bytes
    budget = Budget.of(alike, head.prepared, free - own_bytes)
    return Draft(
        runner=head.prepared.start(budget.capacity, borrowed),
        budget=budget,
        vocab_size=vocab_size,
        reads=FEATURES if config.feature_blocks else STATES,
        stream_sizes={FEATURES: config.feature_size, FED_BACK: config.hidden_size},
        token_ids=head.token_ids,
    )
