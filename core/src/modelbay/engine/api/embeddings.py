"""`embeddings.create`: a text's final hidden states, pooled into one vector of length 1."""

import base64
from collections.abc import Collection

import numpy as np

from modelbay.checkpoint.sentence_files import normalize
from modelbay.engine.api.call import ApiCall, read_ids
from modelbay.engine.api.limits import MAX_SEQUENCES, check_total
from modelbay.engine.api.replies import EmbeddingData, Embeddings, EmbeddingUsage
from modelbay.engine.api.texts import LengthRule
from modelbay.engine.batching.job import Job, Update
from modelbay.engine.batching.sequence import Sequence
from modelbay.engine.decoding.sampling import not_a_number
from modelbay.engine.model import RunningModel
from modelbay.fields import Fields
from modelbay.manifest import STATES


class EmbeddingCall(ApiCall):
    def __init__(self, model: RunningModel, fields: Fields) -> None:
        super().__init__(model, fields, "embd")
        width = model.width_of(STATES, "embeddings")
        self._recipe = recipe = model.recipe
        width = recipe.dimensions(width)
        self._dimensions: int = fields.integer("dimensions", width, 1, width)
        self._encoding = fields.choice("encoding_format", ("float", "base64"), "float")
        self._fields, self._rule = fields, LengthRule(model, fields, truncates=False)
        self._prompt, inputs = self._read_prompt(), self._read_inputs()
        fields.finish()
        skipped = 0
        if self._prompt and not recipe.pools_prompt:
            skipped = len(self._rule.encode(self._prompt, "input", add_special_tokens=True))
            skipped -= len(model.tokenizer._closing)
        self._pools: list[_PoolingJob] = []
        total = 0
        for index, given in enumerate(inputs):
            ids = self._ids(given, index)
            check_total(model, total := total + len(ids), "input")
            spans = [(0, len(ids))] if model.manifest.whole_sequences else ()
            sequence = Sequence(ids, salt=self._salt, adapter=model.adapter, spans=spans)
            first = min(skipped if isinstance(given, str) else 0, len(ids) - 1)
            self._pools.append(_PoolingJob(index, sequence, recipe.poolings, first))
            self._add_job(self._pools[-1])

    def reply(self, updates: list[Update]) -> Embeddings:
        data = []
        for job in self._pools:
            vector = job.pooled()
            for layer in self._recipe.layers:
                vector = layer(vector)
            if not np.isfinite(vector).all():
                raise not_a_number()
            vector = normalize(vector[: self._dimensions]).astype("<f4")
            packed = self._encoding == "base64"
            values = base64.b64encode(vector.tobytes()).decode() if packed else vector.tolist()
            data.append(EmbeddingData(job.index, values))
        tokens = sum(job.prompt_tokens for job in self.jobs)
        return Embeddings(self.name, data, EmbeddingUsage(tokens, tokens))

    def _read_prompt(self) -> str:
        prompts, name = self._recipe.prompts, self._fields.text("prompt_name")
        if name is None:
            return self._recipe.default_prompt
        if name not in prompts:
            known = f"must be one of {', '.join(prompts)}"
            raise self._fields.error(
                "prompt_name",
                known if prompts else "is not one of this model's, which has no prompts",
            )
        return prompts[name]

    def _read_inputs(self) -> Collection[object]:
        given = self._fields.get("input")
        given = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(given, list | tuple) or read_ids(given[:1]) is not None:
            return [given]
        if len(given) > MAX_SEQUENCES:
            raise self._fields.error("input", f"may hold up to {MAX_SEQUENCES} entries")
        return given

    def _ids(self, given: object, index: int) -> list[int]:
        rule, closing = self._rule, []
        if isinstance(given, str):
            ids = rule.encode(self._prompt + given, "input", add_special_tokens=True)
            closing = self.model.tokenizer._closing
        elif (read := read_ids(given)) is not None:
            ids = read
        else:
            reason = "must be a string, a list of token ids, or a list of those"
            raise self._fields.error("input", reason)
        rule.check(len(ids), f"input[{index}]", "input")
        if len(ids) > rule.longest:  # The model pools at its closing token, or was trained with it.
            ids = (ids[: max(rule.longest - len(closing), 0)] + closing)[: rule.longest]
        self.model.check_ids(ids, "input")
        self.model.check_length(len(ids), "input", reply=False, whole=True)
        return ids


class _PoolingJob(Job):
    """Pools the states from the position `first` on, and asks only for the rows that this needs."""

    entry_point = STATES

    def __init__(
        self, index: int, sequence: Sequence, poolings: Collection[str], first: int
    ) -> None:
        super().__init__(index, sequence)
        self._poolings, self._first, last = poolings, first, self.prompt_tokens - 1
        self._next = last if set(poolings) == {"lasttoken"} else first
        self.wanted_until = 1 + (first if set(poolings) == {"cls"} else last)
        self._totals: dict[str, np.ndarray] = {}

    @property
    def first_wanted(self) -> int:
        return self._next

    def read(self, position: int, row: np.ndarray) -> None:
        self._next = position + len(row)
        for pooling in set(self._poolings):
            self._totals[pooling] = _with_rows(pooling, self._totals.get(pooling), row, position)
        if self._next == self.wanted_until:
            self._finish("stop")

    def pooled(self) -> np.ndarray:
        count, last = self.prompt_tokens - self._first, self.prompt_tokens
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": count**0.5,
            "weightedmean": count * (self._first + 1 + last) / 2,
        }
        return np.concatenate([self._totals[p] / divisors.get(p, 1) for p in self._poolings])


def _with_rows(pooling: str, total: np.ndarray | None, rows: np.ndarray, first: int) -> np.ndarray:
    """Add rows to a pooling's running total. Sums run row by row, so the result does not depend on
    how the text was split into steps."""
    if pooling == "cls":
        return rows[0].astype(float) if total is None else total
    if pooling == "lasttoken":
        return rows[-1].astype(float)
    if pooling == "weightedmean":
        rows = rows * np.arange(first + 1.0, first + 1 + len(rows))[:, None]
    rows = rows if total is None else np.concatenate([total[None], rows])
    return rows.max(0).astype(float) if pooling == "max" else rows.sum(0, float)
