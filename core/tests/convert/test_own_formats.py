"""Weight formats that a plugin brings, and weights beyond the range of float16, in whole models."""

import json
import shutil

import attrs
import formats
import numpy as np
import pytest
import tiny
from formats import IQ4_NL, Q4_K, Q6_K

import modelbay
from modelbay.pipeline.source import Source
from modelbay.plugin import CheckpointError, Format, Quantization, Quantized, hookimpl
from modelbay.quantization.rounding import round_nearest

IDS = tiny.random_ids(60)
QKV = "layers.1.self_attn.qkv_proj.weight"


def offer(patch, *own):
    import modelbay_llama

    def quantizations():
        return own

    patch.setattr(modelbay_llama, "quantizations", hookimpl(quantizations), raising=False)


def scores(model, quantization=None, **options):
    with modelbay.Engine(model, quantization=quantization, threads=1, **options) as engine:
        return tiny.prompt_logprobs(engine, IDS)


@pytest.fixture(scope="module")
def mixed_folder(command, tiny_llama, tmp_path_factory):
    """A folder in a plugin's formats, and the scores that the checkpoint had in them."""
    folder = tmp_path_factory.mktemp("mixed")
    with pytest.MonkeyPatch.context() as patch:
        offer(patch, formats.MIXED)
        command("convert", tiny_llama, "-q", "mixed", "-o", folder)
        return folder, scores(tiny_llama, "mixed")


def test_a_folder_in_a_plugins_formats_runs_without_the_plugin(mixed_folder, tmp_path):
    folder, expected = mixed_folder
    manifest = json.loads((folder / "modelbay.json").read_text())
    assert manifest["format_version"] == 2
    assert [manifest["parameters"][f"{QKV}.{n}"]["format"] for n in (0, 1)] == ["q4_k", "q6_k"]
    np.testing.assert_array_equal(scores(folder), expected)

    decoded = {name: each.whole().copy() for name, each in Source.open(folder).tensors().items()}
    original = tiny.llama_tensors(tiny.LLAMA)
    for name, rows, error in (("q", slice(96), 0.09), ("v", slice(128, 160), 0.025)):
        exact = original[f"model.layers.1.self_attn.{name}_proj.weight"]
        assert np.linalg.norm(decoded[QKV][rows] - exact) < error * np.linalg.norm(exact)
    # Only the rounding of the activations to int8 differs.
    in_floats = scores(tiny.write_llama(tmp_path, decoded), "q0f32")
    assert np.abs(scores(folder, kv_cache_dtype="float16") - in_floats).mean() < 0.025


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("descriptors", "q6_k", "bits"), 9, "2 to 8 bits"),
        (("descriptors", "q6_k", "bits"), 5, "not what the manifest lists"),
        (("descriptors", "q6_k", "table"), "text", "q6_k"),
        (("descriptors", "q6_k", "newer"), 1, "newer"),
        (("descriptors", "int8"), {"bits": 4}, "name of another format"),
        (("mixed", QKV, 0, "rows"), 64, "do not fit its ranges"),
        (("mixed", QKV, 0, "format"), "int4", "do not fit its ranges"),
        (("mixed", QKV), [], "two or more ranges"),
    ],
)
def test_a_wrong_description_is_refused(mixed_folder, tmp_path, path, value, message):
    folder = shutil.copytree(mixed_folder[0], tmp_path / "copy")
    place = (manifest := json.loads((folder / "modelbay.json").read_text()))["formats"]
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    tiny.write_json(folder / "modelbay.json", manifest)
    with pytest.raises(CheckpointError, match=message):
        Source.open(folder).tensors()


def test_a_format_rounds_in_its_own_way(command, tiny_llama, tmp_path, monkeypatch):
    def signs(rows, format):
        sizes = np.abs(rows).reshape(len(rows), -1, format.group).mean(axis=2)
        return Quantized(format, np.sign(rows), sizes)

    format = Format(name="signs", bits=2, group=16, rounding=signs)
    offer(monkeypatch, Quantization(name="signs", body=format))
    command("convert", tiny_llama, "-q", "signs", "-o", tmp_path)
    assert set(Source.open(tmp_path).tensors()[QKV].coding.read(0, 160).codes.flat) == {-1, 1}


def spoiled(format, **changes):
    def rounding(rows, format):
        right = round_nearest(rows, format)
        return attrs.evolve(right, **{name: change(right) for name, change in changes.items()})

    return attrs.evolve(format, rounding=rounding)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"body": attrs.evolve(Q4_K, name="int4")}, "two formats are named int4"),
        ({"body": spoiled(Q4_K, block_minimums=lambda _: None)}, "block_minimums of the shape"),
        ({"body": spoiled(Q4_K, scales=lambda r: r.scales + 64)}, "whole scales from 0 to 63"),
        ({"body": spoiled(IQ4_NL, zeros=lambda r: r.scales)}, "no zeros"),
        ({"body": spoiled(formats.MXFP4, scales=lambda r: r.scales * 3)}, "powers of two"),
        ({"exceptions": {"v_proj": Q6_K}}, "no matrix matches v_proj"),
        ({"exceptions": {"qkv_proj": [(96, Q4_K), (32, Q6_K)]}}, "[96, 32] rows"),
    ],
)
def test_a_faulty_format_is_its_plugins_fault(
    command, tiny_llama, tmp_path, monkeypatch, changes, message
):
    offer(monkeypatch, Quantization(**{"name": "own", "body": Q4_K} | changes))
    said = command("convert", tiny_llama, "-q", "own", "-o", tmp_path, status=1)
    assert "failed in quantizations" in said and message in said


@pytest.mark.parametrize("quantization", ["q8", "q0f16", "q4f16_1"])
def test_weights_beyond_the_range_of_float16_give_the_same_answers(
    command, tiny_llama, tmp_path, quantization
):
    """One matrix is made so small that it would vanish, and the next so large that it overflows."""
    tensors = tiny.llama_tensors(tiny.LLAMA)
    tensors["model.layers.0.mlp.up_proj.weight"] *= 2.0**-30
    tensors["model.layers.0.mlp.down_proj.weight"] *= 2.0**30
    model = tiny.write_llama(tmp_path / "model", tensors)
    command("convert", model, "-q", quantization, "-o", tmp_path / "converted")
    got = scores(model, quantization)
    np.testing.assert_allclose(got, scores(tiny_llama, quantization), atol=2e-3)
    np.testing.assert_array_equal(scores(tmp_path / "converted"), got)
