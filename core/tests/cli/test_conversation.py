"""What `run` and `chat` send to the model."""

import json
import os
import sys
import threading

import pytest
import tiny
from click.testing import CliRunner

import modelbay
from modelbay.cli import main, piped
from modelbay.cli.conversation import ChatSession
from modelbay.system import native


def test_a_piped_document_comes_before_the_question(engine, tiny_llama):
    arguments = ["run", str(tiny_llama), "Where?", "-q", "q8", "--max-tokens", "8", "--json"]
    reply = json.loads(CliRunner().invoke(main, arguments, input="In Oslo.\n").stdout)
    messages = [{"role": "user", "content": "In Oslo.\n\nWhere?"}]
    expected = engine.chat.completions.create(messages=messages, max_tokens=8)
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens
    assert reply["choices"] == expected.model_dump()["choices"]


def test_a_slow_pipeline_is_waited_for(monkeypatch):
    reading, writing = os.pipe()

    def write_late(notice):
        assert "Waiting for standard input" in notice
        threading.Thread(target=lambda: (os.write(writing, b"late"), os.close(writing))).start()

    with open(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(piped, "_PATIENCE_SECONDS", 0)
        monkeypatch.setattr(piped, "notice", write_late)
        assert not native.held_open_by_caller(reading)
        assert piped.read_document() == "late"


@pytest.mark.skipif(sys.platform != "linux", reason="It takes /proc to tell.")
def test_an_input_that_the_caller_only_left_open_is_not(engine, tiny_llama):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"):
        done = tiny.cli(
            "run", tiny_llama, "Hi", "-q", "q8", "--max-tokens", 1, input=None, stdin=stdin
        )
    assert (done.returncode, "Nothing came on standard input" in done.stderr) == (0, True)


def test_a_long_chat_forgets_whole_turns_and_says_so(tiny_llama, capsys, monkeypatch):
    with modelbay.Engine(tiny_llama, quantization="q8", context_window_size=400) as engine:
        sent, create = [], engine.chat.completions.create
        monkeypatch.setattr(
            engine.chat.completions, "create", lambda **f: sent.append(f["messages"]) or create(**f)
        )
        conversation = ChatSession(engine, "Be brief.", {"max_tokens": 4, "ignore_eos": True})
        for number in range(30):
            conversation.handle(f"Question {number}")
            assert conversation._turns[-2]["content"][0]["text"] == f"Question {number}"
            assert len(conversation._turns) >= min(4, 2 * number + 2)
        for roles in ([message["role"] for message in messages] for messages in sent):
            assert roles == ["system", *["user", "assistant"] * (len(roles) // 2 - 1), "user"]
        notices = capsys.readouterr().err
        assert "Error" not in notices and "turns are forgotten. The system message" in notices
        assert notices.count("cut off: max_tokens is 4") == 30

        before = list(conversation._turns)
        conversation.handle("x" * 500)
        assert ("Error" in capsys.readouterr().err, conversation._turns) == (True, before)
        conversation.handle("/set max_tokens=")
        conversation.handle("Go on")
        assert "cut off: the context is full" in capsys.readouterr().err
