"""What the kernel that chooses tokens must pass on every target. See `kernel_checks`."""

import types

import attrs
import numpy as np
from kernel_checks import normal

from modelbay.engine.decoding.sampling import Sampler, Sampling
from modelbay.manifest.inputs import Adjustments, Draws, TokenMasks
from modelbay.runtime.inputs import StepArrays
from modelbay.runtime.step import Chunk, Draw, Step


def choose(run, logits, draws):
    step = Step([Chunk([0] * len(draws), 0, 1, [])], draws=dict(enumerate(draws)))
    arrays = StepArrays(step, types.SimpleNamespace(windows=[]), None, logits.shape[1], False)
    tables = [arrays.make(each) for each in (Draws(), Adjustments(), TokenMasks())]
    return run(logits.copy(), *tables, np.zeros(len(draws), "i4")).tolist()


def same_tokens_as_the_sampler(kernels, load, vocabulary):
    (run,) = load(kernels.choose_tokens(vocabulary))
    logits = normal(0, 24 if vocabulary < 1000 else 6, vocabulary) * 3 - 8
    logits[0, [270, 290]], logits[1, :256], logits[2, -1] = 5, -np.inf, 30
    likely = np.argsort(-logits)[:, :5]
    mask = np.random.default_rng(0).random(vocabulary) < 0.2
    penalties = {"repetition_penalty": 3, "frequency_penalty": 1, "logit_bias": {7: 12.0}}
    for more in (
        [{}],
        [{"min_p": 0.2}, penalties],
        [{"top_p": 0.6}, {"top_p": 0.0}, {}, {"top_p": 0.99, "min_p": 0.01}, {"top_p": 0.9}],
        [{"top_k": 3}, {"top_k": 40, "top_p": 0.8} | penalties, {"top_k": 10**6}, {"top_p": 0.5}],
    ):
        draws, expected = [], []
        for row, own in enumerate(logits.copy()):
            temperature = [0, 1, 0.7, 1e-4, 2, 1.5][row % 6]
            settings = Sampling(seed=3, temperature=temperature, **more[row % len(more)])
            sampler = Sampler(settings, likely[row, :2].tolist(), row)
            for token in likely[row, [1, 2, 2, 4]].tolist():
                sampler.record(token)
            masked = len(more) > 1 and row % 3 == 1
            allowed = np.packbits(mask, bitorder="little") if masked else None
            draws.append(attrs.evolve(sampler.plan(0), allowed=allowed))
            expected.append(sampler.choose(np.where(mask | (not masked), own, -np.inf)))
        assert choose(run, logits, draws) == expected
    logits[0, 7], logits[1, -1], logits[2] = -np.nan, np.inf, -np.inf
    for draw in (Draw(), Draw(sharpness=1, top_k=1, top_p=0.5)):
        assert choose(run, logits[:4], [draw] * 4) == [-1, -1, -1, logits[3].argmax()]


def exact_distribution(kernels, load):
    (run,) = load(kernels.choose_tokens(600))
    logits, count = normal(0, 600) * 2, 600
    sampler = Sampler(Sampling(seed=1, temperature=1.5, top_k=40, top_p=0.5), [])
    drawn = choose(run, np.tile(logits, (count, 1)), [sampler.plan(n) for n in range(count)])
    order = np.argsort(-logits)[:40]
    chances = np.exp(logits[order] / 1.5) / np.exp(logits[order] / 1.5).sum()
    kept = np.cumsum(chances) - chances < 0.5
    expected, seen = chances[kept] / chances[kept].sum() * count, np.bincount(drawn, minlength=600)
    assert set(drawn) == set(order[kept]) and 8 < kept.sum() < 16
    # With 14 degrees of freedom, chi-squared exceeds this once in a thousand times.
    assert ((seen[order[kept]] - expected) ** 2 / expected).sum() < 36.1
