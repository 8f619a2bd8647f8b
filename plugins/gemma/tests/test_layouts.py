import re

from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.testing import write_example


def logprobs(folder):
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        reply = engine.completions.create(prompt=[*range(30)], max_tokens=0, echo=True, logprobs=0)
    return reply.choices[0].logprobs.token_logprobs[1:]


def as_in_transformers_4(name):
    name = re.sub(
        r"^(model\.)?language_model\.(model\.)?(?!lm_head)", "language_model.model.", name
    )
    return re.sub(r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)


def as_in_transformers_5(name):
    name = name.replace("language_model.model.", "language_model.").replace("vision_model.", "")
    return "lm_head.weight" if "lm_head" in name else f"model.{name}"


def test_the_tensor_names_of_transformers_4_and_5(tmp_path):
    old, new = (
        write_example("modelbay-gemma", tmp_path / name, "gemma3") for name in ("old", "new")
    )
    tensors = {as_in_transformers_4(k): v for k, v in load_file(old / "model.safetensors").items()}
    save_file(tensors, old / "model.safetensors")
    save_file({as_in_transformers_5(k): v for k, v in tensors.items()}, new / "model.safetensors")
    assert logprobs(new) == logprobs(old)
