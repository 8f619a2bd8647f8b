"""Replies that must fit a grammar. llguidance says which tokens may come next.

It runs in other processes, as `matcher.py` explains. The engine waits only briefly for their
answers, so a slow grammar slows no reply but its own.
"""

import base64
import collections
import functools
import itertools
import json
import threading
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np

from modelbay.errors import ModelbayError, RequestError
from modelbay.plugin import Vocabulary
from modelbay.system.child import Child, ChildCall, ChildError, Process

COMPILE_SECONDS, TOKEN_SECONDS = 2, 1
"""CPU time for compiling a grammar, and for each token of a reply."""
MEMORY, STACK = 256 << 20, 8 << 20

_PATIENCE_SECONDS = 0.02
_SLOW_SECONDS = 0.005
"""The engine does not wait at all for a grammar whose last token took more CPU time."""
_IDLE_MATCHERS = 4
_IDLE_MEMORY = 32 << 20
_TOO_LARGE = "Make it smaller or simpler"

# Fixed spacing keeps a model from writing whitespace without end, and lets keys be jumped over.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """A JSON schema as the body of a Lark rule."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE})


@attrs.frozen(kw_only=True)
class _Place:
    """Where a reply stands in its grammar, as the matcher's process reports it."""

    forced: list[int] = attrs.field(factory=list)
    """The tokens that had to follow the chosen one, and have been passed too."""
    complete: bool = False
    """Whether nothing more may follow."""
    mask: str = ""
    """A bit for each token that may come next, in base64."""
    accepting: bool = False
    problem: str = ""
    invalid: str = ""
    """What the finished reply does not fit, and how."""
    seconds: float = 0
    memory: int = 0


class Grammars:
    """Compiles grammars for one vocabulary. The first takes up to a second more."""

    def __init__(self, vocabulary: Vocabulary, outputs: int, stop_tokens: Collection[int]) -> None:
        self._vocabulary, self._outputs = vocabulary, outputs
        self.stops = [token for token in stop_tokens if token < outputs]
        self._original: Child | None = None
        self._closed = False
        self._starting, self._sharing = threading.Lock(), threading.Lock()
        self._idle: list[_Matcher] = []  # The oldest first.
        self._starts = functools.lru_cache(64)(self._try)

    def compile(
        self, kind: str, text: str, param: str, schemas: Mapping[str, Any] | None = None
    ) -> "Grammar":
        """`kind` is as `llguidance.grammar_from` names it, and `param` the request's field.

        If one of the `schemas` that the grammar was made from is at fault, the error says where.
        """
        self._start_process()
        start = self._starts((kind, text), param, json.dumps(schemas or {}))
        return Grammar(self, (kind, text), param, start)

    def close(self) -> None:
        self._closed = True
        if self._original is None or self._original.stopped:  # As it is in a forked process.
            return
        self._original.stop()
        with self._sharing:
            while self._idle:
                self._idle.pop().process.stop()

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, literal=True)

    def take(self, source: tuple[str, str]) -> "_Matcher":
        """A process for one request alone. One that has served this grammar before is quicker."""
        with self._sharing:
            for matcher in reversed(self._idle):
                if matcher.source == source:
                    self._idle.remove(matcher)
                    if matcher.process.is_idle():
                        return matcher
                    matcher.process.stop()
                    break
        assert self._original is not None
        return _Matcher(source, self._original.fork())

    def give_back(self, matcher: "_Matcher") -> None:
        with self._sharing:
            self._idle.append(matcher)
            if len(self._idle) > _IDLE_MATCHERS:
                self._idle.pop(0).process.stop()

    def _start_process(self) -> None:
        with self._starting:
            if self._closed:
                raise ModelbayError("The engine is closed. Create a new one.")
            if self._original is not None:
                if self._original.running:
                    return
                self._original.stop()
            self._original = child = Child("modelbay.engine.decoding.matcher", site=False)
            known = range(min(self._vocabulary.size, self._outputs))
            texts = [self._vocabulary.token_bytes(token).decode("latin-1") for token in known]
            texts += [""] * (self._outputs - len(texts))
            special = [token for token in self._vocabulary.special_ids if token < self._outputs]
            try:
                child.call("load", texts, special, self.stops, on_question=self.encode)
            except ChildError as error:
                child.stop()
                raise ModelbayError(f"The process for grammars cannot start: {error}.") from error

    def _try(self, source: tuple[str, str], param: str, schemas: str) -> _Place:
        """Compile a grammar on the caller's thread, so that a bad one is refused at once."""
        assert self._original is not None
        matcher = _Matcher(source, self._original.fork())
        try:
            start = _Place(**matcher.compile(self).result())
            if start.problem:
                arguments = ("explain", schemas, start.problem)
                where, cause = ChildCall(
                    matcher.process, arguments, cpu_seconds=COMPILE_SECONDS
                ).result()
                raise RequestError(f"{where or param} cannot be used: {_brief(cause)}", param=param)
        except BaseException as error:
            matcher.process.stop()
            if isinstance(error, ChildError):
                raise _overrun(error, param, "compiling it", COMPILE_SECONDS) from error
            raise
        self.give_back(matcher)
        return start


