"""Adapters beside the base model, against the model that each is merged into."""

import concurrent.futures
import json

import numpy as np
import pytest
import tiny
from adapters import write_adapter
from quantizers import parameters
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay import cache
from modelbay.pipeline.adapters import open_adapters
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.testing import write_example

IDS = tiny.random_ids(150)
GREEDY = {"prompt": IDS, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


def logprobs(engine, model=None):
    reply = engine.completions.create(model=model, prompt=IDS, max_tokens=0, echo=True, logprobs=0)
    return np.array(reply.choices[0].logprobs.token_logprobs[1:])


def edit(adapter, change):
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    change(tensors)
    save_file(tensors, file)


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    """They differ in their ranks and their matrices. `own` has a template and settings too."""
    root = tmp_path_factory.mktemp("adapters")
    kinds = {"all": ("_proj|lm_head", 4), "some": (r"v_proj|1\.mlp\.up", 11), "own": ("k_proj", 1)}
    made = {
        name: write_adapter(tiny_llama, root / name, modules, rank, seed=rank, size=0.08)
        for name, (modules, rank) in kinds.items()
    }
    tiny.edit_json(made["some"] / "adapter_config.json", use_rslora=True)
    (made["own"] / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    tiny.write_json(made["own"] / "generation_config.json", {"max_new_tokens": 2})
    return made


@pytest.fixture(scope="module")
def live(tiny_llama, folders):
    with modelbay.Engine(tiny_llama, quantization="q8", lora_modules=folders) as running:
        yield running


def test_logprobs_are_those_of_the_merged_model(tiny_llama, folders, tmp_path, command, live):
    command("convert", tiny_llama, "-q", "q0f32", "-o", tmp_path / "base")
    with modelbay.Engine(tmp_path / "base", lora_modules=folders) as engine:
        for name, folder in folders.items():
            command(
                "convert",
                tiny_llama,
                "-q",
                "q0f32",
                "--lora-adapter",
                folder,
                "-o",
                tmp_path / name,
            )
            with modelbay.Engine(tmp_path / name) as merged:
                expected = logprobs(merged)
            effect = np.abs(expected - logprobs(engine)).mean()
            np.testing.assert_allclose(logprobs(engine, name), expected, atol=1e-4)
            # In q8 it strays no further than the base does.
            rounding = np.abs(logprobs(live) - logprobs(engine)).mean()
            assert np.abs(logprobs(live, name) - expected).mean() < 1.3 * rounding < effect


def test_the_base_is_unchanged_and_its_weights_are_shared(live, engine, tiny_llama):
    np.testing.assert_array_equal(logprobs(live), logprobs(engine))
    abouts = (json.loads(file.read_text()) for file in cache.home().glob("weights/*/about.json"))
    assert list(abouts).count({"model": str(tiny_llama), "form": "q8"}) == 1


def test_a_batch_gives_each_its_own_reply_and_the_prefix_cache_keeps_them_apart(live, folders):
    def ask(model, salt):
        return live.completions.create(model=model, cache_salt=salt, **GREEDY)

    def cached(reply):
        return reply.usage.prompt_tokens_details.cached_tokens

    models = [None, *folders]
    alone = [ask(model, "shared") for model in models]
    assert list(map(cached, alone)) == [0] * 4
    assert len({repr(reply.choices) for reply in alone}) == 4
    assert [reply.model for reply in alone[1:]] == models[1:]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, models * 2, ["shared"] * 4 + ["new"] * 4))
    assert [reply.choices for reply in together] == [reply.choices for reply in alone] * 2
    assert list(map(cached, together)) == [128] * 4 + [0] * 4


def test_an_adapters_own_template_and_settings_apply_to_it_alone(live):
    own, other = (live.chat.completions.create(model=name, **CHAT) for name in ("own", "all"))
    assert own.usage.prompt_tokens == 3 < other.usage.prompt_tokens
    assert live.completions.create(model="own", prompt="a", ignore_eos=True).usage.total_tokens <= 4
    assert (
        live.embeddings.create(model="all", input="a").data
        != live.embeddings.create(input="a").data
    )


