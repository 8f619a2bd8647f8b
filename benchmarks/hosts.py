"""libmodelbay's C and Rust examples beside the Python engine: the same request, in turn.

Give the programs' paths; docs/shipping.md says how to build them. All are timed by when their
chunks arrive, and each reply must be the Python engine's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time

import modelbay

QUESTION = "Tell a story about a fox who opens a bakery."
FILLER = "The town had a river, a mill, a school and a market. "


def requests():
    """A warm-up, then a long prompt with a short reply, then the other way round."""
    usual = {"temperature": 0, "ignore_eos": True, "stream": True}
    for text, tokens in (("Hi", 16), (FILLER * 35 + QUESTION, 1), (QUESTION, 200)):
        yield {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, **usual}


def measure(choices):
    """The replies, seconds for the long prompt, and tokens a second of the long reply."""
    texts, firsts, ends = [""], {}, []
    for content, finished in choices:
        texts[-1] += content or ""
        if content:
            firsts.setdefault(len(ends), time.perf_counter())
        if finished:
            ends.append(time.perf_counter())
            texts.append("")
    return texts, ends[1] - ends[0], 199 / (ends[2] - firsts[2])


def from_python(engine):
    for request in requests():
        for chunk in engine.chat.completions.create(**request):
            yield from ((each.delta.content, each.finish_reason) for each in chunk.choices)


def from_program(program, bundle):
    command = [program, bundle, *map(json.dumps, requests())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={}) as running:
        for line in running.stdout:
            (choice,) = json.loads(line)["choices"]
            yield choice["delta"].get("content"), choice["finish_reason"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-q", "--quantization", default="q8")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    options = {"quantization": flags.quantization, "prefix_cache_mode": "disable"}
    with tempfile.TemporaryDirectory() as folder, modelbay.Engine(flags.model, **options) as engine:
        package = ["package", flags.model, "-q", flags.quantization, "-o", f"{folder}/bundle"]
        subprocess.run([sys.executable, "-m", "modelbay", *package], check=True)
        runs = {name: [] for name in ("Python", *flags.programs)}
        for _ in range(flags.rounds):
            runs["Python"].append(measure(from_python(engine)))
            for program in flags.programs:
                runs[program].append(measure(from_program(program, f"{folder}/bundle")))
                assert runs[program][-1][0] == runs["Python"][-1][0]
    print("| Host | Long prompt, s | Tokens a second |\n|---|---|---|")
    for name, each in runs.items():
        _, prompts, replies = zip(*each, strict=True)
        print(f"| {name} | {statistics.median(prompts):.3f} | {statistics.median(replies):.1f} |")


if __name__ == "__main__":
    main()
