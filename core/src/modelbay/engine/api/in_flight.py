"""The requests that one `Engine` has accepted and not finished."""

import threading
import weakref

from modelbay.engine.api.call import ApiCall
from modelbay.engine.batching.loop import cancel
from modelbay.errors import RequestError

MAX_SEQUENCES = 1 << 16
MAX_PROMPT_TOKENS = 1 << 25


class InFlight:
    """Finds a request by its id, and bounds the memory that waiting requests take."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By id: the call, its sequences and its prompt tokens. The reference is weak, so that a
        # stream that was dropped unread holds nothing.
        self._calls: dict[str, tuple[weakref.ref[ApiCall], int, int]] = {}
        self._sequences = self._tokens = 0
        self._sweep_at = 0

    def add(self, call: ApiCall) -> None:
        sequences, tokens = len(call.jobs), sum(job.prompt_tokens for job in call.jobs)
        with self._lock:
            if self._find(call.id):
                raise RequestError(
                    f"A request with the id {call.id!r:.80} is still in flight. Choose another "
                    "request_id, or abort that one first.",
                    param="request_id",
                )
            if len(self._calls) >= self._sweep_at or not self._fits(sequences, tokens):
                for request_id in list(self._calls):
                    self._find(request_id)
                self._sweep_at = 2 * len(self._calls) + 16
            if not self._fits(sequences, tokens):
                raise RequestError(
                    f"An engine holds up to {MAX_SEQUENCES:,} sequences and {MAX_PROMPT_TOKENS:,} "
                    "prompt tokens at a time. Wait for some replies before you send more.",
                    code="overloaded",
                )
            self._calls[call.id] = weakref.ref(call), sequences, tokens
            self._sequences += sequences
            self._tokens += tokens

    def abort(self, request_id: str) -> None:
        with self._lock:
            call = self._find(request_id)
        if call:
            cancel(call.jobs)

    def _fits(self, sequences: int, tokens: int) -> bool:
        return (
            self._sequences + sequences <= MAX_SEQUENCES
            and self._tokens + tokens <= MAX_PROMPT_TOKENS
        )

    def _find(self, request_id: str) -> ApiCall | None:
        """The unfinished call with this id. One that has ended is forgotten."""
        if request_id not in self._calls:
            return None
        reference, sequences, tokens = self._calls[request_id]
        if (call := reference()) and not all(job.finished for job in call.jobs):
            return call
        del self._calls[request_id]
        self._sequences -= sequences
        self._tokens -= tokens
        return None
