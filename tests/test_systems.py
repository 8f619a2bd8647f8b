"""What depends on the operating system, through the commands. It runs on all three, and on Wine."""

import json
import re
import time

import psutil
import pytest
import tiny
from served import Served, is_alive, wait_for

import modelbay

pytestmark = pytest.mark.systems
GREEDY = ("--max-tokens", 6, "--temperature", 0, "--device", "cpu")


def succeeds(*arguments, **options):
    done = tiny.cli(*arguments, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_any_number_of_threads_and_a_grammar(tiny_llama):
    scores = []
    for threads in (1, 3):
        with modelbay.Engine(
            tiny_llama, quantization="q8", threads=threads, device="cpu"
        ) as engine:
            scores.append(tiny.prompt_logprobs(engine, tiny.random_ids(100)).tolist())
            time.sleep(0.2)  # The workers fall asleep.
            for pattern in ("[ab]{5}", "é[0-9]{3}"):
                reply = engine.completions.create(prompt="Hi", regex=pattern, max_tokens=9)
                assert re.fullmatch(pattern, reply.choices[0].text)
    assert scores[0] == scores[1]
    with modelbay.Engine(tiny_llama, quantization="q0f32", device="cpu") as engine:
        exact = tiny.prompt_logprobs(engine, tiny.random_ids(100))
    assert scores[0] == pytest.approx(exact.tolist(), abs=0.3)


def test_a_converted_folder_and_a_library_give_the_same_reply(tiny_llama, tmp_path):
    folder, library = tmp_path / "Modèle 模型", tmp_path / "model.tar"
    succeeds("convert", tiny_llama, "-q", "q8", "-o", folder)
    succeeds("compile", folder, "--device", "cpu", "-o", library)
    reply = succeeds("run", tiny_llama, "Hi", "-q", "q8", *GREEDY, input="A text")
    assert succeeds("run", folder, "Hi", "--model-lib", library, *GREEDY, input="A text") == reply
    assert reply.strip() and "?" not in reply


def test_a_batch_goes_on_after_a_cut_line(tiny_llama, tmp_path):
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    body = {"prompt": "Hi", "max_tokens": 3, "temperature": 0}
    lines = [{"custom_id": f"n{n}", "url": "/v1/completions", "body": body} for n in range(3)]
    requests.write_text("".join(json.dumps(each) + "\n" for each in lines))
    command = ["batch", tiny_llama, requests, "-o", results, "-q", "q8", "--device", "cpu"]
    succeeds(*command)
    results.write_bytes(results.read_bytes()[:-20])
    succeeds(*command)
    answered = [json.loads(line)["custom_id"] for line in results.read_bytes().splitlines()]
    assert answered == ["n0", "n1", "n2"]


def test_a_server_answers_and_leaves_no_process_when_it_is_killed(tiny_llama):
    flags = ["-q", "q8", "--device", "cpu"]
    with Served(tiny_llama, *flags) as server:
        with server.connection(
            "/v1/completions", prompt="Hi", max_tokens=3, ignore_eos=True
        ) as sent:
            assert json.load(sent.getresponse())["usage"]["completion_tokens"] == 3
        second = tiny.cli("serve", tiny_llama, *flags, "--port", server.url.rpartition(":")[2])
        assert second.returncode == 1 and "Cannot listen on port" in second.stderr
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert children
        server.process.kill()
        wait_for(lambda: not any(map(is_alive, children)))
