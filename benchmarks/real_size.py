"""Convert and run a model of real size, with random weights in the publisher's layout.

    python benchmarks/real_size.py FOLDER [--image PICTURE]

FOLDER holds the published config.json and tokenizer of Phi-3-vision or of GLM-4. The checkpoint
and the cache are written to a temporary folder (up to 25 GB) and deleted afterwards.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file


def glm_shards(config):
    width, inner, vocab = (
        config[k] for k in ("hidden_size", "ffn_hidden_size", "padded_vocab_size")
    )
    qkv = width + 2 * config["multi_query_group_num"] * config["kv_channels"]
    yield {"transformer.embedding.word_embeddings.weight": (vocab, width)}
    yield {
        "transformer.output_layer.weight": (vocab, width),
        "transformer.encoder.final_layernorm.weight": (width,),
    }
    layer = {
        "input_layernorm.weight": (width,),
        "self_attention.query_key_value.weight": (qkv, width),
        "self_attention.query_key_value.bias": (qkv,),
        "self_attention.dense.weight": (width, width),
        "post_attention_layernorm.weight": (width,),
        "mlp.dense_h_to_4h.weight": (2 * inner, width),
        "mlp.dense_4h_to_h.weight": (width, inner),
    }
    for n in range(config["num_layers"]):
        yield {f"transformer.encoder.layers.{n}.{name}": shape for name, shape in layer.items()}


def phi3v_shards(config):
    width, inner, vocab = (config[k] for k in ("hidden_size", "intermediate_size", "vocab_size"))
    yield {
        "model.embed_tokens.weight": (vocab, width),
        "lm_head.weight": (vocab, width),
        "model.norm.weight": (width,),
    }
    layer = {
        "input_layernorm": (width,),
        "self_attn.qkv_proj": (3 * width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_up_proj": (2 * inner, width),
        "mlp.down_proj": (width, inner),
    }
    for n in range(config["num_hidden_layers"]):
        yield {f"model.layers.{n}.{name}.weight": shape for name, shape in layer.items()}
    clip = "img_processor.vision_model"
    biased = {"img_projection.0": (width, 4096), "img_projection.2": (width, width)}
    biased |= {f"{clip}.{name}": (1024,) for name in ("pre_layrnorm", "post_layernorm")}
    layer = {f"self_attn.{name}_proj": (1024, 1024) for name in ("q", "k", "v", "out")}
    layer |= {
        "layer_norm1": (1024,),
        "layer_norm2": (1024,),
        "mlp.fc1": (4096, 1024),
        "mlp.fc2": (1024, 4096),
    }
    biased |= {f"{clip}.encoder.layers.{n}.{k}": s for n in range(24) for k, s in layer.items()}
    vision = {
        "glb_GN": (1, 1, 4096),
        "sub_GN": (1, 1, 1, 4096),
        f"{clip}.embeddings.class_embedding": (1024,),
        f"{clip}.embeddings.patch_embedding.weight": (1024, 3, 14, 14),
        f"{clip}.embeddings.position_embedding.weight": (577, 1024),
    }
    for name, shape in biased.items():
        vision |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    yield {f"model.vision_embed_tokens.{name}": shape for name, shape in vision.items()}


def write_checkpoint(folder):
    config = json.loads((folder / "config.json").read_text())
    shards = {"chatglm": glm_shards, "phi3_v": phi3v_shards}[config["model_type"]](config)
    pool = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    places, count = {}, 0
    for number, shapes in enumerate(shards):
        tensors = {name: np.resize(np.roll(pool, number), shape) for name, shape in shapes.items()}
        for name, values in tensors.items():
            if values.ndim == 1 and name.endswith(".weight"):
                values += 1
        save_file(tensors, folder / f"model-{number}.safetensors")
        places |= dict.fromkeys(tensors, f"model-{number}.safetensors")
        count += sum(values.size for values in tensors.values())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--image")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, home = (
            shutil.copytree(arguments.folder, Path(scratch, "model")),
            Path(scratch, "home"),
        )
        print(f"{write_checkpoint(model) / 1e9:.2f}B parameters", flush=True)
        command = [sys.executable, "-m", "modelbay", "run", model, "Describe this.", "-q", "q4"]
        command += ["--max-tokens", "8", "--json"]
        command += ["--image", arguments.image] if arguments.image else []
        environment = os.environ | {"MODELBAY_HOME": str(home)}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
        peak, converting = 0, []
        while process.poll() is None:
            if any(home.glob("weights/*.partial")):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) * 1024)
                converting.append(time.perf_counter())
            time.sleep(0.05)
        usage = json.loads(process.stdout.read())["usage"]
    print(
        f"conversion: {converting[-1] - converting[0]:.0f} s, {peak / 1e6:.0f} MB anonymous at most"
    )
    print(f"reply: {usage}")


if __name__ == "__main__":
    main()
