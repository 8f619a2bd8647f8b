"""The base classes of API calls: their common fields, their jobs, and the envelope of a reply."""

import abc
import hashlib
import json
import numbers
import os
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import attrs

from modelbay.engine.api.replies import (
    Completion,
    CompletionTokensDetails,
    PromptTokensDetails,
    Reply,
    Usage,
)
from modelbay.engine.batching.job import Job, Update
from modelbay.engine.batching.sequence import Picture, Sequence
from modelbay.engine.decoding.generation import Generation, GenerationParams
from modelbay.engine.decoding.reply import ReplyState
from modelbay.engine.decoding.sampling import Sampler
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.text.messages import check_text
from modelbay.text.reply.format import control_tokens_in
from modelbay.text.stream import TextStream

MAX_N = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_TOP_LOGPROBS = 20
_MOST_SYSTEM_SHARE = 3 / 4
"""With attention sinks, the largest share of the context that a system prompt may pin."""


class ApiCall(abc.ABC):
    """A checked request. It turns its jobs' updates into chunks, or into one reply."""

    def __init__(self, model: RunningModel, fields: Fields, id_prefix: str) -> None:
        self.model = model
        self.jobs: list[Job] = []
        self.stream = False
        self.id: str = fields.text("request_id") or f"{id_prefix}-{os.urandom(12).hex()}"
        self.name: str = fields.text("model", model.name)
        self._priority: int = fields.integer("priority", 0, -(2**63), 2**63 - 1)
        owner = [fields.text(name) for name in ("user", "safety_identifier", "cache_salt")]
        self._salt = hashlib.sha256(json.dumps(owner).encode()).digest()
        fields.ignore("metadata", "store", "service_tier")
        fields.ignore(
            "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"
        )

    @abc.abstractmethod
    def reply(self, updates: list[Update]) -> Any: ...

    def chunks(self, updates: list[Update]) -> Iterable[Completion]:
        return ()

    def last_chunks(self) -> Iterable[Any]:
        return ()

    def _add_job(self, job: Job) -> None:
        job.priority = self._priority
        self.jobs.append(job)


