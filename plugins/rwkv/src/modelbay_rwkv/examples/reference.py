"""The reference for RWKV 5 to 7: the authors' `rwkv` package, given a file in its own layout."""

import contextlib
import importlib
import io
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

_NAMES = {
    r"^(rwkv|model)\.": "",
    r"^layers": "blocks",
    r"^embeddings": "emb",
    r"^norm\.": "ln_out.",
    r"^lm_head": "head",
    r"pre_ln|pre_norm": "ln0",
    r"attn_norm": "ln1",
    r"ffn_norm": "ln2",
    r"g_norm": "ln_x",
    r"attention|attn": "att",
    r"feed_forward": "ffn",
    r"time_mix_(\w)\w+": r"time_mix_\1",
    r"r_proj": "receptance",
    r"k_proj": "key",
    r"v_proj": "value",
    r"o_proj": "output",
    r"_lora\.lora\.0\.weight": "1",
    r"_lora\.lora\.2\.weight": "2",
    r"_lora\.lora\.2\.bias": "0",
}


def logits(config: dict[str, Any], tensors: dict[str, np.ndarray], ids: list[int]) -> np.ndarray:
    import torch

    weights = {}
    for name, values in tensors.items():
        own = values.T if "_lora" in name else values
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = torch.tensor(own)
    # The package chooses its class when it is imported.
    os.environ.update(RWKV_V7_ON=str(int(config["model_type"] == "rwkv7")), RWKV_JIT_ON="0")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        package = importlib.reload(importlib.import_module("rwkv.model"))
        torch.save(weights, Path(folder, "model.pth"))
        model = package.RWKV(str(Path(folder, "model")), "cpu fp32")
    return model.forward([*ids], None, full_output=True)[0].numpy()
