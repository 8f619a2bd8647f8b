import numpy as np
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.testing import write_example


def logprobs(folder):
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        reply = engine.completions.create(prompt=[*range(30)], max_tokens=0, echo=True, logprobs=0)
    return reply.choices[0].logprobs.token_logprobs[1:]


def test_experts_joined_as_transformers_5_holds_them(tmp_path):
    apart, joined = (
        write_example("modelbay-lfm2", tmp_path / name, "lfm2-moe") for name in ("apart", "joined")
    )
    tensors, experts = load_file(apart / "model.safetensors"), "model.layers.1.feed_forward.experts"
    gate, up, down = (
        np.stack([tensors.pop(f"{experts}.{n}.{part}.weight") for n in range(6)])
        for part in ("w1", "w3", "w2")
    )
    tensors[f"{experts}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
    tensors[f"{experts}.down_proj"] = down
    save_file(tensors, joined / "model.safetensors")
    assert logprobs(joined) == logprobs(apart)
