"""What the engine's features gain, each against the same engine without it, in turn."""

import argparse
import contextlib
import random
import statistics
import subprocess
import sys
import time

import modelbay

PASSAGE = (
    "The lighthouse keeper kept a ledger of every ship that passed the point. In the spring of "
    "his last year he recorded three hundred and twelve vessels, among them a whaler with no "
    "name, two coal barges lashed together, and a yacht that anchored for a week beneath the "
    "cliff. He never learned who was aboard, although he rowed out twice with eggs and milk."
)
KEYS = {
    "full_name_of_the_customer": "string",
    "number_of_items_in_the_order": "integer",
    "is_delivery_address_the_same_as_billing_address": "boolean",
    "has_agreed_to_the_terms_and_conditions": "boolean",
    "name_of_the_destination_city": "string",
}
ORDER = (
    "Ann Lee ordered 3 items, sent to her own address in Oslo, and agreed to the terms. As JSON:"
)


def ask(engine, text, **fields):
    messages = [{"role": "user", "content": text}]
    return engine.chat.completions.create(messages=messages, temperature=0, **fields)


def prefix_cache(engine):
    prefix = [random.randrange(100, 40000) for _ in range(2000)]
    replies = (
        engine.completions.create(prompt=[*prefix, *[end] * 16], max_tokens=1) for end in (7, 8)
    )
    cold, warm = (reply.usage.extra["ttft_s"] for reply in replies)
    return cold / warm


def jump_forward(engine):
    properties = {key: {"type": kind} for key, kind in KEYS.items()}
    schema = {"properties": properties, "required": list(KEYS), "additionalProperties": False}
    form = {"type": "json_object", "schema": schema | {"type": "object"}}
    return gain(
        *(ask(engine, ORDER, response_format=form, jump_forward=on) for on in (False, True))
    )


def prompt_lookup(engine, looking):
    text = f"Repeat this text exactly, word for word:\n\n{PASSAGE}"
    return gain(*(ask(each, text, max_tokens=200) for each in (engine, looking)))


def gain(plain, faster):
    assert plain.choices[0].message == faster.choices[0].message
    return plain.usage.extra["end_to_end_latency_s"] / faster.usage.extra["end_to_end_latency_s"]


def beside_a_busy_process(engine):
    def speed():
        reply = engine.completions.create(
            prompt="Once", max_tokens=128, temperature=0, ignore_eos=True
        )
        return reply.usage.extra["decode_tokens_per_s"]

    alone = speed()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            time.sleep(0.2)
            return speed() / alone
        finally:
            neighbour.kill()


def idle_share_of_a_core():
    start = time.process_time()
    time.sleep(2)
    return (time.process_time() - start) / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:

        def start(**options):
            return stack.enter_context(
                modelbay.Engine(arguments.model, quantization="q4", **options)
            )

        # Without a prefix cache, so that every round pays for its prompt.
        engine = start(prefix_cache_mode="disable")
        looking, caching = (
            start(prefix_cache_mode="disable", speculative_mode="prompt_lookup"),
            start(),
        )
        jump_forward(engine)
        for name, measure in {
            "first token after a cached prefix": lambda: prefix_cache(caching),
            "jump-forward": lambda: jump_forward(engine),
            "prompt lookup": lambda: prompt_lookup(engine, looking),
            "decoding beside a busy process": lambda: beside_a_busy_process(engine),
        }.items():
            ratios = [measure() for _ in range(arguments.rounds)]
            print(f"{name}: x{statistics.median(ratios):.2f}", flush=True)
        print(f"three idle engines: {idle_share_of_a_core():.2%} of a core")


if __name__ == "__main__":
    main()
