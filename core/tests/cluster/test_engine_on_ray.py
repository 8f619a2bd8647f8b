"""Stages and shards on a cluster of two nodes."""

import json

import formats
import numpy as np
import psutil
import pytest
import tiny
from served import is_alive, wait_for

import modelbay
from modelbay.cluster import versions
from modelbay.plugin import hookimpl

pytestmark = pytest.mark.cluster

PROMPTS = [list(range(n, n + length)) for n, length in enumerate((200, 3, 90, 1))]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}


def replies(engine, **more):
    choices = engine.completions.create(prompt=PROMPTS, **GREEDY | more).choices
    return [(choice.token_ids, choice.logprobs.token_logprobs) for choice in choices]


def prompt_scores(engine):
    return np.concatenate([scores[1:] for _, scores in replies(engine, max_tokens=0, echo=True)])


def processes(engine):
    return [psutil.Process(worker["pid"]) for worker in engine._model.report_workers()]


def kill_in_a_stream(engine, number, message):
    workers, before = processes(engine), replies(engine, max_tokens=3)
    stream = engine.completions.create(prompt="a", max_tokens=1000, stream=True, **GREEDY)
    next(stream)
    workers[number].kill()
    with pytest.raises(modelbay.ModelbayError, match=message):
        list(stream)
    wait_for(lambda: not any(map(is_alive, workers)))
    assert replies(engine, max_tokens=3) == before


def test_stages_reply_as_one_process_does_also_after_one_is_killed(tiny_llama, engine, cluster):
    options = {"pipeline_parallel_stages": 2, "prefill_chunk_size": 64, "threads": 1}
    with modelbay.Engine(
        tiny_llama, quantization="q8", ray_address=cluster.address, **options
    ) as staged:
        assert replies(staged, max_tokens=8) == replies(engine, max_tokens=8)
        assert replies(staged, max_tokens=0, echo=True) == replies(engine, max_tokens=0, echo=True)
        assert staged.embeddings.create(input="a").data == engine.embeddings.create(input="a").data
        shaped = {"prompt": "a", "seed": 1, "max_tokens": 8, "logit_bias": {97: 3}, "top_p": 0.9}
        texts = [each.completions.create(**shaped).choices[0].text for each in (staged, engine)]
        assert texts[0] == texts[1]

        workers = staged._model.report_workers()
        assert len({worker["node"] for worker in workers}) == 2
        held = {
            json.loads(file.with_name("about.json").read_text())["form"]: file.stat().st_size
            for home in cluster.homes
            for file in home.glob("weights/*/weights.bin")
        }
        for worker in workers:
            assert held[f"q8, {worker['part']}"] < 0.55 * engine._model.manifest.weight_bytes
        kill_in_a_stream(staged, 0, "The worker for stage 1 of 2 on 127.0.0.1 was lost")


def test_shards_of_quantized_weights_agree_also_after_one_is_killed(tmp_path, cluster):
    pytest.importorskip("torch")
    # Matrices are cut at multiples of 32, so only such sizes fall into equal halves.
    model = tiny.write_llama(tmp_path, num_attention_heads=8, intermediate_size=192)
    options = {"tensor_parallel_shards": 2, "threads": 1, "ray_address": cluster.address}
    with modelbay.Engine(model, quantization="q0f32") as unrounded:
        truth = prompt_scores(unrounded)
    with (
        modelbay.Engine(model, quantization="q8") as engine,
        modelbay.Engine(model, quantization="q8", **options) as sharded,
    ):
        split, whole = (np.abs(prompt_scores(each) - truth) for each in (sharded, engine))
        assert split.mean() < 1.2 * whole.mean()
        assert split.max() < 2 * whole.max()
        for worker in sharded._model.report_workers():
            assert worker["weight_bytes"] < 0.55 * engine._model.manifest.weight_bytes
        kill_in_a_stream(sharded, 1, "The worker for shard 2 of 2 on 127.0.0.1 was lost")


def test_shards_cut_matrices_that_have_a_format_for_each_range(tiny_llama, cluster, monkeypatch):
    pytest.importorskip("torch")
    hook = hookimpl(lambda: [formats.MIXED], specname="quantizations")
    monkeypatch.setattr("modelbay_llama.quantizations", hook, raising=False)
    options = {"tensor_parallel_shards": 2, "ray_address": cluster.address}
    with (
        modelbay.Engine(tiny_llama, quantization="mixed", threads=1) as whole,
        modelbay.Engine(tiny_llama, quantization="mixed", threads=1, **options) as sharded,
    ):
        # Only the groups in which activations are rounded differ.
        assert np.abs(prompt_scores(sharded) - prompt_scores(whole)).mean() < 0.03


def test_closing_ends_a_wait_for_a_frozen_worker(tiny_llama, cluster):
    engine = modelbay.Engine(tiny_llama, quantization="q8", ray_address=cluster.address)
    (worker,) = processes(engine)
    stream = engine.completions.create(prompt="a", max_tokens=1000, stream=True, **GREEDY)
    next(stream)
    worker.suspend()
    engine.close()
    with pytest.raises(modelbay.ModelbayError, match="was closed"):
        list(stream)
    wait_for(lambda: not is_alive(worker))


def test_a_worker_with_other_code_is_refused_by_name(tiny_llama, cluster, monkeypatch):
    ours = versions.installed("modelbay-llama")
    version = ours["modelbay-llama"][0]
    monkeypatch.setattr(versions, "installed", lambda _: ours | {"modelbay-llama": (version, "")})
    message = "on 127.0.0.1 has other code under the name modelbay-llama"
    with pytest.raises(modelbay.ModelbayError, match=message):
        modelbay.Engine(tiny_llama, quantization="q8", ray_address=cluster.address)
