"""A kernel is generated once for all the libraries that have it."""

import numpy as np
import tiny

import modelbay


def scores(model):
    with modelbay.Engine(model, quantization="q0f32") as engine:
        return tiny.prompt_logprobs(engine, tiny.random_ids(20))


def test_a_relative_reuses_the_kernels_but_not_a_damaged_one(tmp_path, monkeypatch, command):
    monkeypatch.setenv("MODELBAY_HOME", str(home := tmp_path / "home"))
    model = tiny.write_llama(tmp_path / "model")
    expected = scores(model)
    kept = {file: file.stat().st_ino for file in home.glob("kernels/*/" + "?" * 64)}
    smallest = min(kept, key=lambda file: file.stat().st_size)
    whole = smallest.read_bytes()
    smallest.write_bytes(whole[:-200] + bytes(200))
    tiny.edit_json(model / "config.json", max_position_embeddings=777)
    np.testing.assert_array_equal(scores(model), expected)
    assert len(list(home.glob("libraries/*/"))) == 2
    assert [file for file, inode in kept.items() if file.stat().st_ino != inode] == [smallest]
    assert smallest.read_bytes() == whole