@attrs.define(eq=False)
class _Matcher:
    """A process with one grammar."""

    source: tuple[str, str]
    process: Process
    compiled: bool = False
    reusable: bool = True
    slow: bool = False
    numbers: "itertools.count[int]" = attrs.field(factory=itertools.count)
    ended: list[int] = attrs.field(factory=list)
    """The replies that it may forget."""

    def compile(self, grammars: Grammars) -> ChildCall:
        self.compiled = True
        arguments = ("compile", *self.source, MEMORY, STACK)
        return ChildCall(
            self.process, arguments, cpu_seconds=COMPILE_SECONDS, on_question=grammars.encode
        )


class Grammar:
    """One request's grammar. Its replies take turns in one process, which it holds while they run.

    A request that waits in the queue holds none: the mask for its first token is known already.
    """

    def __init__(
        self, grammars: Grammars, source: tuple[str, str], param: str, start: _Place
    ) -> None:
        self._grammars, self._source = grammars, source
        self.param, self.start, self.stops = param, start, grammars.stops
        self._lock = threading.Lock()  # Any thread may cancel a reply.
        self._matcher: _Matcher | None = None
        self._numbers: dict[Constraint, int] = {}
        self._queue: collections.deque[tuple[Constraint, str, tuple[Any, ...]]] = (
            collections.deque()
        )
        self._call: ChildCall | None = None
        self._caller: Constraint | None = None
        """Whose call it is; `None` while it compiles."""
        self._checks = False
        self._places: dict[Constraint, _Place] = {}
        self._failure: ModelbayError | None = None

    def new_reply(self) -> "Constraint":
        return Constraint(self)

    def submit(self, reply: "Constraint", call: str, *arguments: Any) -> None:
        with self._lock:
            if reply.closed:
                return
            self._matcher = self._matcher or self._grammars.take(self._source)
            if reply not in self._numbers:
                self._numbers[reply] = next(self._matcher.numbers)
            self._queue.append((reply, call, arguments))

    def collect(self, reply: "Constraint", patient: bool) -> _Place | None:
        """The place that a submitted token led to; `None` while it is not known."""
        with self._lock:
            try:
                while self._matcher and not self._failure and reply not in self._places:
                    if not self._work(self._matcher, patient):
                        break
            except ChildError as error:
                limit = TOKEN_SECONDS if self._caller else COMPILE_SECONDS
                work = "checking the reply" if self._checks else "finding the next token"
                self._failure = _overrun(error, self.param, work, limit)
            if self._failure:
                raise self._failure
            return self._places.pop(reply, None)

    def forget(self, reply: "Constraint") -> None:
        if (matcher := self._matcher) and matcher.process.stopped:
            return  # It failed, or this is a forked process, in which the lock may be held.
        with self._lock:
            if (matcher := self._matcher) is None or reply not in self._numbers:
                return
            matcher.ended.append(self._numbers.pop(reply))
            if self._numbers:
                return
            if matcher.reusable and matcher.compiled and not (self._call or self._failure):
                self._grammars.give_back(matcher)
            else:
                matcher.process.stop()
            self._matcher = self._call = None
            self._queue.clear()

    def _work(self, matcher: _Matcher, patient: bool) -> bool:
        """Finish one call, if it ends soon, and begin the next."""
        self._begin_call(matcher)
        patience = _PATIENCE_SECONDS if patient and not matcher.slow else 0
        if self._call is None or not self._call.wait(patience):
            matcher.slow = True  # Until its answer tells whether the machine was only busy.
            return False
        place, self._call = _Place(**self._call.result()), None
        matcher.slow = place.seconds > _SLOW_SECONDS
        # The replies of a process share llguidance's lexer, which only grows and keeps its errors.
        matcher.reusable &= not place.problem and place.memory < _IDLE_MEMORY
        if self._caller:
            self._places[self._caller] = place
        self._begin_call(matcher)
        return True

    def _begin_call(self, matcher: _Matcher) -> None:
        while self._call is None and self._queue:
            if not matcher.compiled:
                self._call, self._caller = matcher.compile(self._grammars), None
                return
            self._caller, call, given = self._queue.popleft()
            if self._caller in self._numbers:
                self._checks = call == "check"
                arguments = (call, self._numbers[self._caller], *given, matcher.ended)
                self._call = ChildCall(
                    matcher.process,
                    arguments,
                    cpu_seconds=TOKEN_SECONDS,
                    on_question=self._grammars.encode,
                )
                matcher.ended = []


