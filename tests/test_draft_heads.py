"""Each kind of draft head: its maths against transformers' blocks, and the replies with it."""

import json
import re
from pathlib import Path

import httpx
import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.numpy import load_file, save_file
from served import Served

import modelbay
from modelbay.loading.model import load_model
from modelbay.runtime.step import Chunk, Step
from modelbay.runtime.threads import ThreadPool
from modelbay.target import cards
from modelbay.testing import write_example

pytestmark = pytest.mark.heads
WIDTH, IDS = tiny.LLAMA["hidden_size"], tiny.random_ids(20)
PROMPTS = [tiny.random_ids(length, seed) for seed, length in enumerate((1, 63, 150))]
FAMILIES = {
    "qwen3.5": ("modelbay-qwen3-5", "qwen3.5-moe"),
    "glm4": ("modelbay-glm4", "glm4-moe"),
    "deepseek": ("modelbay-deepseek", "deepseek-v3"),
}


def noise(*shape, size=1.0):
    return (np.random.default_rng(shape).normal(size=shape) * size).astype(np.float32)


def normed(x, gain, eps=1e-6):
    return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * torch.as_tensor(gain)


def llama(folder):
    """Its blocks add little, so that a head which passes the token on is often right."""
    tensors = tiny.llama_tensors(tiny.LLAMA)
    for name in tensors:
        tensors[name] *= 0.03 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    return tiny.write_llama(folder, tensors), tensors


def first_block(tensors, prefix):
    block = "model.layers.0."
    return {prefix + n.removeprefix(block): t for n, t in tensors.items() if n.startswith(block)}


def write_head(folder, tensors, config):
    folder.mkdir()
    tiny.write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors")
    return folder


