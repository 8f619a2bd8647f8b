"""`rerank.create`: a cross-encoder's score for each document beside a query."""

import math
from collections.abc import Mapping

import numpy as np

from modelbay.engine.api.call import ApiCall
from modelbay.engine.api.limits import MAX_SEQUENCES, check_total
from modelbay.engine.api.replies import Document, EmbeddingUsage, Reranking, RerankResult
from modelbay.engine.api.texts import LengthRule
from modelbay.engine.batching.job import Job, Update
from modelbay.engine.batching.sequence import Sequence
from modelbay.engine.decoding.sampling import not_a_number
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.manifest import SCORES


class RerankCall(ApiCall):
    def __init__(self, model: RunningModel, fields: Fields) -> None:
        super().__init__(model, fields, "rerank")
        if not model.reranks:
            raise RequestError(
                f"{model.name} cannot rerank: it has no head that scores a pair of texts. Choose a "
                "cross-encoder, which a server takes as --rerank-model.",
                param="model",
            )
        if (text := fields.text("query")) is None:
            raise fields.error("query", "must be a string")
        self._documents = _read_documents(fields)
        self._top: int | None = fields.integer("top_n", 0, 0) or None
        self._returns_documents = fields.flag("return_documents")
        most: int | None = fields.integer("max_tokens_per_doc", None, 1)
        fields.only("max_chunks_per_doc", 1)
        rule = LengthRule(model, fields, truncates=fields.flag("truncation", True))
        fields.finish()

        frame = model.tokenizer._encoder.stretches.pair_frame()
        if (available := rule.longest - len(frame)) < 2:
            raise RequestError(
                f"{rule.longest} tokens are too few for a pair of texts. Allow more."
            )
        query, total = rule.encode(text, "query", add_special_tokens=False), 0
        self._scores: list[_ScoringJob] = []
        for index, document in enumerate(self._documents):
            own = rule.encode(document, "documents", add_special_tokens=False)[:most]
            tokens = len(frame) + len(query) + len(own)
            rule.check(tokens, f"With the query, documents[{index}]", "documents")
            ids, second_text = frame.around(*_cut_the_longer(query, own, available))
            model.check_ids(ids, "documents")
            check_total(model, total := total + len(ids), "documents")
            sequence = Sequence(
                ids,
                salt=self._salt,
                adapter=model.adapter,
                spans=[(0, len(ids))],
                second_text=second_text,
            )
            self._scores.append(_ScoringJob(index, sequence))
            self._add_job(self._scores[-1])

    def reply(self, updates: list[Update]) -> Reranking:
        results = []
        for job in sorted(self._scores, key=lambda job: -job.logit)[: self._top]:
            document = Document(self._documents[job.index]) if self._returns_documents else None
            results.append(RerankResult(job.index, _sigmoid(job.logit), document))
        tokens = sum(job.prompt_tokens for job in self.jobs)
        return Reranking(self.id, self.name, results, EmbeddingUsage(tokens, tokens))


def _read_documents(fields: Fields) -> list[str]:
    given, keys = fields.get("documents"), fields.get("rank_fields", ["text"])
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple) or len(given) > MAX_SEQUENCES:
        raise fields.error("documents", f"must be a list of up to {MAX_SEQUENCES} texts")
    if not (isinstance(keys, list | tuple) and keys and all(isinstance(k, str) for k in keys)):
        raise fields.error("rank_fields", "must be a list of names")

    def text_of(index: int, document: object) -> str:
        parts = [document.get(key) for key in keys] if isinstance(document, Mapping) else [document]
        if not all(isinstance(part, str) for part in parts):
            raise RequestError(
                f"documents[{index}] must be a string, or an object with a string as "
                f"{' and '.join(keys):.200}.",
                param="documents",
            )
        return "\n".join(map(str, parts))

    return [text_of(index, document) for index, document in enumerate(given)]


def _cut_the_longer(
    query: list[int], text: list[int], available: int
) -> tuple[list[int], list[int]]:
    """Truncate the longer text first, as in the models' training. The shorter one loses tokens only
    once both are down to half of `available`."""
    shorter = min(len(query), len(text), available // 2)
    if len(query) <= len(text):
        return query[:shorter], text[: available - shorter]
    return query[: available - shorter], text[:shorter]


def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))
    return (1 if logit > 0 else small) / (1 + small)


class _ScoringJob(Job):
    """Reads the score of a query and a document from the first token's row."""

    entry_point, wanted_until = SCORES, 1
    logit = 0.0

    @property
    def first_wanted(self) -> int:
        return 0

    def read(self, position: int, row: np.ndarray) -> None:
        self.logit = float(row[0, 0])
        if not math.isfinite(self.logit):
            raise not_a_number()
        self._finish("stop")
