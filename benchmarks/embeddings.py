"""Embeddings of 1,000 sentences, beside sentence-transformers on PyTorch and ONNX Runtime.

It needs `pip install sentence-transformers onnxruntime onnx onnxscript`. Each side gets the texts
and gives vectors, so tokenizing and pooling count. The sides take turns on the same threads, and
each one's best round stands. ONNX Runtime runs the model in four forms, with its fused attention.
"""

import argparse
import logging
import pydoc_data.topics
import random
import re
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer

import modelbay
from modelbay.target import usable_cores

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2")
LEAST_COSINE, BATCH = 0.999, 32


def sentences(count):
    """From Python's own manual: of 3 to 80 words, in no order."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = {s for s in re.split(r"(?<=[.?!]) ", text) if 3 <= len(s.split()) <= 80}
    return random.Random(0).sample(sorted(s for s in found if not re.search(r"\W{6}", s)), count)


class States(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def onnx_forms(name, folder):
    """The files, by the name of each form."""
    model = SentenceTransformer(name, device="cpu", model_kwargs={"attn_implementation": "eager"})
    given = model.tokenizer(["a text", "and another text"], padding=True, return_tensors="pt")
    names, config = ["input_ids", "attention_mask"], model[0].auto_model.config
    files = {n: Path(folder, f"{n}.onnx") for n in ("float32", "fused", "int8", "int8 in blocks")}
    torch.onnx.export(
        States(model[0].auto_model).eval(),
        tuple(given[each] for each in names),
        files["float32"],
        input_names=names,
        output_names=["states"],
        dynamic_axes={each: {0: "texts", 1: "tokens"} for each in (*names, "states")},
        dynamo=False,
    )
    sizes = {"num_heads": config.num_attention_heads, "hidden_size": config.hidden_size}
    optimize_model(str(files["float32"]), "bert", **sizes).save_model_to_file(str(files["fused"]))
    quantize_dynamic(
        files["fused"],
        files["int8"],
        per_channel=True,
        reduce_range=True,
        weight_type=QuantType.QInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    blocks = MatMulNBitsQuantizer(
        onnx.load(files["fused"]), bits=8, block_size=128, is_symmetric=True, accuracy_level=4
    )
    blocks.process()
    blocks.model.save_model_to_file(str(files["int8 in blocks"]))
    return files


def on_onnx_runtime(file, tokenizer, threads):
    """As sentence-transformers does it: batches of texts that are sorted by length."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)

    def embed(texts):
        order, means = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), BATCH):
            batch = [texts[n] for n in order[start : start + BATCH]]
            given = tokenizer(batch, padding=True, truncation=True, return_tensors="np")
            mask = given["attention_mask"]
            (states,) = session.run(None, {"input_ids": given["input_ids"], "attention_mask": mask})
            means.append(np.einsum("bt,btd->bd", mask.astype(np.float32), states))
        return np.concatenate(means)[np.argsort(order)]

    return embed


def unit(vectors):
    return (vectors := np.asarray(vectors)) / np.linalg.norm(vectors, axis=1, keepdims=True)


def race(name, texts, rounds, quantization):
    torch.set_num_threads(threads := usable_cores())
    peer = SentenceTransformer(name, device="cpu")
    with (
        tempfile.TemporaryDirectory() as folder,
        modelbay.Engine(name, quantization=quantization, device="cpu") as engine,
    ):
        sides = {
            "modelbay": lambda x: [e.embedding for e in engine.embeddings.create(input=x).data],
            "PyTorch": lambda x: peer.encode(x, batch_size=BATCH, show_progress_bar=False),
        }
        for form, file in onnx_forms(name, folder).items():
            sides[f"ONNX Runtime, {form}"] = on_onnx_runtime(file, peer.tokenizer, threads)
        seconds, vectors = dict.fromkeys(sides, np.inf), {}
        for _ in range(rounds):
            for side, embed in sides.items():
                embed(texts[:BATCH])
                time.sleep(0.3)  # Lets the other side's threads go to sleep.
                start = time.perf_counter()
                vectors[side] = embed(texts)
                seconds[side] = min(seconds[side], time.perf_counter() - start)
    print(f"{name}\n  {'':30} texts/s  least cosine  modelbay's speed")
    for side in sides:
        cosine = (unit(vectors[side]) * unit(vectors["PyTorch"])).sum(1).min()
        print(
            f"  {side:30} {len(texts) / seconds[side]:7.1f}  {cosine:12.5f}",
            f" x{seconds[side] / seconds['modelbay']:.2f}",
            "" if cosine > LEAST_COSINE else "(too far from the floats)",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("-q", "--quantization")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for name in arguments.models:
        race(name, sentences(1000), arguments.rounds, arguments.quantization)


if __name__ == "__main__":
    main()
