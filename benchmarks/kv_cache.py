"""What the int8 KV cache adds to the perplexity of one long text.

python benchmarks/kv_cache.py --text FILE
"""

import argparse
from pathlib import Path

import numpy as np

import modelbay


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("-q", "--quantization", default="q4")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=8000)
    given = parser.parse_args()
    ids = modelbay.load_tokenizer(given.model).encode(given.text.read_text())[: given.tokens]
    options, losses = {"quantization": given.quantization, "device": "cpu"}, {}
    for dtype in ("float16", "int8"):
        with modelbay.Engine(given.model, kv_cache_dtype=dtype, **options) as engine:
            reply = engine.completions.create(prompt=ids, max_tokens=0, echo=True, logprobs=0)
        losses[dtype] = -np.mean(reply.choices[0].logprobs.token_logprobs[1:])
        print(f"{dtype}: perplexity {np.exp(losses[dtype]):.4f} over {len(ids)} tokens", flush=True)
    print(f"int8 / float16: {np.exp(losses['int8'] - losses['float16']):.4f}")


if __name__ == "__main__":
    main()
