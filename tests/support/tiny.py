"""Small seeded checkpoints for tests. Equal configs share one compiled library, so reuse them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]
"""Ids 256 to 258; a byte's id is its value."""
END = 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
LLAMA = {
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 300,
    "max_position_embeddings": 1024,
    "eos_token_id": END,
}


def write_json(path, values):
    Path(path).write_text(json.dumps(values), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(Path(path).read_text(encoding="utf-8")) | changes)


def write_tokenizer(folder):
    """One token for each byte, and a ChatML template."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    names = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(names, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)


def llama_tensors(config, seed=0):
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = (config["vocab_size"], width)
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (q, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, q),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    random, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        mean, spread = (1, 0.2) if len(shape) == 1 else (0, 1.2 * shape[1] ** -0.5)
        tensors[f"{name}.weight"] = random.normal(mean, spread, shape)
        biased = config.get("attention_bias" if "self_attn" in name else "mlp_bias")
        if biased and name.endswith("_proj"):
            tensors[f"{name}.bias"] = random.normal(0, 0.2, shape[0])
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def write_llama(folder, tensors=None, seed=0, **changes):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = LLAMA | changes
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    tensors = llama_tensors(config, seed) if tensors is None else tensors
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def prompt_logprobs(engine, ids):
    reply = engine.completions.create(prompt=ids, max_tokens=0, echo=True, logprobs=0)
    return np.array(reply.choices[0].logprobs.token_logprobs[1:])


def cli(*arguments, **options):
    """Run the command as a user does."""
    command = [sys.executable, "-m", "modelbay", *map(str, arguments)]
    options.setdefault("input", "")
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
