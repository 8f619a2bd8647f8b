"""`embeddings.create`: a text's final hidden states, pooled into one vector of length 1."""

import base64
import json

import numpy as np

from modelbay.checkpoint.folder import Folder
from modelbay.engine.api.call import Call
from modelbay.engine.api.completions import read_prompts
from modelbay.engine.api.replies import Embedding, Embeddings, EmbeddingUsage
from modelbay.engine.batching.job import Job, Update
from modelbay.engine.batching.sequence import Sequence
from modelbay.engine.decoding.sampling import not_a_number
from modelbay.engine.model import RunningModel
from modelbay.errors import CheckpointError, describe
from modelbay.fields import Fields
from modelbay.manifest import STATES
from modelbay.plugin import Settings


class EmbeddingCall(Call):
    def __init__(self, model: RunningModel, fields: Fields) -> None:
        super().__init__(model, fields, "embd")
        width = model.width_of(STATES, "embeddings")
        self._dimensions: int = fields.integer("dimensions", width, 1, width)
        self._encoding = fields.choice("encoding_format", ("float", "base64"), "float")
        prompts = read_prompts(model, fields, "input")
        fields.finish()
        _refuse_further_layers(model.source.folder)
        pooling = _pooling(model.source.folder.settings("1_Pooling/config.json"))
        for _, ids in prompts:
            model.check_length(len(ids), "input", reply=False, whole=True)
        whole = model.manifest.whole_sequences
        sequences = (
            Sequence(
                ids, salt=self._salt, adapter=model.adapter, spans=[(0, len(ids))] if whole else ()
            )
            for _, ids in prompts
        )
        self._pools = [_Pool(index, each, pooling) for index, each in enumerate(sequences)]
        for job in self._pools:
            self._add_job(job)

    def reply(self, updates: list[Update]) -> Embeddings:
        data = []
        for job in self._pools:
            vector = job.total[: self._dimensions]
            vector = (vector / max(float(np.linalg.norm(vector)), 1e-30)).astype("<f4")
            packed = self._encoding == "base64"
            values = base64.b64encode(vector.tobytes()).decode() if packed else vector.tolist()
            data.append(Embedding(job.index, values))
        tokens = sum(job.prompt_tokens for job in self.jobs)
        return Embeddings(self.name, data, EmbeddingUsage(tokens, tokens))


def _refuse_further_layers(folder: Folder) -> None:
    if not folder.has_file("modules.json"):
        return
    try:
        modules = json.loads(folder.read_text("modules.json"))
        kinds = {module["type"].rpartition(".")[2] for module in modules}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"modules.json is not a list of modules with a type each ({describe(error)}). "
            "Download it again."
        ) from error
    if others := kinds - {"Transformer", "Pooling", "Normalize"}:
        raise CheckpointError(
            f"modules.json puts a {min(others)} layer after the pooling, which is not supported. "
            "Choose an embedding model without one."
        )


def _pooling(settings: Settings) -> str:
    """As sentence-transformers' file says; else the last token, the one that has seen them all."""
    for other in ("cls_token", "max_tokens"):
        settings.require(f"pooling_mode_{other}", False)
    keys = {
        "mean_tokens": "mean",
        "mean_sqrt_len_tokens": "mean",
        "weightedmean_tokens": "weightedmean",
    }
    if sum(settings.flag(f"pooling_mode_{key}", False) for key in (*keys, "lasttoken")) > 1:
        raise CheckpointError(
            f"{settings.source} joins several poolings into one vector, which is not supported. "
            "Choose an embedding model with one."
        )
    flagged = (mode for key, mode in keys.items() if settings.flag(f"pooling_mode_{key}", False))
    modes = ("lasttoken", "mean", "weightedmean")
    return settings.choice("pooling_mode", modes, next(flagged, "lasttoken"))


class _Pool(Job):
    entry_point = STATES

    def __init__(self, index: int, sequence: Sequence, pooling: str) -> None:
        super().__init__(index, sequence)
        self._weighted = pooling == "weightedmean"
        self._next = self.prompt_tokens - 1 if pooling == "lasttoken" else 0
        self.total = np.zeros(1)

    @property
    def first_wanted(self) -> int:
        return self._next

    def read(self, position: int, row: np.ndarray) -> None:
        if not np.isfinite(row).all():
            raise not_a_number()
        self.total = self.total + row.astype(np.float64) * (position + 1 if self._weighted else 1)
        self._next = position + 1
        if self._next == self.prompt_tokens:
            self._finish("stop")
