"""Estimates the memory that a prepared request holds in its worker.

A body of a few bytes can ask for thousands of sequences, and a small picture can become megabytes
of pixels, so the body's size does not tell.
"""

from collections.abc import Mapping, Sequence

from modelbay.engine.batching.job import Job
from modelbay.json_types import Json

_JOB_BYTES = 4 << 10
_PROMPT_TOKEN_BYTES = 48
_GENERATED_TOKEN_BYTES = 400
_LOGPROB_BYTES = 128


class Footprint:
    """`prompts` is the estimate in bytes for the request, and `reply()` that for its output."""

    def __init__(
        self, jobs: Sequence[Job], keeps_reply: bool, request: Mapping[str, Json], held: int
    ) -> None:
        """`held` is the size in bytes of what the responder keeps of the request itself."""
        self._jobs, self._keeps_reply = jobs, keeps_reply
        top = request.get("top_logprobs") or request.get("logprobs")
        scores = _LOGPROB_BYTES * (2 + top) if isinstance(top, int) and top is not False else 0
        pictures = {id(p): p for job in jobs for p in job.sequence.pictures.values()}.values()
        per_token = _PROMPT_TOKEN_BYTES + (scores if request.get("echo") else 0)
        self.prompts = held + sum(_JOB_BYTES + per_token * job.prompt_tokens for job in jobs)
        self.prompts += sum(array.nbytes for p in pictures for array in p.given.arrays.values())
        self._per_generated = _GENERATED_TOKEN_BYTES + scores

    def reply(self) -> int:
        """The bytes of the output so far; 0 if it is streamed and not kept."""
        kept = sum(job.generated for job in self._jobs) if self._keeps_reply else 0
        return self._per_generated * kept
