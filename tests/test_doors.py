"""A plugin from outside the tree, of which the core knows nothing, against its NumPy oracle."""

import functools
import importlib
import shutil
import subprocess
import sys
import types
from pathlib import Path

import emulated
import numpy as np
import pytest
import tiny
from PIL import Image
from safetensors.numpy import load_file

import modelbay
from modelbay.cluster import connection
from modelbay.pipeline.prepare import prepare
from modelbay.pipeline.source import Source
from modelbay.testing import assert_conforms, write_example
from modelbay.testing.running import running

IDS = tiny.random_ids(150)
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (3, 3, 3), np.uint8))
EMULATED = [pytest.param(name, marks=pytest.mark.targets) for name in ("opencl", "webgpu")]
PORTABLE = pytest.param("portable", marks=pytest.mark.targets)
CARD = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    shutil.copytree(Path(__file__).parent / "support" / "outside_plugin", folder / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder / "site"]
    subprocess.run([*install, folder / "source"], check=True, capture_output=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        yield folder / "site"


@pytest.fixture(scope="module")
def example(site, tmp_path_factory):
    @functools.cache
    def write(name):
        folder = write_example("modelbay-outside", tmp_path_factory.mktemp(name) / "model", name)
        return types.SimpleNamespace(
            folder=folder,
            config={"model_type": f"outside_{name}"},
            tensors=load_file(folder / "model.safetensors"),
            oracle=importlib.import_module("modelbay_outside.examples.reference"),
        )

    return write


@pytest.fixture
def device(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("MODELBAY_ISA", "portable")
    if request.param == "cuda" and not modelbay.target.cards.first_usable_card():
        pytest.skip("There is no usable NVIDIA card.")
    if request.param in ("opencl", "webgpu"):
        with emulated.gpu(request.param, monkeypatch, memory=1 << 28):
            yield request.param
    else:
        yield request.param.replace("portable", "cpu")


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize("name", ["matrix", "doors"])
@pytest.mark.parametrize("device", ["cpu", PORTABLE, *EMULATED, CARD], indirect=True)
def test_prompts_in_chunks_and_replies_match_the_oracle(example, device, name):
    model, prompts = example(name), [IDS, IDS[:70] + IDS[:9]]
    options = {"quantization": "q0f32", "device": device, "prefill_chunk_size": 37}
    with modelbay.Engine(model.folder, **options) as engine:
        fields = {"echo": True, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        choices = engine.completions.create(prompt=prompts, max_tokens=3, **fields).choices
    for prompt, choice in zip(prompts, choices, strict=True):
        ids = prompt + choice.token_ids
        expected = log_softmax(model.oracle.logits(model.config, model.tensors, ids))
        got = choice.logprobs.token_logprobs[1:]
        np.testing.assert_allclose(got, expected[range(len(ids) - 1), ids[1:]], atol=2e-4)


@pytest.mark.parametrize("device", ["cpu", EMULATED[0], CARD], indirect=True)
def test_a_picture_has_three_axes_sees_itself_and_adds_a_stream(example, device):
    model, before, after = example("doors"), b"Look, a picture: ", b" And more."
    texts = [{"type": "text", "text": text.decode()} for text in (before, after)]
    content = [texts[0], {"type": "image", "image": PICTURE}, texts[1]]
    # A chunk would end inside the picture.
    options = {"quantization": "q0f32", "device": device, "prefill_chunk_size": 20}
    with modelbay.Engine(model.folder, **options) as engine:
        messages = [{"role": "user", "content": content}]
        reply = engine.chat.completions.create(
            messages=messages, max_tokens=2, logprobs=True, return_token_ids=True
        ).choices[0]

    ids, span = [*before, *[0] * 9, *after, *reply.token_ids], slice(len(before), len(before) + 9)
    x, deep = model.oracle.embeddings(model.tensors, ids), np.zeros((len(ids), 64))
    features = model.oracle.picture_embeddings(model.config, model.tensors, PICTURE)
    x[span], deep[span] = np.split(features, 2, axis=1)
    grid = [(span.start, span.start + row, span.start + n) for row in range(3) for n in range(3)]
    later = range(span.start + 3, len(ids) - 6)
    positions = np.array([*([n] * 3 for n in range(span.start)), *grid, *([n] * 3 for n in later)])
    hidden = model.oracle.doors(model.tensors, x, deep, positions, (span.start, span.stop))
    expected = log_softmax(model.oracle.head(model.tensors, hidden))[[-3, -2], ids[-2:]]
    np.testing.assert_allclose(
        [each.logprob for each in reply.logprobs.content], expected, atol=2e-4
    )


def test_an_entry_point_of_its_own_reads_a_stream(example):
    model = example("doors")
    with running(prepare(Source.open(model.folder), "q0f32", "cpu", 1), 30) as run:
        got = run.step(IDS, 0, 30, outputs={"scores": [29, 4]}).outputs["scores"]
    x = model.oracle.embeddings(model.tensors, IDS[:30])
    expected = (model.oracle.doors(model.tensors, x) - x) @ model.tensors["score.weight"].T
    np.testing.assert_allclose(got, expected[[29, 4]], atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", EMULATED[0], CARD], indirect=True)
def test_an_encoder_keeps_no_cache_and_offers_only_embeddings(example, device):
    model, texts = example("encoder"), [IDS, IDS[:70], IDS[:1]]
    options = {"quantization": "q0f32", "device": device, "prefill_chunk_size": 100}
    with modelbay.Engine(model.folder, **options) as engine:
        assert engine._model.manifest.state_bytes(512) == 0
        vectors = [engine.embeddings.create(input=texts).data for _ in range(2)]
        with pytest.raises(modelbay.ModelbayError, match="is an embedding model"):
            engine.completions.create(prompt="Hi")
    for ids, *got in zip(texts, *vectors, strict=True):
        mean = model.oracle.encoder(
            model.tensors, model.oracle.embeddings(model.tensors, ids)
        ).mean(0)
        for each in got:
            np.testing.assert_allclose(each.embedding, mean / np.linalg.norm(mean), atol=1e-5)


@pytest.mark.parametrize("name", ["matrix", "doors"])
def test_the_kit_passes_it(example, site, name):
    shapes = {key: values.shape for key, values in example(name).tensors.items()}
    tiny.write_json(site / "modelbay_outside" / "examples" / name / "tensors.json", shapes)
    assert_conforms("modelbay-outside", name)


@pytest.mark.cluster
@pytest.mark.parametrize("split", ["pipeline_parallel_stages", "tensor_parallel_shards"])
@pytest.mark.parametrize("name", ["matrix", "doors"])
def test_streams_cross_stages_and_shards(example, name, split):
    connection.leave()  # Another test's cluster lacks this plugin.
    model = example(name)
    with modelbay.Engine(model.folder, quantization="q0f32", **{split: 2}) as engine:
        got = tiny.prompt_logprobs(engine, IDS)
    expected = log_softmax(model.oracle.logits(model.config, model.tensors, IDS))
    np.testing.assert_allclose(got, expected[range(len(IDS) - 1), IDS[1:]], atol=2e-4)


@pytest.mark.parametrize(("kind", "each"), [("llama", 7), ("qwen3", 7), ("gemma3_text", 9)])
def test_a_block_is_few_kernels(tmp_path, kind, each):
    source, called = Source.open(tiny.write_llama(tmp_path, model_type=kind)), []
    with running(prepare(source, "q8", "cpu", 1, random=True), 1) as run:
        run.runner.watch(lambda name, _, before: called.append(name) if before else None)
        run.step([1], 0, 1)
    kernels = [name for name in called if not name.startswith(("shape_func", "take_rows"))]
    from_first_norm = kernels[next(n for n, name in enumerate(kernels) if "matmul" in name) - 1 :]
    assert len(from_first_norm) == 2 * each, kernels


@pytest.mark.parametrize("quantization", ["q0f16", "q0f32"])
def test_keys_beyond_float16_fail_only_their_own_request(tmp_path, quantization):
    tensors = tiny.llama_tensors(tiny.LLAMA)
    # Only the token 7 has anything in the first channel, of which block 0 makes huge values.
    tensors["model.embed_tokens.weight"][:, 0] = np.arange(300) == 7
    tensors["model.layers.0.self_attn.v_proj.weight"][0, 0] = 6e4
    with modelbay.Engine(tiny.write_llama(tmp_path, tensors), quantization=quantization) as engine:
        if quantization == "q0f32":
            assert np.isfinite(tiny.prompt_logprobs(engine, [1, 7, 2])).all()
            return
        other = engine.completions.create(prompt=[1, 2], max_tokens=1, stream=True)
        with pytest.raises(modelbay.ModelbayError, match=r"block 0 exceed 65,504.*dtype float32"):
            engine.completions.create(prompt=[1, 7, 2], max_tokens=1)
        assert list(other)[-1].choices[0].finish_reason == "length"
