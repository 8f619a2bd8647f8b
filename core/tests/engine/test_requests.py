"""Requests are kept apart from each other, and bounded."""

import shutil

import pytest
import tiny
from safetensors.numpy import save_file

import modelbay
from modelbay.engine.api import in_flight


def test_the_prefix_cache_is_kept_apart_by_user_and_salt(engine):
    ids = tiny.random_ids(140, seed=4821)
    owners = [
        {},
        {"user": "ab"},
        {"cache_salt": "ab"},
        {"user": "a", "cache_salt": "b"},
        {"user": "ab", "cache_salt": ""},
        {"safety_identifier": "ab"},
    ]
    for expected in (0, 128):
        for owner in owners:
            usage = engine.completions.create(prompt=ids, max_tokens=1, **owner).usage
            assert usage.prompt_tokens_details.cached_tokens == expected
    engine.embeddings.create(input=ids, user="embedder")
    usage = engine.completions.create(prompt=ids, max_tokens=1, user="embedder").usage
    assert usage.prompt_tokens_details.cached_tokens == 128


def test_priority_reaches_every_job(engine):
    with engine.completions.create(prompt=["a", "b"], n=2, priority=-3, stream=True) as stream:
        assert [job.priority for job in stream._jobs] == [-3] * 4


def test_an_id_names_one_request_at_a_time(engine):
    fields = {"prompt": "a", "request_id": "twice", "max_tokens": 2}
    first = engine.completions.create(stream=True, **fields)
    with pytest.raises(modelbay.RequestError, match="still in flight"):
        engine.completions.create(**fields)
    engine.abort("twice")
    with pytest.raises(modelbay.ModelbayError, match="aborted"):
        list(first)
    assert [engine.completions.create(**fields).id for _ in range(2)] == ["twice"] * 2


@pytest.mark.parametrize("limit", ["MAX_SEQUENCES", "MAX_PROMPT_TOKENS"])
def test_waiting_work_is_bounded(engine, monkeypatch, limit):
    monkeypatch.setattr(in_flight, limit, 10)
    fields = {"prompt": [1], "n": 4, "max_tokens": 1, "stream": True}
    streams = [engine.completions.create(**fields) for _ in range(2)]
    with pytest.raises(modelbay.RequestError, match="Wait for some replies"):
        engine.completions.create(**fields)
    list(streams[0])
    assert len(list(engine.completions.create(**fields))) == 4


def test_outputs_that_are_not_numbers_are_an_error(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tensors = tiny.llama_tensors(tiny.LLAMA)
    tensors["model.norm.weight"][:] = 3e38
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        with pytest.raises(modelbay.ModelbayError, match="not a number"):
            engine.embeddings.create(input="ab")
        with pytest.raises(modelbay.ModelbayError, match="not a number"):
            tiny.prompt_logprobs(engine, [1, 2, 3])
