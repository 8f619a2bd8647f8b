"""The tuned paths against `q0f32` on the same rounded weights."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiny

import modelbay
from modelbay.pipeline.library.compile import compile_library
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.pack import pack_weights
from modelbay.quantization.formats import FLOAT16, INT8
from modelbay.quantization.rounding import round_nearest
from modelbay.quantization.schemes import SCHEMES
from modelbay.target import ISAS, available_isas

AWKWARD = tiny.LLAMA | {
    "hidden_size": 70,
    "intermediate_size": 100,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 20,
    "vocab_size": 301,
    "attention_bias": True,
    "mlp_bias": True,
}
IDS = tiny.random_ids(300)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("awkward"), **AWKWARD)


def with_rounded_activations(folder):
    """transformers' log-probabilities if every matrix gets its input as int8 in groups of 32."""
    import torch
    import transformers

    def rounded(_, inputs):
        rows = inputs[0][0].numpy()
        return torch.from_numpy(round_nearest(rows, INT8).values()[None])

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(rounded)
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].log_softmax(-1)[range(299), IDS[1:]].numpy()


def assert_close_to_float32(got, folder, quantization):
    scheme, tensors = SCHEMES[quantization].layout, tiny.llama_tensors(AWKWARD)
    for name, values in tensors.items():
        format = scheme.body if "layers" in name else scheme.embeddings
        if values.ndim == 2 and format == FLOAT16:
            tensors[name] = values.astype(np.float16).astype(np.float32)
        elif values.ndim == 2:
            tensors[name] = SCHEMES[quantization].rounding(values, format).values().copy()
    with modelbay.Engine(tiny.write_llama(folder, tensors, **AWKWARD), quantization="q0f32") as e:
        exact = tiny.prompt_logprobs(e, IDS)
    allowed = 0.001  # For the float16 cache.
    if scheme.body.integer_products:
        allowed = 1.2 * np.abs(with_rounded_activations(folder) - exact).mean()
    assert np.abs(got - exact).mean() < allowed < 0.03
    assert np.abs(got - exact).max() < 5 * allowed


@pytest.mark.parametrize("isa", [isa.name for isa in available_isas()])
@pytest.mark.parametrize("quantization", ["q3f16_1", "q4", "q8", "q0f16"])
def test_only_the_activations_rounding_differs(awkward, tmp_path, monkeypatch, isa, quantization):
    with monkeypatch.context() as patch:
        patch.setenv("MODELBAY_ISA", isa)
        with modelbay.Engine(
            awkward, quantization=quantization, kv_cache_dtype="float16"
        ) as engine:
            assert engine._model.manifest.target == isa
            got = tiny.prompt_logprobs(engine, IDS)
    assert_close_to_float32(got, tmp_path, quantization)


ON_ARM = """
import json, sys
from pathlib import Path
import numpy as np
from modelbay.manifest import Manifest
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Capacity, Chunk, Step
from modelbay.runtime.threads import ThreadPool

library, weights, out = map(Path, sys.argv[1:4])
ids = json.loads(sys.argv[4])
manifest = Manifest.from_json((library / "manifest.json").read_text())
runner = LocalRunner(manifest, library, weights, 301, Capacity([8]))
pool, rows = ThreadPool(2), []
with pool.attached():
    for start, end in ((0, 290), *((n, n + 1) for n in range(290, 299))):
        chunk = Chunk(ids[start:end], start, end, [range(8)])
        rows.append(runner.run(Step([chunk], logits=range(end - start))).logits)
pool.close()
np.save(out, np.concatenate(rows))
"""


@pytest.mark.arm
@pytest.mark.parametrize(("quantization", "cache"), [("q4", "int8"), ("q8", "float16")])
def test_arm_kernels_under_qemu(awkward, tmp_path, quantization, cache):
    source, root = Source.open(awkward), Path(os.environ["MODELBAY_ARM_ROOT"])
    library = compile_library(source, SCHEMES[quantization].with_cache(cache), ISAS["dotprod"])
    weights = pack_weights(source, SCHEMES[quantization], library.manifest, 1)
    out = tmp_path / "logits.npy"
    path = f"PYTHONPATH={root / 'site'}{os.pathsep}{Path(modelbay.__file__).parent.parent}"
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, "-E", path]
    program = [root / "usr/bin/python3", "-B", "-c", ON_ARM, library.folder, weights, out, str(IDS)]
    subprocess.run([*emulator, *program], check=True, timeout=300)
    logits = np.load(out).astype(float)
    got = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(299), IDS[1:]]
    assert_close_to_float32(got, tmp_path, quantization)
