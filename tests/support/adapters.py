"""Random LoRA adapters in PEFT's format, written without torch."""

import re
from pathlib import Path

import numpy as np
import tiny
from safetensors.numpy import save_file

from modelbay.checkpoint.folder import Folder
from modelbay.manifest.low_rank import Band, LowRank
from modelbay.quantization.low_rank import for_rows


def write_adapter(base, folder, modules="_proj", rank=4, seed=0, size=0.1, turned=False):
    """For the matrices of the checkpoint `base` whose names the regex `modules` is found in.
    `turned` says that it stores them as [inputs, outputs]."""
    random, tensors = np.random.default_rng(seed), {}
    for name, shape in sorted(Folder(Path(base)).tensor_shapes().items()):
        if len(shape) == 2 and re.search(modules, name):
            outputs, inputs = shape[::-1] if turned else shape
            module = f"base_model.model.{name.removesuffix('.weight')}"
            for part, own in (("A", (rank, inputs)), ("B", (outputs, rank))):
                tensors[f"{module}.lora_{part}.weight"] = random.normal(0, size, own).astype("f4")
    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    tiny.write_json(folder / "adapter_config.json", config)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def random_factors(dtype, inputs, outputs):
    """For a gated matrix: the sizes, `down` and `up`, in values that bfloat16 holds. One band ends
    inside a panel, and one reaches into both sides."""
    bands = Band(0, 20, 0, 8), Band(35, 2 * outputs, 8, 16)
    whole, random = LowRank(adapters=3, bands=bands, dtype=dtype), np.random.default_rng(1)
    down, up = (random.integers(-99, 99, (3, 24, n)) / 512 for n in (inputs, 2 * outputs))
    up[:, :8, 20:] = up[:, 8:, :35] = 0
    return for_rows(whole, np.arange(2 * outputs), outputs), down, up
