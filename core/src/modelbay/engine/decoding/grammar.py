"""Constrained decoding: llguidance computes the mask of the tokens that a grammar allows next.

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

import attrs
import numpy as np

from modelbay.errors import ModelbayError, RequestError
from modelbay.json_types import Json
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


def json_rule(schema: Mapping[str, Json]) -> str:
    """A JSON schema as the body of a Lark rule."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE})


@attrs.frozen(kw_only=True)
class _MatcherState:
    """Where a reply stands in its grammar, as the matcher's process reports it."""

    forced: list[int] = attrs.field(factory=list)
    """The tokens that the grammar forces after the sampled one. The matcher has consumed them."""
    complete: bool = False
    """Whether nothing more may follow."""
    mask: str = ""
    """A bit for each token that may come next, in base64."""
    accepting: bool = False
    """Whether the reply may end here."""
    problem: str = ""
    invalid: str = ""
    """The schema that the finished reply violates, and how."""
    seconds: float = 0
    memory: int = 0


class Grammars:
    """Compiles grammars for one vocabulary, and pools their matcher processes. The first grammar
    takes up to a second longer, to start the process that the others are forked from."""

    def __init__(self, vocabulary: Vocabulary, outputs: int, stop_tokens: Collection[int]) -> None:
        self._vocabulary, self._outputs = vocabulary, outputs
        self.stops = [token for token in stop_tokens if token < outputs]
        self._parent: Child | None = None
        self._closed = False
        self._starting, self._sharing = threading.Lock(), threading.Lock()
        self._idle: list[_Matcher] = []  # The oldest first.
        self._starts = functools.lru_cache(64)(self._compile_first)

    def compile(
        self, kind: str, text: str, param: str, schemas: Mapping[str, Json] | None = None
    ) -> "Grammar":
        """Compile a request's grammar. `kind` is its syntax, as `llguidance.grammar_from` names it,
        and `param` is the request's field.

        If one of the `schemas` that the grammar was made from is at fault, the error says where.
        """
        self._start_process()
        start = self._starts((kind, text), param, json.dumps(schemas or {}))
        return Grammar(self, (kind, text), param, start)

    def close(self) -> None:
        self._closed = True
        if self._parent is None or self._parent.stopped:  # It is `stopped` in a forked process.
            return
        self._parent.stop()
        with self._sharing:
            while self._idle:
                self._idle.pop().process.stop()

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, literal=True)

    def take(self, source: tuple[str, str]) -> "_Matcher":
        """Get a matcher for one request's sole use: an idle one with this grammar, or a new one."""
        with self._sharing:
            for matcher in reversed(self._idle):
                if matcher.source == source:
                    self._idle.remove(matcher)
                    if matcher.process.is_idle():
                        return matcher
                    matcher.process.stop()
                    break
        assert self._parent is not None
        return _Matcher(source, self._parent.fork())

    def give_back(self, matcher: "_Matcher") -> None:
        with self._sharing:
            self._idle.append(matcher)
            if len(self._idle) > _IDLE_MATCHERS:
                self._idle.pop(0).process.stop()

    def _start_process(self) -> None:
        with self._starting:
            if self._closed:
                raise ModelbayError("The engine is closed. Create a new one.")
            if self._parent is not None:
                if self._parent.running:
                    return
                self._parent.stop()
            self._parent = child = Child("modelbay.engine.decoding.matcher", site=False)
            known = range(min(self._vocabulary.size, self._outputs))
            texts = [self._vocabulary.token_bytes(token).decode("latin-1") for token in known]
            texts += [""] * (self._outputs - len(texts))
            special = [token for token in self._vocabulary.special_ids if token < self._outputs]
            try:
                child.call("load", texts, special, self.stops, on_question=self.encode)
            except ChildError as error:
                child.stop()
                raise ModelbayError(f"The process for grammars cannot start: {error}.") from error

    def _compile_first(self, source: tuple[str, str], param: str, schemas: str) -> _MatcherState:
        """Compile a grammar on the caller's thread, so that a bad one is refused at once."""
        assert self._parent is not None
        matcher = _Matcher(source, self._parent.fork())
        try:
            start = _MatcherState(**matcher.compile(self).result())
            if start.problem:
                arguments = ("explain", schemas, start.problem)
                where, cause = ChildCall(
                    matcher.process, arguments, cpu_seconds=COMPILE_SECONDS
                ).result()
                raise RequestError(f"{where or param} cannot be used: {_brief(cause)}", param=param)
        except BaseException as error:
            matcher.process.stop()
            if isinstance(error, ChildError):
                raise _limit_error(error, param, "compiling it", COMPILE_SECONDS) from error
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
    """The numbers of finished replies, which the next call tells the process to free."""

    def compile(self, grammars: Grammars) -> ChildCall:
        self.compiled = True
        arguments = ("compile", *self.source, MEMORY, STACK)
        return ChildCall(
            self.process, arguments, cpu_seconds=COMPILE_SECONDS, on_question=grammars.encode
        )


