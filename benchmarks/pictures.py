"""The first token after a photo, beside transformers in float32; and what other streams notice.

Both sides get the photo's file and give a token, on the same threads. Each round has another
photo, so no cache helps. transformers' own default here is bfloat16, which `--dtype` can try.
"""

import argparse
import io
import itertools
import statistics
import threading
import time

import numpy as np
import torch
import transformers
from PIL import Image

import modelbay
from modelbay.target import usable_cores

QUESTION = "Describe this"


def photo(seed, size):
    """Soft blobs of colour. The time does not depend on what it shows."""
    small = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(small).resize(size, Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def chat(picture, question=QUESTION):
    content = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def on_transformers(name, dtype):
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).eval()

    def first_token(data):
        text = processor.apply_chat_template(chat(None), add_generation_prompt=True)
        given = processor(text=text, images=[Image.open(io.BytesIO(data))], return_tensors="pt")
        model.generate(**given.to(model.dtype), max_new_tokens=1, do_sample=False)

    return first_token


def seconds(work, *arguments):
    time.sleep(0.3)  # Lets the other side's threads go to sleep.
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def gaps_beside(engine, work):
    """Between the tokens of a stream, for as long as `work` runs."""
    (thread := threading.Thread(target=work)).start()
    with engine.completions.create(
        prompt="Once", stream=True, ignore_eos=True, return_token_ids=True
    ) as stream:
        times = [
            time.perf_counter() for _ in itertools.takewhile(lambda _: thread.is_alive(), stream)
        ]
    thread.join()
    gaps = np.diff(times) * 1e3
    return f"median {np.median(gaps):.0f} ms, longest {gaps.max():.0f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 683))
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    photos = (photo(seed, tuple(arguments.size)) for seed in itertools.count())
    peer = on_transformers(arguments.model, arguments.dtype)
    with modelbay.Engine(arguments.model, device="cpu") as engine:

        def first_token(data, question=QUESTION):
            engine.chat.completions.create(messages=chat(data, question), max_tokens=1)

        rounds = []
        for data in itertools.islice(photos, arguments.rounds):
            rounds.append([seconds(side, data) for side in (first_token, peer)])
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"first token: modelbay {ours:.1f} s, transformers {theirs:.1f} s; x{theirs / ours:.2f}"
        )
        again = [{"role": "system", "content": "Be brief."}, *chat(data)]
        took = seconds(lambda: engine.chat.completions.create(messages=again, max_tokens=1))
        print(f"the same photo in another chat: {took:.1f} s")
        print("a stream alone:", gaps_beside(engine, lambda: time.sleep(2)))
        print("beside a photo:", gaps_beside(engine, lambda: first_token(next(photos))))


if __name__ == "__main__":
    main()
