"""What ten times the size of each kind of input costs, in CPU time and in memory. Linux only.

    python benchmarks/inputs.py [WORD...]      measures the kinds whose names hold one of the words

It measures reading a request or a reply, with SmolLM2's tokenizer; growth.py measures the model.
Child processes count. Each figure is what the input adds to the smallest input of its kind.
"""

import collections
import contextlib
import io
import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import modelbay
from modelbay.engine.api.pictures import read_picture
from modelbay.plugin import ToolSyntax
from modelbay.server.body import parse_body
from modelbay.text.reply.format import ReplyFormat
from modelbay.text.reply.parser import ReplyParser

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASK = [{"role": "user", "content": "Hi"}]
ROUNDS = 3
chance = random.Random(0)


def word():
    """A new one each time, so that no cache answers."""
    return "".join(chance.choices("abcdefghijklmnop", k=6))


def text(words):
    common = ["the", "model", "reads", "a", "long", "text,", "and", "answers."]
    return " ".join([word(), *chance.choices(common, k=words)])


def schema(fields):
    properties = {word(): {"type": chance.choice(["string", "integer"])} for _ in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def tools(count):
    functions = ({"name": word(), "parameters": schema(2)} for _ in range(count))
    return {"tools": [{"function": each} for each in functions], "tool_choice": "required"}


def rules(count, start, means):
    lines = [f'r{number}{means} "{word()}" | "{word()}" item' for number in range(count)]
    names = " | ".join(f"r{number}" for number in range(count))
    return "\n".join([f"{start}{means} {names}", f'item{means} "a" | "b"', *lines])


def turns(count):
    roles = ("user", "assistant")
    return [{"role": roles[number % 2], "content": text(20)} for number in range(count | 1)]


def request(endpoint, make):
    """With a stream that is never read, the request is checked and prepared but not run."""

    def prepare(engine, size):
        fields = make(size)
        create = engine.chat.completions.create if endpoint == "chat" else engine.completions.create
        fields = ({"messages": ASK} if endpoint == "chat" else {}) | fields
        return lambda: create(stream=True, **fields).close()

    return prepare


def picture(_, kilopixels):
    pixels = np.random.default_rng(0).integers(100, 130, (kilopixels, 1000, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return lambda: read_picture(file.getvalue(), "It", ())


def body(_, count):
    data = json.dumps({"messages": turns(count)}).encode()
    return lambda: parse_body(data)


def tool_call(_, words):
    syntax = ToolSyntax()
    call = json.dumps({"name": "f", "arguments": {"text": text(words)}})
    pieces = re.findall(r"(?s).{1,4}", syntax.start + call + syntax.end)

    def feed():
        parser = ReplyParser(ReplyFormat(calls=syntax), {"f": {}})
        for piece in pieces:
            parser.feed(piece)
        assert parser.called

    return feed


def json_form(fields):
    return {"response_format": {"type": "json_object", "schema": schema(fields)}}


# name: (the usual size, what prepares the work for a size)
KINDS = {
    "words in a message": (
        20_000,
        request("chat", lambda n: {"messages": [ASK[0] | {"content": text(n)}]}),
    ),
    "messages": (500, request("chat", lambda n: {"messages": turns(n)})),
    "token ids": (40_000, request("text", lambda n: {"prompt": [500] * n})),
    "prompts": (400, request("text", lambda n: {"prompt": [text(20) for _ in range(n)]})),
    "tools": (8, request("chat", tools)),
    "fields in a schema": (200, request("chat", json_form)),
    "words in a regex": (
        2000,
        request("chat", lambda n: {"regex": "|".join(word() for _ in range(n))}),
    ),
    "Lark rules": (150, request("chat", lambda n: {"grammar": rules(n, "start", ":")})),
    "GBNF rules": (150, request("chat", lambda n: {"grammar": rules(n, "root", " ::=")})),
    "kilopixels in a JPEG": (2000, picture),
    "messages in a body": (4000, body),
    "words in a streamed tool call": (5000, tool_call),
}


def cpu_seconds():
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            total += int(Path(f"/proc/{child.pid}/schedstat").read_text().split()[0]) / 1e9
    return total


def peak_bytes():
    """Of the processes that run the same module, only the largest counts: they are forks."""
    peaks = collections.Counter()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(OSError, psutil.Error, TypeError):
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
            module = process.cmdline()[-1]
            peaks[module] = max(peaks[module], int(peak) << 10)
    return peaks.total()


def measure(name):
    """Seconds and bytes at the sizes 1, usual and tenfold. The largest is last: peaks only rise."""
    usual, prepare = KINDS[name]
    options = {"quantization": "q8", "threads": 1, "attention_sink_size": 4}
    with modelbay.Engine(MODEL, **options) as engine:
        prepare(engine, 1)()
        results = []
        for size in (1, usual, 10 * usual):
            times, peak = [], 0
            for _ in range(ROUNDS):
                work = prepare(engine, size)
                Path("/proc/self/clear_refs").write_text("5")
                # An idle matcher's process that ends during the work would take its time with it.
                engine._model._grammars._idle.clear()
                time.sleep(0.2)
                began = cpu_seconds()
                work()
                times.append(cpu_seconds() - began)
                peak = max(peak, peak_bytes())
            results.append((min(times), peak))
    return results


def main():
    print("| Input | Size | CPU time, ms | Ratio | Memory, MB |\n|---|---|---|---|---|")
    for name, (usual, _) in KINDS.items():
        if sys.argv[1:] and not any(each in name for each in sys.argv[1:]):
            continue
        done = subprocess.run([sys.executable, __file__, "--one", name], stdout=-1, check=True)
        floor, *results = np.array(json.loads(done.stdout))
        (short, small), (long, large) = np.maximum(results - floor, 0) * (1e3, 1e-6)
        print(
            f"| {name} | {usual:,} to {10 * usual:,} | {short:.1f} to {long:.0f} | "
            f"{long / short:.1f}× | {small:.1f} to {large:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main()
