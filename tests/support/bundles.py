"""What the tests of both hosts share: models, requests, and the Python engine's answers."""

import tiny

import modelbay
from modelbay.testing import write_example

STORY = "Once upon a time, Grüße 世界 😀. " * 4


def write_model(kind, folder):
    if kind == "llama":
        return tiny.write_llama(folder)
    return write_example("modelbay-qwen3-5", folder, "qwen3.5")  # Attention and recurrent blocks.


def package(command, model, folder, *flags, quantization="q0f32"):
    command("package", model, "-o", folder, "-q", quantization, *flags)
    return folder


def ask(*texts, **fields):
    """A greedy request. The user and the assistant take turns."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    usual = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
    return {"messages": messages} | usual | fields


def conversation():
    """A first turn, the same again, a second turn, and an edit of the first."""
    return [ask(STORY), ask(STORY), ask(STORY, "Go on.", "And?"), ask(STORY[:70] + "<|im_end|>")]


def essentials(reply):
    """Of a whole reply as JSON."""
    (choice,) = reply["choices"]
    message = choice["message"]
    return {
        "prompt": reply["usage"]["prompt_tokens"],
        "tokens": choice["token_ids"],
        "content": message.get("content") or "",
        "thinking": message.get("reasoning_content") or "",
        "finish_reason": choice["finish_reason"],
    }


def from_python(model, requests, quantization="q0f32"):
    with modelbay.Engine(model, quantization=quantization) as engine:
        replies = [engine.chat.completions.create(**request) for request in requests]
    return [essentials(reply.model_dump()) for reply in replies]


def tokens_of(replies):
    """Random weights make bytes that are no text."""
    return [(reply["prompt"], reply["tokens"]) for reply in replies]


def streamed_text(chunks, field="content"):
    return "".join(c["delta"].get(field, "") for chunk in chunks for c in chunk["choices"])


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