class CompletionCall(ApiCall):
    """What chat completions and text completions share."""

    OBJECTS: tuple[str, str]
    """The `object` of a whole reply, and of a chunk."""

    def __init__(self, model: RunningModel, fields: Fields, id_prefix: str) -> None:
        super().__init__(model, fields, id_prefix)
        model.check_generates()
        self.stream = fields.flag("stream")
        stream_options = fields.section("stream_options")
        self._usage_chunk = stream_options.flag("include_usage")
        stream_options.ignore("include_obfuscation")
        stream_options.finish()
        self._with_ids = fields.flag("return_token_ids")
        self._n: int = fields.integer("n", 1, 1, MAX_N)
        self._shows_controls = not fields.flag("skip_special_tokens", True)
        self._min_tokens: int = fields.integer("min_tokens", 0, 0)
        self._own_stop_tokens: Collection[int] = ()
        fields.ignore("prediction", "verbosity")
        self._created = int(time.time())
        self._vocabulary = model.tokenizer._vocabulary

    @abc.abstractmethod
    def _choice(self, update: Update) -> Reply:
        """The choice for a whole reply, which `update` holds."""

    @abc.abstractmethod
    def _deltas(self, update: Update) -> Iterable[Reply]:
        """The choices that stream an update, one for each chunk."""

    def reply(self, updates: list[Update]) -> Completion:
        wholes = [Update(job.index) for job in self.jobs]
        for update in updates:
            whole = wholes[update.index]
            whole.events += update.events
            whole.tokens += update.tokens
            whole.scores += update.scores
            whole.finish_reason = update.finish_reason
        return self._completion([self._choice(whole) for whole in wholes], self._usage())

    def chunks(self, updates: list[Update]) -> Iterable[Completion]:
        return [self._completion([choice]) for update in updates for choice in self._deltas(update)]

    def last_chunks(self) -> Iterable[Completion]:
        return [self._completion([], self._usage())] if self._usage_chunk else []

    def _read_params(self, fields: Fields, **more: Any) -> GenerationParams:
        defaults = self.model.sampling
        # MLC and llama.cpp mean no limit by -1.
        limit = fields.integer("max_tokens", defaults.max_new_tokens, -1)
        limit = fields.integer("max_completion_tokens", limit, 0)
        stop_tokens = read_ids(fields.get("stop_token_ids", []))
        if stop_tokens is None:
            raise fields.error("stop_token_ids", "must be a list of token ids")
        if limit not in (None, -1) and self._min_tokens > limit:
            raise fields.error("min_tokens", f"may not be more than max_tokens, which is {limit}")
        sampling = defaults.for_request(fields, self.model.vocab_size)
        if "min_tokens" in fields:
            bans = attrs.evolve(sampling.bans, min_new_tokens=self._min_tokens, min_length=0)
            sampling = attrs.evolve(sampling, bans=bans)
        self._own_stop_tokens = frozenset(stop_tokens)
        if not fields.flag("ignore_eos"):
            stop_tokens += self.model.tokenizer.stop_token_ids
        return GenerationParams(
            sampling=sampling,
            max_tokens=None if limit == -1 else limit,
            stop_strings=_read_stops(fields, defaults.stop_strings),
            stop_tokens=frozenset(stop_tokens),
            jump_forward=fields.flag("jump_forward", True),
            **more,
        )

    def _text_streams(
        self, params: GenerationParams, reply_prefix: str | None = None, marks: Collection[int] = ()
    ) -> Callable[[], TextStream]:
        """A factory of detokenizers. `marks` are the control tokens that the parser must see."""
        vocabulary, watched = self._vocabulary, dict[str, int]()
        for stop in params.stop_strings:
            watched |= control_tokens_in(stop, vocabulary)
        shown = vocabulary.special_ids if self._shows_controls else marks
        return lambda: TextStream(vocabulary, params.stop_strings, reply_prefix, shown, watched)

    def _add_jobs(
        self,
        tokens: list[int],
        params: GenerationParams,
        new_reply: Callable[[], ReplyState],
        pictures: Iterable[Picture] = (),
        system_tokens: int = 0,
    ) -> None:
        """Add the `n` jobs of one prompt."""
        longest, context = self.model.longest, self.model.budget.context
        if (
            system_tokens > context * _MOST_SYSTEM_SHARE
        ):  # The window would have no room to move in.
            if len(tokens) >= context:
                raise RequestError(
                    f"The system prompt takes {system_tokens} of the window's {context} tokens, "
                    f"so the chat's {len(tokens)} cannot slide through. Shorten the system prompt.",
                    param="messages",
                    code="context_length_exceeded",
                )
            longest, system_tokens = context, 0
        placed = self.model.place(tokens, pictures)
        for copy in range(self._n):
            sampler = Sampler(params.sampling, tokens, copy, params.stop_tokens)
            sequence = Sequence(
                tokens,
                pictures,
                salt=self._salt,
                adapter=self.model.adapter,
                system_tokens=system_tokens,
                positions=placed.positions,
                spans=placed.spans,
            )
            self._add_job(
                Generation(len(self.jobs), sequence, params, sampler, new_reply(), longest)
            )

    def _generation(self, index: int) -> Generation:
        job = self.jobs[index]
        assert isinstance(job, Generation)
        return job

    def _stop_reason(self, update: Update) -> str | int | None:
        """The stop string or token that ended a reply. As in vLLM, the model's own stop tokens are
        not reported."""
        reason = self._generation(update.index).stop_reason if update.finish_reason else None
        return reason if isinstance(reason, str) or reason in self._own_stop_tokens else None

    def _ids(self, update: Update) -> list[int] | None:
        return update.tokens if self._with_ids else None

    def _token_text(self, token: int) -> str:
        data = self._vocabulary.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _completion(self, choices: list[Reply], usage: Usage | None = None) -> Completion:
        kind = self.OBJECTS[self.stream]
        return Completion(self.id, kind, self._created, self.name, choices, usage)

    def _usage(self) -> Usage:
        firsts = self.jobs[:: self._n]  # The copies of a prompt count once.
        prompt = sum(job.prompt_tokens for job in firsts)
        cached = sum(job.cached_tokens or 0 for job in firsts)
        generated = sum(job.generated for job in self.jobs)
        start, end = self.jobs[0].created, max(job.finished_at for job in self.jobs)
        first = min(job.first_token_at or end for job in self.jobs)
        later = max(generated - len(self.jobs), 0)
        timing = {
            "ttft_s": first - start,
            "end_to_end_latency_s": end - start,
            "prefill_tokens_per_s": (prompt - cached) / max(first - start, 1e-9),
            "decode_tokens_per_s": later / max(end - first, 1e-9),
        }
        thought = sum(self._generation(job.index).reply.thinking_tokens for job in self.jobs)
        details = PromptTokensDetails(cached), timing, CompletionTokensDetails(thought)
        return Usage(prompt, generated, prompt + generated, *details)


def read_ids(value: object) -> list[int] | None:
    """`value` as a list of whole numbers, if it is one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        return None
    if any(
        isinstance(item, bool) or not isinstance(item, int | numbers.Integral) for item in value
    ):
        return None
    return [int(item) for item in value]


def _read_stops(fields: Fields, default: tuple[str, ...]) -> list[str]:
    stops = fields.get("stop", default)
    stops = [stops] if isinstance(stops, str) else stops
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
        raise fields.error("stop", f"must be a string or a list of up to {MAX_STOPS} strings")
    if any(len(check_text(stop, "Each of stop")) > MAX_STOP_LENGTH for stop in stops):
        raise fields.error("stop", f"may hold strings of up to {MAX_STOP_LENGTH} characters")
    return [stop for stop in stops if stop]