def one_block(folder, number):
    """transformers' model with only that block, and without its final norm."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inner = model.model
    if kinds := getattr(inner.config, "layer_types", None):
        inner.config.layer_types = [kinds[number]]
    inner.layers, inner.norm = inner.layers[number : number + 1], torch.nn.Identity()
    return model, lambda x: inner(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]


def eagle(tmp_path):
    target, tensors = llama(tmp_path / "model")
    own = first_block(tensors, "layers.0.")
    del own["layers.0.input_layernorm.weight"]
    own["fc.weight"] = np.eye(WIDTH, 2 * WIDTH, dtype="f4") + noise(WIDTH, 2 * WIDTH, size=0.002)
    own["fc.bias"], own["embed_tokens.weight"] = noise(WIDTH, size=0.01), noise(300, WIDTH)
    head = write_head(tmp_path / "head", own, tiny.LLAMA | {"num_hidden_layers": 1})
    model, block = one_block(target, 0)
    model.model.layers[0].input_layernorm = torch.nn.Identity()

    def reference(words, features, fed_back):
        both = torch.cat([words, torch.cat([features, fed_back])], 1)
        states = block(both @ torch.tensor(own["fc.weight"]).T + torch.tensor(own["fc.bias"]))
        return states, model.lm_head(states)

    return target, {"speculative_mode": "eagle", "draft_model": head}, reference


def eagle3(tmp_path, speculators=False):
    target, tensors = llama(tmp_path / "model")
    prefix, kept = "layers.0." if speculators else "midlayer.", np.arange(0, 300, 3) // 2 * 2
    own = first_block(tensors, prefix) | {"norm.weight": tensors["model.norm.weight"]}
    wide = {name: noise(size, 2 * WIDTH, size=0.1) for name, size in (("q", 96), ("k", 32))}
    wide["v"] = wide["k"][::-1].copy()
    own |= {f"{prefix}self_attn.{name}_proj.weight": values for name, values in wide.items()}
    own[f"{prefix}hidden_norm.weight"] = gain = 1 + noise(WIDTH, size=0.2)
    own["fc.weight"] = noise(WIDTH, 3 * WIDTH, size=0.05)
    own |= {"lm_head.weight": tensors["lm_head.weight"][kept], "t2d": np.ones(300, bool)}
    own["d2t"] = kept - np.arange(100)
    config, key = tiny.LLAMA | {"num_hidden_layers": 1}, "eagle_aux_hidden_state_layer_ids"
    if speculators:
        config = {"transformer_layer_config": config, "norm_before_residual": True, key: [0, 1, 2]}
        own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    else:
        config["eagle_config"] = {key: [-1, 0, 1]}
    head = write_head(tmp_path / "head", own, config | {"draft_vocab_size": 100})
    model = one_block(target, 0)[0].model
    layer = model.layers[0]
    for name, values in wide.items():
        getattr(layer.self_attn, f"{name}_proj").weight.data = torch.tensor(values)

    def reference(words, features, fed_back):
        x = torch.cat([features @ torch.tensor(own["fc.weight"]).T, fed_back])
        both = torch.cat([layer.input_layernorm(words), normed(x, gain)], 1)[None]
        angles = model.rotary_emb(x, torch.arange(len(x))[None])
        x = (normed(x, gain) if speculators else x) + layer.self_attn(both, angles, None)[0][0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return x, normed(x, own["norm.weight"]) @ torch.tensor(own["lm_head.weight"]).T

    return target, {"speculative_mode": "eagle3", "draft_model": head}, reference


def mtp(tmp_path, family):
    """The head's block is a copy of one of the model's that attends and has experts."""
    folder = write_example(FAMILIES[family][0], tmp_path / "model", FAMILIES[family][1])
    tensors, qwen = load_file(folder / "model.safetensors"), family == "qwen3.5"
    model, block = one_block(folder, number := 0 if qwen else 1)
    width, eps = model.config.hidden_size, model.config.rms_norm_eps
    gains = 1 + noise(3, width, size=0.1)
    joining = 0.03 * (np.eye(width, 2 * width, dtype="f4") + noise(width, 2 * width, size=0.02))
    if qwen:
        inside, outside = "mtp.layers.0.", "mtp."
        names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"
    else:
        inside = outside = "model.layers.2."
        names = "enorm", "hnorm", "shared_head.norm", "eh_proj"
        tensors[f"{outside}shared_head.head.weight"] = tensors["lm_head.weight"].copy()
    mark = f"layers.{number}."
    copied = {name.partition(mark)[2]: t for name, t in tensors.items() if mark in name}
    tensors |= {inside + name: values.copy() for name, values in copied.items()}
    stored = [*(gains - qwen), joining]  # Qwen stores a gain less 1.
    tensors |= {f"{outside}{name}.weight": t for name, t in zip(names, stored, strict=True)}
    save_file(tensors, folder / "model.safetensors")

    def reference(words, features, fed_back):
        before = normed(torch.cat([features, fed_back]), gains[1], eps)
        x = block(torch.cat([normed(words, gains[0], eps), before], 1) @ torch.tensor(joining).T)
        return normed(x, gains[2], eps), model.lm_head(normed(x, gains[2], eps))

    return folder, {"speculative_mode": "mtp"}, reference


KINDS = {"eagle": eagle, "eagle3": eagle3, "speculators": lambda path: eagle3(path, True)}
KINDS |= {family: lambda path, family=family: mtp(path, family) for family in FAMILIES}


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    folder, options, reference = KINDS[request.param](tmp_path_factory.mktemp("pair"))
    return folder, options | {"quantization": "q0f32"}, reference


@torch.no_grad()
def test_a_heads_maths(pair):
    folder, options, reference = pair
    backend = load_model(folder, options).backend
    draft, rows = backend.draft, range(len(IDS) - 2)
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    whole.config.tie_last_hidden_states = draft.reads == "states"  # Else, before the final norm.
    hidden = whole(torch.tensor([IDS[:-2]]), output_hidden_states=True).hidden_states
    features = (hidden[-1] if draft.reads == "states" else torch.cat(hidden, -1))[0]
    zeros = {name: np.zeros((len(rows), size), "f4") for name, size in draft.stream_sizes.items()}
    pool = ThreadPool(1)
    with pool.attached():
        step = Step([Chunk(IDS[:-2], 0, 20, [[0]])], outputs={draft.reads: rows})
        ours = backend.runner.submit(step).result().outputs[draft.reads]
        np.testing.assert_allclose(ours, features, atol=1e-4)
        chunk, streams = Chunk(IDS[1:-1], 0, 20, [[0]]), zeros | {"features": ours}
        first = draft.runner.run(Step([chunk], rows, {"states": rows[-1:]}, streams=streams))
        streams = {"features": zeros["features"][:1], "fed_back": first.outputs["states"]}
        second = draft.runner.run(Step([Chunk(IDS[-1:], 18, 20, [[0]])], [0], streams=streams))
    words = whole.get_input_embeddings()(torch.tensor(IDS[1:]))
    states, _ = reference(words[:-1], features, torch.empty(0, words.shape[1]))
    _, logits = reference(words, features, states[-1:])
    np.testing.assert_allclose(np.vstack([first.logits, second.logits]), logits, atol=2e-4)


def replies(engine, **fields):
    usual = {"temperature": 0, "max_tokens": 80, "logprobs": 0, "ignore_eos": True}
    reply = engine.completions.create(prompt=PROMPTS, return_token_ids=True, **usual | fields)
    return [(c.token_ids, c.logprobs and c.logprobs.token_logprobs) for c in reply.choices]


def test_replies_equal_those_without_a_head(pair):
    folder, options, _ = pair
    requests = [{}, {"temperature": 0.3, "seed": 1, "logprobs": None}]
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        expected = [replies(engine, **fields) for fields in requests]
    chain, tree = ({"spec_draft_length": 3, "spec_tree_width": width} for width in (1, 4))
    for shape in ({}, chain, tree):
        with modelbay.Engine(folder, prefill_chunk_size=50, **options, **shape) as engine:
            assert [replies(engine, **fields) for fields in requests] == expected
            counts = engine.metrics()
        assert counts["draft_tokens_total"] > counts["accepted_draft_tokens_total"]
    assert counts["accepted_branches_total"] > 0


def test_a_head_borrows_quantized_weights_of_a_converted_model(tmp_path):
    folder, options, _ = eagle(tmp_path)
    assert tiny.cli("convert", folder, "-q", "q4", "-o", tmp_path / "q4").returncode == 0
    with modelbay.Engine(tmp_path / "q4") as engine:
        expected = replies(engine)
    with modelbay.Engine(
        tmp_path / "q4", spec_draft_length=2, spec_tree_width=2, **options
    ) as engine:
        assert replies(engine) == expected
        assert engine.metrics()["accepted_draft_tokens_total"] > 30


def test_mlcs_flags_serve_with_a_head(tmp_path):
    folder, options, _ = eagle(tmp_path)
    flags = ["--speculative-mode", "eagle", "--additional-models", options["draft_model"]]
    flags += ["-q", "q0f32", "--overrides", "spec_draft_length=3;spec_tree_width=2"]
    request = {"prompt": PROMPTS[1], "temperature": 0, "max_tokens": 30}
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        expected = engine.completions.create(**request).choices[0].text
    with Served(folder, *flags) as server:
        reply = httpx.post(f"{server.url}/v1/completions", json=request, timeout=60).json()
        metrics = httpx.get(f"{server.url}/metrics").text
    assert reply["choices"][0]["text"] == expected
    assert re.search(r"accepted_draft_tokens_total\S* [1-9]", metrics)


@pytest.mark.slow
@pytest.mark.parametrize(
    "where",
    [
        {"pipeline_parallel_stages": 2},
        {"tensor_parallel_shards": 2},
        pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
    ],
    ids=["stages", "shards", "cuda"],
)
@pytest.mark.parametrize("kind", ["eagle", "eagle3", "qwen3.5"])
def test_a_tree_on_workers_and_on_a_card(tmp_path, kind, where):
    if "device" in where and not cards.first_usable_card():
        pytest.skip("There is no usable NVIDIA card.")
    folder, options, _ = KINDS[kind](tmp_path)
    request = {"temperature": 0.3, "seed": 1, "logprobs": None}
    with modelbay.Engine(folder, quantization="q0f32", device="cpu") as engine:
        expected = replies(engine, **request)
    options |= {"spec_draft_length": 3, "spec_tree_width": 4, **where}
    with modelbay.Engine(folder, quantization="q0f32", **options) as engine:
        assert replies(engine, **request) == expected
        assert engine.metrics()["accepted_branches_total"] > 0


def test_refusals_name_the_cause(tmp_path):
    folder, options, _ = eagle3(tmp_path)
    other = tiny.write_llama(tmp_path / "other", vocab_size=320)
    bare = write_example("modelbay-deepseek", tmp_path / "bare", "deepseek-v3")
    for model, given, said in [
        (other, options, "not trained for .* 300 tokens"),
        (folder, options | {"draft_model": other}, "no EAGLE head.*small_draft"),
        (folder, {"speculative_mode": "eagle"}, "draft_model goes together"),
        (folder, {"speculative_mode": "mtp"}, "No plugin has a head .* llama"),
        (bare, {"speculative_mode": "mtp"}, "no head for multi-token prediction"),
    ]:
        with pytest.raises(modelbay.ModelbayError, match=said):
            modelbay.Engine(model, **given)
    config = json.loads((options["draft_model"] / "config.json").read_text())
    del config["eagle_config"]
    tiny.write_json(options["draft_model"] / "config.json", config)
    with pytest.raises(modelbay.ModelbayError, match="block -1, and the model has 2"):
        modelbay.Engine(folder, **options)


def test_a_plugin_with_only_heads_is_checked_from_its_folder():
    done = tiny.cli("plugin", "check", Path(__file__).parents[1] / "plugins/eagle")
    assert done.returncode == 0 and "only draft heads" in done.stdout, done.stderr
