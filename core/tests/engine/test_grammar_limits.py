"""Grammars that crash llguidance, or take it minutes and gigabytes. Each fails alone."""

import concurrent.futures
import contextlib
import json
import re
import signal
import time

import psutil
import pytest

import modelbay
from modelbay.engine.decoding import grammar

ASK = [{"role": "user", "content": "Hi"}]
WIDE = "a?" * 40000


def chained_schema(length):
    links = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def chained_rules(length, start, means):
    rules = (f'r{i}{means} "a" r{i + 1}' for i in range(length))
    return "\n".join([f"{start}{means} r0", *rules, f'r{length}{means} "b"'])


def reply(engine, **fields):
    return engine.chat.completions.create(messages=ASK, seed=0, **fields).choices[0].message.content


def test_a_reply_ends_although_its_check_is_late(engine, monkeypatch):
    check, poll, delays = grammar.Constraint.check, grammar.Constraint.poll, []

    def slow_check(self, pending):
        delays.extend([None] * 3)
        check(self, pending)

    monkeypatch.setattr(grammar.Constraint, "check", slow_check)
    monkeypatch.setattr(grammar.Constraint, "poll", lambda c: delays.pop() if delays else poll(c))
    date = {"type": "json_object", "schema": {"type": "string", "format": "date"}}
    assert len(reply(engine, response_format=date, max_tokens=24)) == len('"2000-01-01"')


def matchers():
    """The processes that serve requests, which are forks of those that hold a vocabulary."""
    module, found = "modelbay.engine.decoding.matcher", []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += child.children() if module in child.cmdline() else []
    return found


@pytest.fixture
def tight(monkeypatch):
    """Limits that are reached sooner."""
    monkeypatch.setattr(grammar, "MEMORY", 48 << 20)
    monkeypatch.setattr(grammar, "TOKEN_SECONDS", 0.2)


HOSTILE = {
    "chained definitions": (
        {"response_format": {"type": "json_object", "schema": chained_schema(1500)}},
        "8 MiB of stack",
    ),
    "chained Lark rules": ({"grammar": chained_rules(3000, "start", ":")}, "8 MiB of stack"),
    "nested GBNF": ({"grammar": f'root ::= {"(" * 5000}"a"{")" * 5000}'}, "nested too deeply"),
    "wide regex": ({"regex": WIDE}, "48 MiB of memory"),
    # This one compiles at once, and blows up a few tokens into the reply.
    "wide regex, later": ({"regex": f"[xy]{{5}}({WIDE})*b", "n": 4}, "next token takes over"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_grammar_is_refused_by_the_limit_that_it_reaches(engine, tight, name):
    fields, limit = HOSTILE[name]
    with pytest.raises(modelbay.RequestError, match=limit) as caught:
        reply(engine, max_tokens=20, **fields)
    assert caught.value.param in fields
    assert re.fullmatch("[ab]{3}c", reply(engine, regex="[ab]{3}c"))


def test_compiling_has_a_limit_of_time(engine, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 0.02)
    with pytest.raises(modelbay.RequestError, match=r"compiling it .* 0\.02 s of CPU time"):
        reply(engine, grammar=chained_rules(10000, "root", " ::="))


def test_a_long_chain_within_the_limits_is_served(engine):
    assert reply(engine, grammar=chained_rules(300, "start", ":")) == "a" * 300 + "b"


def test_others_go_on_while_a_grammar_is_at_work_and_its_reply_is_the_same(engine):
    fields = {"regex": "[a-z]{8}-const-[0-9]{8}", "n": 2}
    expected = reply(engine, **fields)
    for process in (stopped := matchers()):
        process.send_signal(signal.SIGSTOP)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            held = pool.submit(reply, engine, **fields)
            while not engine.metrics()["sequences_running"]:
                time.sleep(0.01)
            engine.completions.create(prompt="Hi", max_tokens=30, ignore_eos=True)
            form = {"type": "json_object", "schema": {"enum": ["other", "grammar"]}}
            assert json.loads(reply(engine, response_format=form)) in ("other", "grammar")
            assert not held.done()
        finally:
            for process in stopped:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGCONT)
        assert held.result() == expected


def test_a_reply_is_the_same_if_the_engine_never_waits(tiny_llama, engine, monkeypatch):
    fields = {"regex": "([ab]{2}-const-){12}", "temperature": 0}
    expected = reply(engine, **fields)
    monkeypatch.setattr(grammar, "_PATIENCE_SECONDS", 0)
    options = {"quantization": "q8", "threads": 1, "speculative_mode": "prompt_lookup"}
    with modelbay.Engine(tiny_llama, **options) as guessing:
        assert reply(guessing, **fields) == expected
        assert guessing.metrics()["generated_tokens_total"] == len(expected)


def test_a_killed_process_is_replaced_and_few_are_kept(engine):
    expected = reply(engine, regex="[a-z]{9}")
    for process in matchers():
        process.kill()
    psutil.wait_procs(matchers(), 60)
    assert reply(engine, regex="[a-z]{9}") == expected

    before = set(matchers())
    for number in range(10):
        fields = {"messages": ASK, "regex": f"[a-z]{{{900 + number}}}", "stream": True}
        with engine.chat.completions.create(**fields) as stream:
            next(stream), next(stream)
        reply(engine, regex=f"[a-z]{{{2 + number}}}")
    deadline = time.monotonic() + 60
    while len(set(matchers()) - before) > grammar._IDLE_MATCHERS:
        assert time.monotonic() < deadline
        time.sleep(0.01)
