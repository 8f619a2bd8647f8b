"""The process in which llguidance compiles users' grammars and follows replies through them.

llguidance is native code whose own limits leave gaps: a grammar can overflow its stack, or take
minutes and gigabytes, and not only when it is compiled but at any later token. So it never runs
in the engine's process. This process builds the vocabulary's trie once, and each request works in
a fork of it, where the operating system enforces the limits.
"""

import base64
import functools
import gc
import json
import sys
import time
from typing import Any

import llguidance

from modelbay.engine.decoding.schemas import checking
from modelbay.json_types import JsonObject
from modelbay.system import native, parent

_MOST_FORCED_BYTES = 4096
"""Longer forced text is tokenized greedily here, since the real tokenizer would run on the engine's
thread."""


class _Tokens:
    """A vocabulary with the interface that `llguidance.TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, texts: list[bytes], special: list[int]) -> None:
        # An extra token serves as EOS. The engine allows the model's stop tokens in its place.
        self.eos_token_id, texts = len(texts), [*texts, b""]
        hidden = {*special, *(token for token, text in enumerate(texts) if not text)}
        self.special_token_ids = sorted(hidden)
        self.tokens = [text or b"<unused%d>" % token for token, text in enumerate(texts)]
        self._by_text = {text: token for token, text in enumerate(texts) if token not in hidden}
        self._cut = functools.lru_cache(256)(self._canonical)

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize exactly these bytes, as if they stood in the middle of a text."""
        return (len(data) <= _MOST_FORCED_BYTES and self._cut(data)) or self._longest_first(data)

    def _canonical(self, data: bytes) -> list[int] | None:
        """Ask the engine's tokenizer. `None` if its tokens do not spell exactly these bytes."""
        text = data.decode(errors="ignore")
        for before in ("", "\n"):  # After a line break no word-start mark is added.
            ids, length = parent.ask(before + text), 0
            if any(token >= self.eos_token_id for token in ids):
                break
            start = len(ids)
            while start and length < len(data):
                start -= 1
                length += len(self.tokens[ids[start]])
            if b"".join(self.tokens[token] for token in ids[start:]) == data:
                return ids[start:]
        return None

    def _longest_first(self, data: bytes) -> list[int]:
        """Tokenize greedily, by the longest match."""
        ids, at = [], 0
        while at < len(data):
            pieces = (data[at:end] for end in range(min(len(data), at + 32), at, -1))
            if (piece := next((each for each in pieces if each in self._by_text), None)) is None:
                break
            ids.append(self._by_text[piece])
            at += len(piece)
        return ids


class _Matchers:
    """The calls that `grammar.py` makes. All but `load` go to a fork.

    `compile`, `advance` and `check` return the fields of a `grammar._MatcherState`. `ended` lists
    the replies whose matchers may be freed.
    """

    def load(self, texts: list[str], special: list[int], stops: list[int]) -> None:
        tokens = _Tokens([text.encode("latin-1") for text in texts], special)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens))
        self._stops = stops
        gc.freeze()  # So that a fork does not copy these pages.

    def compile(self, kind: Any, text: str, memory: int, stack: int) -> JsonObject:
        native.confine(memory, stack)
        self._size_before = native.address_space()
        self._replies: dict[int, llguidance.LLMatcher] = {}
        try:
            grammar = llguidance.grammar_from(kind, text)
        except ValueError as error:
            if isinstance(error.__context__, MemoryError):
                raise MemoryError from error
            if isinstance(error.__context__, RecursionError):
                depth = sys.getrecursionlimit()
                return {"problem": f"it is nested too deeply for the limit of {depth} levels"}
            return {"problem": str(error)}
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._start = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        return self._state(self._start)

    def advance(self, reply: int, token: int, jump: bool, ended: list[int]) -> JsonObject:
        """Consume `token` for a reply, and with `jump` also the tokens that the grammar forces."""
        began = time.process_time()
        for each in ended:
            self._replies.pop(each, None)
        if reply not in self._replies:
            self._replies[reply] = self._start.deep_copy()
        matcher = self._replies[reply]
        matcher.consume_token(token)
        forced: list[int] = []
        for each in matcher.compute_ff_tokens() if jump and not matcher.is_stopped() else ():
            forced.append(each)
            if each in self._stops:
                return {"forced": forced, "complete": True}
            if not matcher.consume_token(each):
                break
        if matcher.is_stopped() and not matcher.is_error():
            return {"forced": forced, "complete": True}
        return self._state(matcher) | {"forced": forced, "seconds": time.process_time() - began}

    def check(self, reply: int, pending: list[list[str]], ended: list[int]) -> JsonObject:
        for each in ended:
            self._replies.pop(each, None)
        for name, schema, value in pending:
            if broken := checking.broken_rule(schema, value):
                return {"invalid": f"{name}: {broken}"}
        return {"complete": True}

    def explain(self, schemas: str, problem: str) -> tuple[str, str]:
        """Locate a grammar's error in the schemas that it was made from: the path and the cause."""
        if not (named := json.loads(schemas)):
            return "", problem
        return checking.culprit(named, problem)

    def _state(self, matcher: llguidance.LLMatcher) -> JsonObject:
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            return {"problem": matcher.get_error()}
        return {
            "mask": base64.b64encode(mask).decode(),
            "accepting": matcher.is_accepting(),
            "memory": native.address_space() - self._size_before,
        }


if __name__ == "__main__":
    matchers = _Matchers()
    parent.serve(lambda name, *arguments: getattr(matchers, name)(*arguments))