def test_a_misspelt_name_is_not_answered_by_the_base(live, tiny_llama):
    with pytest.raises(modelbay.RequestError, match=r"Choose from: .*all, some, own"):
        live.chat.completions.create(model="al", **CHAT)
    np.testing.assert_array_equal(logprobs(live, tiny_llama.name), logprobs(live))


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("gpt2", "c_attn|c_fc"),
        ("gpt_neox", "query_key"),
        ("internlm2", "wqkv|w3"),
        ("phi3", "_proj"),
    ],
)
def test_terms_land_where_merging_puts_them(tmp_path, family, modules):
    """These families transpose, regroup or fuse their matrices, or store them fused."""
    base = write_example(f"modelbay-{family.replace('_', '-')}", tmp_path / "base", family)
    folder = str(write_adapter(base, tmp_path / "adapter", modules, turned=family == "gpt2"))
    source = Source.open(base)
    (adapter,) = open_adapters({"a": folder}).values()
    terms = adapter.terms(source.folder, source.rules(), list_parameters(source))
    before = parameters(source)
    for name, merged in parameters(source.with_adapter(folder)).items():
        values = before[name].whole().copy()
        for term in terms.get(name, ()):
            values[term.rows] += term.pair.up.whole() @ term.pair.down.whole() * term.pair.scale
        np.testing.assert_allclose(values, merged.whole(), atol=1e-6, err_msg=name)


def test_a_tied_head_takes_an_adapter_that_was_saved_with_its_copy(tmp_path, command):
    base = tiny.write_llama(tmp_path / "base", tie_word_embeddings=True)
    folder = write_adapter(tiny.write_llama(tmp_path / "untied"), tmp_path / "adapter", "lm_head")
    copy = load_file(base / "model.safetensors")["model.embed_tokens.weight"]
    edit(folder, lambda t: t.update({"base_model.model.lm_head.base_layer.weight": copy}))
    command("convert", base, "-q", "q0f32", "--lora-adapter", folder, "-o", tmp_path / "merged")
    with (
        modelbay.Engine(base, quantization="q0f32", lora_modules={"a": folder}) as engine,
        modelbay.Engine(tmp_path / "merged") as merged,
    ):
        np.testing.assert_allclose(logprobs(engine, "a"), logprobs(merged), atol=1e-4)


def adding(name, *shape):
    return lambda a: edit(a, lambda t: t.update({f"base_model.model.{name}": np.ones(shape, "f4")}))


def narrowed(tensors):
    tensors.update({name: t[:-1] for name, t in tensors.items() if "lora_B" in name})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda a: tiny.edit_json(a / "adapter_config.json", use_dora=True),
            "DoRA.*--lora-adapter",
        ),
        (adding("model.norm.weight", 96), "the whole of model.norm.weight.*--lora-adapter"),
        (adding("model.embed_tokens.lora_embedding_A", 4, 9), "the embedding.*--lora-adapter"),
        (adding("model.layers.0.self_attn.q_proj.lora_B.bias", 9), "lora_B.bias.*--lora-adapter"),
        (adding("model.layers.9.mlp.up_proj.lora_A.weight", 4, 96), "lacks .*lora_B"),
        (lambda a: edit(a, narrowed), "trained on this model"),
        (lambda a: tiny.edit_json(a / "adapter_config.json", r=5), r"imply \[5, 96\]"),
        (lambda a: (a / "adapter_config.json").unlink(), "has no adapter_config.json"),
    ],
)
def test_what_cannot_run_live_is_refused_with_the_way_out(tiny_llama, tmp_path, damage, message):
    damage(folder := write_adapter(tiny_llama, tmp_path / "adapter", "q_proj"))
    with pytest.raises(modelbay.CheckpointError, match=f"(?s)The adapter mine: .*{message}"):
        modelbay.Engine(tiny_llama, quantization="q8", lora_modules={"mine": folder})


@pytest.mark.parametrize(
    ("family", "modules", "message"),
    [("mixtral", "experts", "the experts"), ("llava", r"projector.*linear_1", "pictures")],
)
def test_experts_and_towers_must_be_merged(tmp_path, family, modules, message):
    base = write_example(f"modelbay-{family}", tmp_path / "base")
    folder = write_adapter(base, tmp_path / "adapter", modules)
    with pytest.raises(modelbay.CheckpointError, match=f"(?s){message}.*--lora-adapter"):
        modelbay.Engine(base, quantization="q0f32", lora_modules={"mine": folder})


def test_factors_that_are_not_numbers_are_refused(tiny_llama, folders, tmp_path):
    folder = write_adapter(tiny_llama, tmp_path / "own", "k_proj", 1, size=np.inf)
    with pytest.raises(modelbay.CheckpointError, match="own: It holds NaN or infinity"):
        modelbay.Engine(tiny_llama, quantization="q8", lora_modules=folders | {"own": folder})
