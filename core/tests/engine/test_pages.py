import random

import pytest

from modelbay.engine.batching.pages import PagePool
from modelbay.engine.batching.sequence import Sequence
from modelbay.target import PAGE


@pytest.mark.parametrize("seed", range(20))
def test_a_page_always_holds_its_sequences_own_prefix(seed):
    """Random traffic, with a stand-in for the cache that records what each page was filled for."""
    chance, pool, content, live = random.Random(seed), PagePool(12, 6), {}, []
    reused = 0
    for _ in range(300):
        if live and chance.random() < 0.45:
            pool.release(live.pop(chance.randrange(len(live))))
            continue
        runs = [chance.randrange(2) for _ in range(chance.randint(1, 7))]
        sequence = Sequence(token for token in runs for _ in range(PAGE // 2))
        sequence.long = chance.random() < 0.2
        pool.reuse(sequence, len(sequence.tokens) - 1)
        reused += (cached := len(sequence.pages))
        if not pool.grow(sequence, len(sequence.tokens)):
            pool.release(sequence)
            continue
        for number, page in list(enumerate(sequence.pages))[cached:]:
            content[page] = sequence.long, sequence.tokens[: (number + 1) * PAGE]
        sequence.computed = len(sequence.tokens)
        pool.publish(sequence)
        live.append(sequence)
        for each in live:
            for number, page in enumerate(each.pages):
                assert content[page] == (each.long, each.tokens[: (number + 1) * PAGE])
        assert pool.available == 12 - len({page for each in live for page in each.pages})
    for sequence in live:
        pool.release(sequence)
    assert pool.available == 12
    assert reused > 0
