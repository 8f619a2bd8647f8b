import collections

import numpy as np
import pytest

from modelbay import ModelbayError
from modelbay.engine.decoding.sampling import Sampler, Sampling

CHANCES = {3: 0.5, 700: 0.25, 255: 0.15, 256: 0.07, 999: 0.03}


def logits():
    row = np.full(1000, -200, np.float32)
    row[list(CHANCES)] = np.log(list(CHANCES.values()))
    return row


@pytest.mark.parametrize(
    ("settings", "kept", "power"),
    [
        ({}, 5, 1),
        ({"temperature": 0.5}, 5, 2),
        ({"top_k": 2}, 2, 1),
        ({"top_p": 0.8}, 3, 1),
        ({"top_p": 0}, 1, 1),
        ({"min_p": 0.1}, 4, 1),
        ({"top_k": 3, "top_p": 0.8}, 2, 1),
    ],
)
def test_frequencies(settings, kept, power):
    sampler = Sampler(Sampling(seed=1, **settings), [])
    counts = collections.Counter(sampler.choose(logits()) for _ in range(3000))
    weights = {token: chance**power for token, chance in list(CHANCES.items())[:kept]}
    assert counts.keys() <= weights.keys()
    for token, weight in weights.items():
        assert counts[token] / 3000 == pytest.approx(weight / sum(weights.values()), abs=0.025)


def test_penalties_and_bias_shift_the_logits():
    sampling = Sampling(
        temperature=0,
        repetition_penalty=2,
        frequency_penalty=0.5,
        presence_penalty=0.25,
        logit_bias={4: 3},
    )
    sampler, row = Sampler(sampling, [0, 1]), np.array([4, -4, 4, 1, 1], np.float32)
    sampler.record(2)
    sampler.record(2)
    assert sampler.choose(row) == 4
    assert list(row) == [2, -8, 0.75, 1, 4]


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(ModelbayError, match="not a number"):
        Sampler(Sampling(), []).choose(np.array([1, np.nan], np.float32))