class Grammar:
    """One request's grammar. Its replies share one matcher process, held only while they run.

    A queued request holds no process, because the mask for its first token is already known.
    """

    def __init__(
        self, grammars: Grammars, source: tuple[str, str], param: str, start: _MatcherState
    ) -> None:
        self._grammars, self._source = grammars, source
        self.param, self.start, self.stops = param, start, grammars.stops
        self._lock = threading.Lock()  # Any thread may cancel a reply.
        self._matcher: _Matcher | None = None
        self._numbers: dict[Constraint, int] = {}
        self._queue: collections.deque[tuple[Constraint, str, tuple[object, ...]]] = (
            collections.deque()
        )
        self._call: ChildCall | None = None
        self._caller: Constraint | None = None
        """The reply that `_call` is for; `None` while the grammar compiles."""
        self._is_checking = False
        self._states: dict[Constraint, _MatcherState] = {}
        self._failure: ModelbayError | None = None

    def new_reply(self) -> "Constraint":
        return Constraint(self)

    def submit(self, reply: "Constraint", call: str, *arguments: object) -> None:
        """Queue a call to the matcher for a reply. `collect` returns its result."""
        with self._lock:
            if reply.closed:
                return
            self._matcher = self._matcher or self._grammars.take(self._source)
            if reply not in self._numbers:
                self._numbers[reply] = next(self._matcher.numbers)
            self._queue.append((reply, call, arguments))

    def collect(self, reply: "Constraint", patient: bool) -> _MatcherState | None:
        """The state after a reply's submitted call, or `None` if it is not ready. Only a `patient`
        caller waits briefly for it."""
        with self._lock:
            try:
                while self._matcher and not self._failure and reply not in self._states:
                    if not self._work(self._matcher, patient):
                        break
            except ChildError as error:
                limit = TOKEN_SECONDS if self._caller else COMPILE_SECONDS
                work = "checking the reply" if self._is_checking else "finding the next token"
                self._failure = _limit_error(error, self.param, work, limit)
            if self._failure:
                raise self._failure
            return self._states.pop(reply, None)

    def forget(self, reply: "Constraint") -> None:
        """End a reply. After the last one, the matcher returns to the pool or is stopped."""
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
        """Finish the current call if it ends soon, and begin the next. Returns whether it ended."""
        self._begin_call(matcher)
        patience = _PATIENCE_SECONDS if patient and not matcher.slow else 0
        if self._call is None or not self._call.wait(patience):
            matcher.slow = True  # Until its answer tells whether the machine was only busy.
            return False
        state, self._call = _MatcherState(**self._call.result()), None
        matcher.slow = state.seconds > _SLOW_SECONDS
        # The replies of a process share llguidance's lexer, which only grows and keeps its errors.
        matcher.reusable &= not state.problem and state.memory < _IDLE_MEMORY
        if self._caller:
            self._states[self._caller] = state
        self._begin_call(matcher)
        return True

    def _begin_call(self, matcher: _Matcher) -> None:
        while self._call is None and self._queue:
            if not matcher.compiled:
                self._call, self._caller = matcher.compile(self._grammars), None
                return
            self._caller, call, given = self._queue.popleft()
            if self._caller in self._numbers:
                self._is_checking = call == "check"
                arguments = (call, self._numbers[self._caller], *given, matcher.ended)
                self._call = ChildCall(
                    matcher.process,
                    arguments,
                    cpu_seconds=TOKEN_SECONDS,
                    on_question=self._grammars.encode,
                )
                matcher.ended = []


class Constraint:
    """One reply's position in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._state = grammar, grammar.start
        self._known: _MatcherState | None = None
        self._patient = self.closed = False

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""
        return self._state.complete

    def allowed(self) -> np.ndarray:
        """The mask as packed bits, lowest first. Stop tokens are allowed if the reply may end."""
        bits = np.frombuffer(base64.b64decode(self._state.mask), np.uint8).copy()
        for stop in self._grammar.stops if len(bits) else ():
            bits[stop // 8] &= 255 - (1 << stop % 8)
            bits[stop // 8] |= self._state.accepting << stop % 8
        return bits

    def mask(self, logits: np.ndarray) -> None:
        state, param = self._state, self._grammar.param
        if state.problem:
            raise RequestError(f"{param} cannot be followed: {_brief(state.problem)}", param=param)
        allowed = np.unpackbits(self.allowed(), count=len(logits), bitorder="little").view(bool)
        if not allowed.any():
            raise RequestError(f"No token of this model fits {param}.", param=param)
        logits[~allowed] = -np.inf

    def consume(self, token: int, jump: bool) -> None:
        """Start consuming `token`, and with `jump` the forced tokens after it. Then `poll`."""
        if token in self._grammar.stops:
            self._known = _MatcherState(complete=True)
        else:
            self._grammar.submit(self, "advance", token, jump)
        self._patient = True

    def check(self, pending: list[tuple[str, str, str]]) -> None:
        """Start validating the finished reply, with `SchemaChecks.pending`'s list. Then `poll`."""
        self._grammar.submit(self, "check", pending)
        self._patient = True

    def poll(self) -> list[int] | None:
        """The forced tokens that were jumped over; `None` while the matcher is still at work."""
        state = self._known or self._grammar.collect(self, self._patient)
        self._known, self._patient = None, False
        if state is None:
            return None
        if state.invalid:
            raise RequestError(
                f"The model's reply does not fit {state.invalid}. A grammar cannot hold that "
                "rule, so say it in the prompt, or ask again with another seed.",
                param=self._grammar.param,
                code="invalid_reply",
            )
        self._state = state
        return state.forced

    def close(self) -> None:
        self.closed = True
        self._grammar.forget(self)


def _limit_error(error: ChildError, param: str, work: str, seconds: float) -> ModelbayError:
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
