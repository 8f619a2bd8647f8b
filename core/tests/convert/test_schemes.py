"""MLC-LLM's quantizations, and a plugin's own."""

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file

import modelbay
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.tensors import quantized_tensors
from modelbay.plugin import CheckpointError, Quantization, hookimpl
from modelbay.quantization.schemes import SCHEMES

IDS = tiny.random_ids(60)


def mlc_codes(weights, dtype, largest, group):
    """MLC's formula, computed by TVM in the model's dtype as it is there."""
    import tvm
    from tvm import te, tirx

    x, top = te.placeholder(weights.shape, dtype), tirx.const(largest, dtype)
    within = te.reduce_axis((0, group))
    sizes = te.compute(
        (len(weights), weights.shape[1] // group),
        lambda row, n: te.max(te.abs(x[row, n * group + within]), axis=within),
    )
    scales = te.compute(sizes.shape, lambda row, n: sizes[row, n] / top)
    codes = te.compute(x.shape, lambda r, c: tirx.round(x[r, c] / scales[r, c // group] + top))
    target = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
    built = tvm.compile(te.create_prim_func([x, scales, codes]), tvm.target.Target(target))
    results = [tvm.runtime.empty([int(n) for n in each.shape], dtype) for each in (scales, codes)]
    built["main"](tvm.runtime.tensor(weights.astype(dtype)), *results)
    return results[0].numpy(), results[1].numpy().clip(0, 2 * largest) - largest


@pytest.mark.parametrize(
    ("name", "dtype", "largest", "group"),
    [("q4f16_1", "float16", 7, 32), ("q4f32_1", "float32", 7, 32), ("q3f16_1", "float16", 3, 40)],
)
def test_the_codes_are_mlcs(name, dtype, largest, group):
    weights, scheme = (
        np.random.default_rng(0).normal(0, 0.05, (200, 160)).astype("f4"),
        SCHEMES[name],
    )
    ours = scheme.rounding(weights, scheme.layout.body)
    scales, codes = mlc_codes(weights, dtype, largest, group)
    np.testing.assert_array_equal(ours.scales, scales)
    np.testing.assert_array_equal(ours.codes, codes)


@pytest.mark.parametrize(
    ("name", "body", "embeddings"),
    [
        ("q0bf16", "bfloat16", "bfloat16"),
        ("q3f16_1", "int3", "int3"),
        ("e4m3_e4m3_f16", "float8_e4m3fn", "float16"),
        ("e5m2_e5m2_f16", "float8_e5m2", "float16"),
    ],
)
def test_a_format_keeps_its_values_and_answers_as_float32_does(
    command, tiny_llama, tmp_path, name, body, embeddings
):
    command("convert", tiny_llama, "-q", name, "-o", tmp_path / "converted")
    stored = Source.open(tmp_path / "converted").folder.entries()
    assert stored["layers.0.mlp.down_proj.weight"].format.name == body
    assert stored["lm_head.weight"].format.name == embeddings
    tensors = {
        key: entry.open(tmp_path / "converted").whole().copy() for key, entry in stored.items()
    }
    original = tiny.llama_tensors(tiny.LLAMA)["model.layers.0.mlp.down_proj.weight"]
    error = np.linalg.norm(tensors["layers.0.mlp.down_proj.weight"] - original) / np.linalg.norm(
        original
    )
    assert (
        error < {"bfloat16": 0.002, "int3": 0.25, "float8_e4m3fn": 0.03, "float8_e5m2": 0.06}[body]
    )
    if stored["layers.0.mlp.down_proj.weight"].format.integer_products:
        return  # Its activations are rounded too: test_whole_model.py has the oracle for that.
    with (
        modelbay.Engine(tmp_path / "converted") as ours,
        modelbay.Engine(
            tiny.write_llama(tmp_path / "exact", tensors), quantization="q0f32"
        ) as exact,
    ):
        # Only the float16 cache differs.
        np.testing.assert_allclose(
            tiny.prompt_logprobs(ours, IDS), tiny.prompt_logprobs(exact, IDS), atol=0.005
        )


def test_float8_has_one_scale_for_a_whole_tensor(tiny_llama, monkeypatch):
    monkeypatch.setattr("modelbay.pipeline.weights.tensors.READ_VALUES", 1000)
    source = Source.open(tiny_llama)
    tensors = quantized_tensors(source, SCHEMES["e4m3_e4m3_f16"], list_parameters(source), {})
    tensor = tensors["layers.1.self_attn.qkv_proj.weight"]
    scales = {float(tensor.coding.read(row, row + 1).scales[0, 0]) for row in range(160)}
    assert list(scales) == [pytest.approx(np.abs(tensor.whole()).max() / 448)]


def add_hook(monkeypatch, function):
    import modelbay_llama

    monkeypatch.setattr(modelbay_llama, function.__name__, hookimpl(function), raising=False)


def ternary(groups, bits):
    scales = np.abs(groups).mean(axis=1)
    return np.rint(groups / np.maximum(scales, 1e-9)[:, None]).clip(-1, 1), scales


def test_a_plugin_adds_a_scheme_and_its_folder_outlives_it(
    command, tiny_llama, tmp_path, monkeypatch
):
    def quantizations():
        return [Quantization(name="ternary", body="int4", embeddings="int4", rounding=ternary)]

    with monkeypatch.context() as patch:
        add_hook(patch, quantizations)
        command("convert", tiny_llama, "-q", "ternary", "-o", tmp_path)
        assert "memory in ternary" in command("inspect", tiny_llama)
        with modelbay.Engine(tiny_llama, quantization="ternary") as engine:
            expected = tiny.prompt_logprobs(engine, IDS)
    codes = load_file(tmp_path / "weights-00001.safetensors")["lm_head.weight.codes"]
    assert set((codes & 15).flat) == {7, 8, 9}
    with modelbay.Engine(tmp_path) as engine:
        np.testing.assert_array_equal(tiny.prompt_logprobs(engine, IDS), expected)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"name": "q8"}, "the name q8 is taken"),
        ({"body": "int5"}, "one of int4"),
        ({"rounding": lambda groups, bits: 1 / 0}, "ZeroDivisionError"),
        ({"rounding": lambda groups, bits: (groups * 0 + 8, groups[:, 0])}, "from -8 to 7"),
    ],
)
def test_a_faulty_scheme_is_its_plugins_fault(
    command, tiny_llama, tmp_path, monkeypatch, changes, expected
):
    def quantizations():
        return [Quantization(**{"name": "own", "body": "int4"} | changes)]

    add_hook(monkeypatch, quantizations)
    said = command("convert", tiny_llama, "-q", "own", "-o", tmp_path, status=1)
    assert "modelbay-llama 0.1.0 failed in quantizations" in said and expected in said


def test_a_family_can_name_its_default(command, tiny_llama, monkeypatch):
    names = []

    def default_quantization():
        return names[-1]

    add_hook(monkeypatch, default_quantization)
    names.append("q0f32")
    assert choose_scheme(Source.open(tiny_llama), None).name == "q0f32"
    names.append("q7")
    assert "failed in default_quantization" in command("run", tiny_llama, "Hi", status=1)


def test_a_quantization_that_the_family_lacks_names_those_it_has(command, tiny_llama, monkeypatch):
    def quantization_map(quantization):
        if quantization.startswith("q3"):
            raise CheckpointError("Three bits ruin this family.")

    add_hook(monkeypatch, quantization_map)
    for name in ("q3f16_1", "q7"):
        said = command("run", tiny_llama, "Hi", "-q", name, status=1)
        choices = said.partition("The plugin modelbay-llama has ")[2]
        assert "q4f16_1" in choices and "q3f16_1" not in choices
