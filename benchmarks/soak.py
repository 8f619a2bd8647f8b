"""Mixed requests to a tiny model on loopback, with bad ones, disconnects and a killed worker.

It passes if each request gets its reply or a clear error, memory stays flat, and every KV page
comes back.
"""

import argparse
import collections
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import tiny
from served import Served, wait_for

CLIENTS = 12
GROWTH_LIMIT_MB = 16
# So few pages make the clients preempt one another.
FLAGS = ("-q", "q8", "--overrides", "max_num_sequence=8;max_total_seq_length=512")
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}


class RefusedError(Exception):
    """The server's answer was an error in OpenAI's shape."""

    def __init__(self, status: int, error: dict[str, Any]) -> None:
        assert error["message"] and "bug" not in error["message"], error
        self.status, self.code = status, error["code"]


class Traffic:
    """Each kind of request checks its own reply."""

    def __init__(self, server: Served) -> None:
        self._server = server
        self._chats = [[{"role": "user", "content": "ab" * 7 * size}] for size in range(1, 9)]
        self._greedy = {"temperature": 0, "max_tokens": 40}
        self._expected = [self._text(messages=chat, **self._greedy) for chat in self._chats]
        self._kinds: dict[Callable[[random.Random], None], int] = {
            self.chat: 4, self.stream: 4, self.batch: 2, self.schema: 1, self.tool: 1,
            self.embedding: 1, self.tokens: 1, self.bad: 3, self.disconnect: 3,
        }  # fmt: skip

    def send(self, seed: int) -> str:
        """One request; returns how it went."""
        dice = random.Random(seed)
        (kind,) = dice.choices(list(self._kinds), list(self._kinds.values()))
        try:
            kind(dice)
        except RefusedError as refusal:
            assert refusal.code in ("worker_lost", "model_unavailable"), refusal.args
            wait_for(lambda: self._server.metric("worker_up"))
            return refusal.code
        return kind.__name__

    def chat(self, dice: random.Random) -> None:
        which = dice.randrange(len(self._chats))
        assert self._text(messages=self._chats[which], **self._greedy) == self._expected[which]

    def stream(self, dice: random.Random) -> None:
        which = dice.randrange(len(self._chats))
        chunks = self._post(CHAT, messages=self._chats[which], stream=True, **self._greedy)
        text = "".join(chunk["choices"][0]["delta"]["content"] or "" for chunk in chunks)
        assert text == self._expected[which]

    def batch(self, dice: random.Random) -> None:
        prompts = [tiny.random_ids(dice.randint(1, 200), dice.getrandbits(32)) for _ in range(2)]
        reply = self._post(
            TEXT, prompt=prompts, n=2, max_tokens=12, echo=True, logprobs=1, ignore_eos=True
        )
        assert reply["usage"]["completion_tokens"] == 48

    def schema(self, dice: random.Random) -> None:
        form = {"type": "json_schema", "json_schema": {"name": "switch", "schema": SCHEMA}}
        text = self._text(messages=dice.choice(self._chats), response_format=form)
        assert json.loads(text)["on"] in (True, False)

    def tool(self, dice: random.Random) -> None:
        tools = [{"type": "function", "function": {"name": "switch", "parameters": SCHEMA}}]
        forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        reply = self._post(CHAT, messages=self._chats[0], **forced)
        assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "switch"

    def embedding(self, dice: random.Random) -> None:
        (item,) = self._post("/v1/embeddings", input="e" * dice.randint(1, 300))["data"]
        assert abs(sum(value**2 for value in item["embedding"]) - 1) < 1e-3

    def tokens(self, dice: random.Random) -> None:
        text = str(dice.random())
        assert self._post("/tokenize", prompt=text)["tokens"] == list(text.encode())

    def bad(self, dice: random.Random) -> None:
        faults: list[dict[str, Any]] = [
            {"prompt": "a" * 600}, {"prompt": [999]}, {"prompt": None}, {"n": 1000},
            {"top_p": "high"}, {"unheard_of": 1}, {"seed": float("nan")}, {"regex": "("},
            {"metadata": json.loads("[" * 100 + "]" * 100)},
        ]  # fmt: skip
        try:
            self._post(TEXT, **{"prompt": "a", "stream": dice.random() < 0.5} | dice.choice(faults))
        except RefusedError as refusal:
            if refusal.status == 400:
                return
            raise
        raise AssertionError("a bad request was accepted")

    def disconnect(self, dice: random.Random) -> None:
        request = {"prompt": "a", "n": 2, "ignore_eos": True, "stream": dice.random() < 0.5}
        with self._server.connection(TEXT, **request):
            time.sleep(dice.random() / 20)

    def _text(self, **request: Any) -> str:
        return self._post(CHAT, **request)["choices"][0]["message"]["content"]

    def _post(self, path: str, **request: Any) -> Any:
        with self._server.connection(path, **request) as connection:
            response = connection.getresponse()
            body = response.read()
        if response.status != 200:
            raise RefusedError(response.status, json.loads(body)["error"])
        if not request.get("stream"):
            return json.loads(body)
        *events, last = (event.removeprefix(b"data: ") for event in body.strip().split(b"\n\n"))
        if last != b"[DONE]":
            raise RefusedError(200, json.loads(last)["error"])
        return [json.loads(event) for event in events]


def memory_mb(server: Served) -> dict[str, float]:
    server.wait_until_idle()  # Which includes that no KV page is in use.
    processes = {"front": psutil.Process(server.process.pid), "worker": server.worker()}
    return {name: round(p.memory_info().rss / 1e6, 1) for name, p in processes.items()}


def soak(server: Served, count: int) -> dict[str, Any]:
    """The worker is killed early, so that its successor's memory can be followed for long."""
    traffic, kill_at, warm_at = Traffic(server), count // 10, count * 3 // 10

    def send(number: int) -> str:
        if number == kill_at:
            server.worker().kill()
        return traffic.send(number)

    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = collections.Counter(pool.map(send, range(warm_at)))
        warm = memory_mb(server)
        outcomes.update(pool.map(send, range(warm_at, count)))
    final = memory_mb(server)
    return {
        "outcomes": dict(outcomes.most_common()),
        "memory_mb": {name: [warm[name], final[name]] for name in warm},
        **{
            name: server.metric(name)
            for name in ("worker_restarts_total", "preemptions_total", "kv_pages_in_use")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    count = parser.parse_args().requests
    with (
        tempfile.TemporaryDirectory() as folder,
        Served(tiny.write_llama(folder), *FLAGS) as server,
    ):
        report = soak(server, count)
        assert "Traceback" not in server.log, server.log
    print(json.dumps(report, indent=2))
    assert report["worker_restarts_total"] == 1
    for name, (warm, final) in report["memory_mb"].items():
        assert final - warm < GROWTH_LIMIT_MB, f"the {name}'s memory grew"


if __name__ == "__main__":
    main()
