"""Phi-3-vision's CLIP tower at real size, in q8, beside PyTorch's in float32 on the same threads.

Both run the 23 layers that give the features. modelbay's time also holds the projection to the
language model, which PyTorch's does not.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from modelbay.pipeline.prepare import prepare
from modelbay.pipeline.source import Source
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Capacity
from modelbay.runtime.threads import ThreadPool
from modelbay.target import usable_cores

CONFIG = {
    "model_type": "phi3_v",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_hidden_layers": 1,
    "vocab_size": 64,
    "img_processor": {"image_dim_out": 1024},
    "embd_layer": {
        "use_hd_transform": True,
        "with_learnable_separator": True,
        "hd_transform_order": "sub_glb",
        "projection_cls": "mlp",
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--crops", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, threads = parser.parse_args(), usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        model = prepare(Source.open(folder), "q8", "cpu", threads, random=True)
    runner = LocalRunner(
        model.library.manifest, model.library.folder, model.weights, 64, Capacity([1])
    )
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    clip = transformers.CLIPVisionConfig(
        num_hidden_layers=23, image_size=336, patch_size=14, **sizes
    )
    peer = transformers.CLIPVisionModel(clip).eval()
    torch.set_num_threads(threads)
    pixels = np.random.default_rng(0).standard_normal((arguments.crops, 3, 336, 336), np.float32)
    arrays = {"pixels": pixels, "order": np.arange(144 * arguments.crops)}

    def seconds(run):
        time.sleep(0.3)  # Lets the other side's threads go to sleep.
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) / arguments.crops

    pool = ThreadPool(threads)
    with pool.attached(), torch.inference_mode():
        runs = (lambda: runner.embed_picture(arrays), lambda: peer(torch.from_numpy(pixels)))
        rounds = [[seconds(run) for run in runs] for _ in range(arguments.rounds + 1)][1:]
    pool.close()
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"seconds a crop: modelbay {ours:.2f}, PyTorch {theirs:.2f}; x{theirs / ours:.2f}")


if __name__ == "__main__":
    main()
