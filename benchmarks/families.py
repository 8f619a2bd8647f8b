"""Convert and run each family's smallest published shape, with random weights in its own layout.

    python benchmarks/families.py [SHAPE...]

It gives the conversion's peak of anonymous memory, and the bytes a second at which decoding reads
its active weights beside Llama-3.2-3B's shape.
It needs torch, and up to 42 GB in a temporary folder.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from shapes import LLAMA, gigabytes_a_second, shape, start

import modelbay
from modelbay.checkpoint.folder import Folder
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.testing import reference, seeded

SHAPES = {
    "Gemma-4-E2B": shape(
        "gemma4_text", 1536, 6144, 35, 8, 1, 262144, num_kv_shared_layers=20,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7, use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "gpt-oss-20b": shape(
        "gpt_oss", 2880, 2880, 24, 64, 8, 201088, num_local_experts=32, dtype="bfloat16",
        quantization_config={"quant_method": "mxfp4"},
    ),
    "DeepSeek-V2-Lite": shape(
        "deepseek_v2", 2048, 10944, 27, 16, 16, 102400, q_lora_rank=None, first_k_dense_replace=1,
        moe_intermediate_size=1408, num_experts_per_tok=6,
    ),
    "GLM-4-9B-0414": shape("glm4", 4096, 13696, 40, 32, 2, 151552),
    "Nemotron-H-4B": shape(
        "nemotron_h", 3072, 12288, 52, 32, 8, 131072, mamba_num_heads=112,
        hybrid_override_pattern="M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
    ),
    "Mamba-130M": {
        "model_type": "mamba", "hidden_size": 768, "num_hidden_layers": 24, "vocab_size": 50280,
    },
    "Granite-4.0-H-350M": shape(
        "granitemoehybrid", 768, 2048, 32, 12, 4, 100352, num_local_experts=0,
        shared_intermediate_size=2048, mamba_n_heads=48, mamba_d_head=32, mamba_d_state=128,
        layer_types=["attention" if n in (10, 13, 17, 27) else "mamba" for n in range(32)],
        tie_word_embeddings=True,
    ),
    "Ministral-3-3B": shape("ministral3", 3072, 9216, 26, 32, 8, 131072, tie_word_embeddings=True),
    "SmolLM3-3B": shape("smollm3", 2048, 11008, 36, 16, 4, 128256),
    "OLMo-2-1B": shape("olmo2", 2048, 8192, 16, 16, 16, 100352),
    "RWKV-7-0.1B": {
        "model_type": "rwkv7", "hidden_size": 768, "num_hidden_layers": 12, "vocab_size": 65536,
        "v_low_rank_dim": 32,
    },
}  # fmt: skip
SMALL_LLAMA = shape("llama", 576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True)
"""SmolLM2-135M's shape, to tell a small model's fixed costs from a family's own."""
SHARD_BYTES = 1 << 30


def tensor_shapes(folder):
    if reference.knows(Folder(folder)):
        return reference.tensor_shapes(Folder(folder))
    return {each.names[0]: tuple(each.shape) for each in list_parameters(Source.open(folder))}


def random_tensors(folder, config):
    generator = np.random.default_rng(0)
    pool = generator.normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    codes = generator.integers(0, 256, 1_000_003, np.uint8)
    for number, (name, size) in enumerate(tensor_shapes(folder).items()):
        if "quantization_config" in config and len(size) == 3:
            groups = size[0], size[2], size[1] // 32
            yield f"{name}_blocks", np.resize(codes, (*groups, 16))
            yield f"{name}_scales", np.full(groups, 119, np.uint8)
            continue
        values = np.resize(np.roll(pool, number), size)
        is_gain = values.ndim == 1 and name.endswith((".weight", "layer_scalar"))
        yield name, (values + 1).astype(pool.dtype) if is_gain else values


def write_checkpoint(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    seeded.write_tokenizer(folder, Folder(folder))
    places, shard = {}, {}

    def save():
        save_file(shard, folder / (file := f"model-{len(places)}.safetensors"))
        places.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, values in random_tensors(folder, config):
        if sum(each.nbytes for each in shard.values()) > SHARD_BYTES:
            save()
        shard[name] = values
    save()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def convert(folder, quantization):
    """The seconds, and the most anonymous memory."""
    command = [sys.executable, "-m", "modelbay", "run", folder, "Hi", "--max-tokens", "1"]
    process = subprocess.Popen([*command, "-q", quantization], stdout=subprocess.DEVNULL)
    peak, times = 0, []
    while process.poll() is None:
        if any(Path(os.environ["MODELBAY_HOME"]).glob("weights/*.partial")):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) * 1024)
            times.append(time.perf_counter())
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return times[-1] - times[0], peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(SHAPES), metavar="SHAPE")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with start(LLAMA) as llama, start(SMALL_LLAMA) as small:
        for name in arguments.names:
            quantization = "mxfp4" if "quantization_config" in SHAPES[name] else "q4"
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["MODELBAY_HOME"] = str(Path(scratch, "home"))
                (folder := Path(scratch, "model")).mkdir()
                write_checkpoint(folder, SHAPES[name])
                seconds, peak = convert(folder, quantization)
                os.sync()
                with modelbay.Engine(folder, quantization=quantization) as own:
                    turns = range(arguments.rounds + 2)
                    rounds = [[*map(gigabytes_a_second, (own, llama, small))] for _ in turns]
            ours, theirs, least = map(statistics.median, zip(*rounds[2:], strict=True))
            print(
                f"{name}: converted in {seconds:.0f} s and {peak / 1e6:.0f} MB; {ours:.1f} GB/s, "
                f"Llama {theirs:.1f}; x{ours / theirs:.2f}; the small Llama x{least / theirs:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
