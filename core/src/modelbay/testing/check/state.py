"""Checks that a sequence's results do not depend on how it is scheduled.

That covers chunked prefill, batching, the prefix cache and speculative decoding.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

import modelbay
from modelbay.errors import PluginError
from modelbay.json_types import Json, JsonObject
from modelbay.pipeline.prepare import Prepared
from modelbay.pipeline.source import Source
from modelbay.testing.results import EXACT, NotApplicableError, UnavailableError, within
from modelbay.testing.running import error_of, running

_REPLY = 16
_LETTERS = (97, 98)
_KEEP_STATE_IN_LAYERS = (
    "All that a token passes on to later ones must lie in the state of the core's layers, and "
    "its place must come from `batch.positions`, never from its row's index."
)
_IN_CHUNKS = f"when the same tokens come in several steps. {_KEEP_STATE_IN_LAYERS}"
_IN_A_BATCH = (
    "when a sequence shares a step with another. The rows of `x` come from many sequences: do not "
    "shift, sum or normalize along the first axis."
)


@attrs.frozen
class _Reply:
    tokens: list[int]
    logprobs: list[float]


class StateChecks:
    """The checks for a model that generates text, run through the engine.

    Replies are sampled from only two tokens, and the prompts end in the same two, so that prompt
    lookup finds drafts.
    """

    def __init__(self, source: Source, sequences: Sequence[Sequence[int]]) -> None:
        self._source, ending = source, [_LETTERS[bit] for bit in (0, 0, 1, 1, 0, 1, 0)]
        self._prompts = [[*ids[: -len(ending)], *ending] for ids in sequences]

    def chunked(self) -> str:
        """Compare prefill in chunks of 7, then decode, with one prefill of prompt and reply."""
        with self._engine(prefill_chunk_size=7) as engine:
            replies = [_ask(engine, [prompt], echo=True)[0] for prompt in self._prompts]
        texts = [
            prompt + reply.tokens for prompt, reply in zip(self._prompts, replies, strict=True)
        ]
        with self._engine() as engine:
            whole = [_ask(engine, [text], echo=True, max_tokens=0)[0] for text in texts]
        whole = [_Reply(a.tokens, b.logprobs) for a, b in zip(replies, whole, strict=True)]
        return _same(replies, whole, _IN_CHUNKS)

    def batched(self) -> str:
        with self._engine() as engine:
            together = _ask(engine, self._prompts)
        return _same(together, self._alone, _IN_A_BATCH)

    def after_snapshot(self) -> str:
        """Resume from the prefix cache: a chat's next turn, then a turn that drops the last reply,
        as the templates of thinking models do."""
        prompt, more = self._prompts
        turns = [prompt + self._alone[0].tokens + more, prompt + more]
        with self._engine() as engine:
            fresh = [_ask(engine, [turn])[0] for turn in turns]
        with self._engine(prefix_cache_mode="radix") as engine:
            _ask(engine, [prompt])
            resumed = [_ask(engine, [turn])[0] for turn in turns]
            reused = engine.metrics()["cached_tokens_total"]
        seen = _same(
            resumed, fresh, f"when a sequence starts from the prefix cache. {_KEEP_STATE_IN_LAYERS}"
        )
        if not reused:
            raise UnavailableError("The engine reused no prefix, so no snapshot was tried.")
        return f"{seen}, {reused:.0f} tokens reused"

    def after_wrong_guess(self) -> str:
        """Check that rolling back rejected draft tokens leaves the state right."""
        with self._engine(speculative_mode="prompt_lookup") as engine:
            replies = [_ask(engine, [prompt])[0] for prompt in self._prompts]
            counts = engine.metrics()
        seen = _same(
            replies, self._alone, f"after a wrong guess is taken back. {_KEEP_STATE_IN_LAYERS}"
        )
        if not (wrong := counts["draft_tokens_total"] - counts["accepted_draft_tokens_total"]):
            raise UnavailableError("The engine made no wrong guess, so none was taken back.")
        return f"{seen}, {wrong:.0f} tokens taken back"

    @functools.cached_property
    def _alone(self) -> list[_Reply]:
        """The baseline: each prompt's reply when it runs by itself."""
        with self._engine() as engine:
            return [_ask(engine, [prompt])[0] for prompt in self._prompts]

    @contextlib.contextmanager
    def _engine(self, **options: Any) -> Iterator[modelbay.Engine]:
        usual: dict[str, Any] = {
            "plugin": self._source.family.plugin.name,
            "quantization": "q0f32",
            "device": "cpu",
            "threads": 1,
            "max_num_sequence": 4,
            "prefix_cache_mode": "disable",
        }
        with modelbay.Engine(self._source.folder.path, **usual | options) as engine:
            yield engine


class StepChecks:
    """The same checks for a model that generates no text, on the outputs of single steps."""

    def __init__(self, model: Prepared, sequences: Sequence[Sequence[int]]) -> None:
        self._model, self._sequences = model, sequences
        self._capacity = {"length": max(map(len, sequences)), "sequences": len(sequences)}

    def chunked(self) -> str:
        if self._model.library.manifest.whole_sequences:
            raise NotApplicableError("The model takes each text in one step.")
        ids = self._sequences[0]
        with running(self._model, **self._capacity) as run:
            error = error_of(run.outputs(ids, range(1, len(ids), 7)), run.outputs(ids))
        return within(error, f"The results change {_IN_CHUNKS}")

    def batched(self) -> str:
        with running(self._model, **self._capacity) as run:
            alone = np.concatenate([run.outputs(ids) for ids in self._sequences])
            error = error_of(run.together(self._sequences), alone)
        return within(error, f"The results change {_IN_A_BATCH}")

    def after_snapshot(self) -> str:
        raise NotApplicableError("The model generates no text.")

    after_wrong_guess = after_snapshot


def _ask(engine: modelbay.Engine, prompts: list[list[int]], **fields: Json) -> list[_Reply]:
    usual: JsonObject = {
        "max_tokens": _REPLY,
        "temperature": 2,
        "seed": 0,
        "logit_bias": dict.fromkeys(_LETTERS, 100),
        "logprobs": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    reply: Any = engine.completions.create(prompt=prompts, **usual | fields)
    return [
        _Reply(choice.token_ids, [x for x in choice.logprobs.token_logprobs if x is not None])
        for choice in reply.choices
    ]


def _same(ours: Sequence[_Reply], theirs: Sequence[_Reply], when: str) -> str:
    if [reply.tokens for reply in ours] != [reply.tokens for reply in theirs]:
        raise PluginError(f"The reply changes {when}")
    a, b = (np.concatenate([reply.logprobs for reply in each]) for each in (ours, theirs))
    if not (largest := float(np.abs(a - b).max())) <= EXACT:
        raise PluginError(f"The log-probabilities change by up to {largest:.2g} {when}")
    return f"largest difference {largest:.1e}" if largest else "equal"
