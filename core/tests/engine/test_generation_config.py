"""A request that says nothing is decoded as transformers decodes that checkpoint."""

import shutil

import numpy as np
import pytest
import tiny

import modelbay
from modelbay.checkpoint.folder import Folder
from modelbay.engine.decoding.generation_config import read_generation_config
from modelbay.engine.decoding.sampling import Sampler, Sampling
from modelbay.fields import Fields

SAMPLES = {"do_sample": True}


def sampling(folder, config, file="generation_config.json", **request):
    tiny.write_json(folder / file, config)
    return read_generation_config(Folder(folder)).for_request(Fields(request), 12)


@pytest.mark.parametrize(
    ("config", "asked", "expected"),
    [
        ({}, {}, {"temperature": 0}),
        ({"temperature": 0.6, "top_p": 0.9}, {"seed": 1}, {"temperature": 0, "seed": 1}),
        ({"temperature": 0.6, "top_k": 1}, {"temperature": 1}, {}),
        ({}, {"top_p": 1}, {"temperature": 0}),
        ({}, {"top_p": 0.5}, {"top_p": 0.5}),
        (SAMPLES, {}, {"top_k": 50}),
        (SAMPLES, {"temperature": 0.5}, {"temperature": 0.5}),
        (SAMPLES | {"top_k": 20}, {"temperature": 2}, {"temperature": 2, "top_k": 20}),
        ({"repetition_penalty": 1.5}, {}, {"temperature": 0, "repetition_penalty": 1.5}),
        ({"repetition_penalty": 1.5}, {"temperature": 0}, {"temperature": 0}),
        ({"num_beams": 4}, {"temperature": 0}, {"temperature": 0}),
    ],
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_defaults_and_what_a_request_changes(tmp_path, file, config, asked, expected):
    assert sampling(tmp_path, config, file, **asked) == Sampling(**expected)


@pytest.mark.parametrize(
    "config",
    [
        {"num_beams": 4},
        {"guidance_scale": 3.0},
        {"suppress_tokens": "3"},
        {"bad_words_ids": [3]},
        {"sequence_bias": [[[], 1.0]]},
        {"min_length": 0.5},
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, config):
    with pytest.raises(modelbay.ModelbayError, match=next(iter(config))):
        sampling(tmp_path, config)


BANS = [
    {"suppress_tokens": [1, 2, 99], "begin_suppress_tokens": [0, 3, 4, 5, 6]},
    {"bad_words_ids": [[3], [11], [4, 5], [4, 6], [1, 1], [5, 1, 2], [0, 7]]},
    {"sequence_bias": [[[2], 1.0], [[2, 3], 4.0], [[1, 4], -9.0]], "repetition_penalty": 1.7},
    {"no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 3, "min_new_tokens": 30},
    {"min_length": 30},
]
FILTERS = [
    {"typical_p": 0.6, "temperature": 0.8},
    {"epsilon_cutoff": 0.08, "top_k": 9},
    {"eta_cutoff": 0.2, "top_p": 0.95, "min_p": 0.02},
]


@pytest.mark.parametrize("config", BANS + [SAMPLES | each for each in FILTERS], ids=str)
def test_tokens_are_chosen_as_by_transformers(tmp_path, config):
    torch = pytest.importorskip("torch")
    from transformers import GenerationConfig, GenerationMixin, GPT2Config

    config = config | {"eos_token_id": 11}
    theirs, host = GenerationConfig(**config), GenerationMixin()
    theirs._eos_token_tensor, host.config = torch.tensor([11]), GPT2Config()
    tokens, random = [4, 5, 1], np.random.default_rng(0)
    process = host._get_logits_processor(theirs, len(tokens), device="cpu")
    sampler = Sampler(sampling(tmp_path, config, seed=0), tokens, stop_tokens=[11])
    assert sampler.plan(0) is None  # No device may choose for it.
    for _ in range(4 if "do_sample" in config else 50):
        row = random.normal(size=12).astype(np.float32)
        scores = process(torch.tensor([tokens]), torch.tensor(row)[None])[0].numpy()
        if "do_sample" in config:
            drawn = {sampler.choose(row.copy()) for _ in range(400)}
            assert drawn == set(np.flatnonzero(np.isfinite(scores)))
        else:
            tokens.append(sampler.choose(row))
            assert tokens[-1] == scores.argmax()
            sampler.record(tokens[-1])


def test_an_engine_follows_its_checkpoint(engine, tiny_llama, tmp_path):
    def tokens(engine, **request):
        reply = engine.completions.create(prompt="Once", return_token_ids=True, **request)
        return reply.choices[0].token_ids

    greedy = tokens(engine, max_tokens=6, temperature=0)
    assert tokens(engine, max_tokens=6) == greedy != tokens(engine, max_tokens=6, temperature=1)
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    config = {"suppress_tokens": [*greedy, ord("a")], "max_new_tokens": 5, "stop_strings": "!"}
    tiny.write_json(folder / "generation_config.json", config)
    with modelbay.Engine(folder, quantization="q8") as own:
        for asked in ({}, {"temperature": 0}):
            assert len(found := tokens(own, **asked)) == 5 and not set(found) & set(greedy)
        assert tokens(own, regex="a") == [ord("a")]
        assert tokens(own, logit_bias={ord("!"): 100}) == [ord("!")]
