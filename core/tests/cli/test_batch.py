"""`modelbay batch`."""

import json
import random
import signal
import subprocess
import sys

import pytest
import tiny
from click.testing import CliRunner
from served import wait_for

from modelbay.batch import line_file
from modelbay.cli import main
from modelbay.engine.api import in_flight

GREEDY = ("-q", "q8", "--temperature", "0", "--max-tokens", "6")


def request(custom_id, url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def user(text):
    return [{"role": "user", "content": text}]


def content(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


@pytest.fixture
def expected(engine):
    def reply(text, max_tokens=6):
        whole = engine.chat.completions.create(
            messages=user(text), temperature=0, max_tokens=max_tokens
        )
        return whole.choices[0].message.content

    return reply


@pytest.fixture
def batch(tiny_llama, tmp_path):
    class Batch:
        out = tmp_path / "out.jsonl"

        def __call__(self, data, *flags, name="in.jsonl"):
            (tmp_path / name).write_bytes(data if type(data) is bytes else "\n".join(data).encode())
            arguments = ["batch", tiny_llama, tmp_path / name, "-o", self.out, *GREEDY, *flags]
            return CliRunner().invoke(main, list(map(str, arguments)))

        @property
        def results(self):
            return [json.loads(line) for line in self.out.read_text().splitlines()]

    return Batch()


def test_each_line_gets_its_reply_or_its_own_error_in_order(batch, engine, expected, tiny_llama):
    done = batch(
        [
            request("long", model="gpt-4o-mini", messages=user("a"), max_tokens=30, stream=True),
            request("text", "/v1/completions", prompt="b", max_tokens=2),
            request("vector", "/v1/embeddings", input="c"),
            "",
            '{"prompt": "d", "custom_id": 7}',
            json.dumps({"messages": user("e")}),
            '"f"',
            request("cut")[:-9],
            "not JSON",
            request("long", messages=user("again")),
            request("url", "/v1/images/generations"),
            request("field", messages=user("a"), temperature=-1),
            request("model", model="org/other", messages=user("a")),
            "[" * 100_000,
        ]
    )
    assert (done.exit_code, done.stdout) == (0, "")
    assert "6 of 13 lines are answered" in done.stderr
    long, text, vector, *short = batch.results[:6]
    assert (long["custom_id"], long["error"], long["response"]["status_code"]) == (
        "long",
        None,
        200,
    )
    assert content(long) == expected("a", 30)
    assert long["response"]["body"]["model"] == tiny_llama.name
    assert text["response"]["body"]["usage"]["completion_tokens"] == 2
    embedding = engine.embeddings.create(input="c").data[0].embedding
    assert vector["response"]["body"]["data"][0]["embedding"] == embedding
    assert [result["custom_id"] for result in short] == ["7", "line-6", "line-7"]
    assert list(map(content, short)) == list(map(expected, "def"))
    words = ["Line 8: .*JSON", "Line 9", "Line 1 has this", "url must", "temperature", "org/other"]
    for result, word in zip(batch.results[6:], [*words, "nested"], strict=True):
        assert all(part in result["error"]["message"] for part in word.split(".*"))
    assert [r["response"]["status_code"] for r in batch.results[10:12]] == [400, 404]
    assert len({result["id"] for result in batch.results}) == 13
    assert str(tiny_llama) not in batch.out.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_prompts_as_people_save_them(batch, expected, encoding):
    prompts = ["Hello", "Héllo", "{x} and [y]", '"quoted"']
    done = batch("\r\n".join([*prompts, " ", ""]).encode(encoding), name="in.txt")
    results = batch.results
    if encoding == "cp1252":
        assert "Line 2: It is not UTF-8" in results.pop(1)["error"]["message"]
        del prompts[1]
    assert (done.exit_code, list(map(content, results))) == (0, list(map(expected, prompts)))


def test_it_goes_on_from_wherever_the_output_was_cut(batch):
    prompts = [f"prompt {n}" for n in range(8)]
    batch(prompts)
    whole, replies = batch.out.read_bytes().splitlines(True), list(map(content, batch.results))
    chance = random.Random(0)
    for cut in (0, 5, len(whole[0]) - 1, *chance.sample(range(len(b"".join(whole))), 3)):
        left = b"".join(chance.sample(whole, len(whole)) if cut > len(whole[0]) else whole)[:cut]
        batch.out.write_bytes(left)
        assert batch(prompts).exit_code == 0
        assert list(map(content, batch.results)) == replies
        # Each reply has a random id, so one that is there again was not computed again.
        kept = [line for line in whole if line.strip() in left]
        assert [line for line in whole if line in batch.out.read_bytes()] == kept


def test_after_a_kill_and_beside_a_second_run(batch, tiny_llama, tmp_path):
    slow = {"messages": user("a"), "max_tokens": 900, "ignore_eos": True}
    requests = [request("quick", messages=user("a")), *(request(n, **slow) for n in range(3))]
    (tmp_path / "in.jsonl").write_text("\n".join(requests))
    command = ["batch", tiny_llama, tmp_path / "in.jsonl", "-o", batch.out, *GREEDY]
    with subprocess.Popen([sys.executable, "-m", "modelbay", *command]) as first:
        try:
            wait_for(lambda: batch.out.exists() and batch.out.read_text().endswith("\n"), 600)
            first.send_signal(signal.SIGSTOP)
            assert "Another batch is writing" in batch(requests).stderr
        finally:
            first.kill()
    before = batch.results
    assert f"{len(before)} of 4 lines were answered earlier" in batch(requests).stderr
    assert [result["custom_id"] for result in batch.results] == ["quick", "0", "1", "2"]
    assert all(result in batch.results for result in before)


def test_a_corrected_line_is_answered_and_no_reply_is_ever_dropped(batch, tmp_path):
    good, bad = request("a", messages=user("a")), request("b", messages=[])
    batch([good, bad])
    first = batch.results[0]
    mended = [request("b", messages=user("b")), good]
    assert batch(mended).exit_code == 0
    assert (batch.results[0]["error"], batch.results[1]) == (None, first)
    before = batch.out.read_bytes()
    for requests, flags, words in [
        ([good], (), "no longer has"),
        (mended, ("--seed", 1), "other flags"),
        (mended, ("--overwrite", "-q", "q7"), "no quantization"),
        ([" "], ("--overwrite",), "empty"),
        (mended, ("-o", tmp_path / "in.jsonl", "--overwrite"), "would replace the requests"),
        (mended, ("-o", tmp_path), "not a regular file"),
        (mended, ("-o", tmp_path / "no" / "out"), "Cannot write"),
    ]:
        done = batch(requests, *flags)
        assert (done.exit_code > 0, batch.out.read_bytes()) == (True, before)
        assert words in done.stderr
    batch.out.write_text("my notes")
    assert "no result of a batch" in batch([good]).stderr
    assert batch.out.read_text() == "my notes"
    assert (batch([good], "--overwrite").exit_code, len(batch.results)) == (0, 1)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_limits(batch, monkeypatch):
    monkeypatch.setattr(in_flight, "MAX_SEQUENCES", 2)
    monkeypatch.setattr(line_file, "_LONGEST", 20)
    assert batch([*"abc", "x" * 50, *"def"]).exit_code == 0
    assert [bool(result["error"]) for result in batch.results] == [n == 3 for n in range(7)]
    monkeypatch.setattr(line_file, "MAX_LINES", 2)
    assert "over 2 lines" in batch(list("abc")).stderr


def test_prompts_from_a_pipe_and_a_batch_in_which_nothing_succeeds(tiny_llama, batch, expected):
    done = tiny.cli("batch", tiny_llama, "-", "-o", batch.out, *GREEDY, input="a\nb\n")
    assert (done.returncode, list(map(content, batch.results))) == (0, list(map(expected, "ab")))
    assert batch(['{"question": "a"}'], "--overwrite").exit_code == 1
    assert "or a prompt" in batch.results[0]["error"]["message"]