class Constraint:
    """One reply's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._place = grammar, grammar.start
        self._known: _Place | None = None
        self._patient = self.closed = False

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""
        return self._place.complete

    def allowed(self) -> np.ndarray:
        """Bytes with a bit for each token that may come next, the lowest first."""
        bits = np.frombuffer(base64.b64decode(self._place.mask), np.uint8).copy()
        for stop in self._grammar.stops if len(bits) else ():
            bits[stop // 8] &= 255 - (1 << stop % 8)
            bits[stop // 8] |= self._place.accepting << stop % 8
        return bits

    def mask(self, logits: np.ndarray) -> None:
        place, param = self._place, self._grammar.param
        if place.problem:
            raise RequestError(f"{param} cannot be followed: {_brief(place.problem)}", param=param)
        allowed = np.unpackbits(self.allowed(), count=len(logits), bitorder="little").view(bool)
        if not allowed.any():
            raise RequestError(f"No token of this model fits {param}.", param=param)
        logits[~allowed] = -np.inf

    def consume(self, token: int, jump: bool) -> None:
        """Begin to pass `token`, and with `jump` the tokens that must follow. Then `poll`."""
        if token in self._grammar.stops:
            self._known = _Place(complete=True)
        else:
            self._grammar.submit(self, "advance", token, jump)
        self._patient = True

    def check(self, pending: list[tuple[str, str, str]]) -> None:
        """Begin to check the finished reply, as `Checks.pending` says. Then `poll`."""
        self._grammar.submit(self, "check", pending)
        self._patient = True

    def poll(self) -> list[int] | None:
        """The tokens that were jumped over; `None` while the matcher is still at work."""
        place = self._known or self._grammar.collect(self, self._patient)
        self._known, self._patient = None, False
        if place is None:
            return None
        if place.invalid:
            raise RequestError(
                f"The model's reply does not fit {place.invalid}. A grammar cannot hold that "
                "rule, so say it in the prompt, or ask again with another seed.",
                param=self._grammar.param,
                code="invalid_reply",
            )
        self._place = place
        return place.forced

    def close(self) -> None:
        self.closed = True
        self._grammar.forget(self)


def _overrun(error: ChildError, param: str, work: str, seconds: float) -> ModelbayError:
    causes = {
        "time": f"{work} takes over the limit of {seconds:g} s of CPU time. {_TOO_LARGE}",
        "memory": f"{work} takes over the limit of {MEMORY >> 20} MiB of memory. {_TOO_LARGE}",
        "stack": f"it is nested too deeply for the limit of {STACK >> 20} MiB of stack. Use "
        "shorter chains of rules or definitions that refer to one another",
    }
    cause = causes.get(error.reason, f"{work} failed, as {error}. {_TOO_LARGE}")
    return RequestError(f"{param} cannot be used: {cause}.", param=param)


def _brief(problem: str) -> str:
    return problem.strip().splitlines()[0][:300]
