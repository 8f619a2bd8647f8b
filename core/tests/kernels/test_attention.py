"""Paged attention against NumPy."""

import definitions
import numpy as np
import pytest

from modelbay.compiler.kernels.cpu.attention import attention
from modelbay.compiler.kernels.cpu.pages import page_shape
from modelbay.compiler.kernels.forms import Form
from modelbay.layers.operations import Attend
from modelbay.plugin import Rope
from modelbay.target import choose_isa

LENGTH = 600


def check(build, isa, attend, dtype):
    random = np.random.default_rng(0)
    width = (attend.heads + 2 * attend.kv_heads) * attend.head_dim
    qkv = random.normal(size=(LENGTH, width)).astype(np.float32)
    positions = np.arange(LENGTH)
    angles = Rope(dims=attend.rotated).angles(positions, positions)
    run = build(attention(isa, attend, dtype, Form.PLAIN), isa)
    table = random.permutation(12)[None, :10].astype(np.int32)

    def in_chunks(*ends):
        pages = np.full((12, *page_shape(attend)), np.nan, dtype)  # Unwritten slots must not count.
        results = []
        for start, end in zip((0, *ends), ends, strict=False):
            rows = np.stack([positions, 0 * positions], 1)[start:end].astype(np.int32)
            out = np.zeros((end - start, attend.heads * attend.head_dim), np.float32)
            results.append(run(qkv[start:end], rows, table, pages, angles[start:end], out))
        return np.concatenate(results)

    whole = in_chunks(LENGTH)
    tolerance = 1e-5 if dtype == "float32" else 4e-3
    np.testing.assert_allclose(whole, definitions.attention(attend, qkv, angles), atol=tolerance)
    np.testing.assert_array_equal(in_chunks(1, 64, 255, 256, 257, 530, 537, 599, 600), whole)


def test_every_instruction_set_on_awkward_sizes(build, isa):
    attend = Attend(heads=6, kv_heads=2, head_dim=20, scale=0.2, rotated=10, window=300)
    check(build, isa, attend, "float32")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "more"),
    [
        (7, 1, 64, {}),
        (2, 2, 80, {"rotated": 32}),
        (2, 1, 96, {"window": 37}),
        (16, 1, 128, {"rotated": 64, "interleaved": True}),
        (4, 1, 256, {"softcap": 2.0}),
    ],
)
def test_usual_head_sizes_on_a_float16_cache(build, heads, kv_heads, size, more):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": size, "rotated": size}
    check(build, choose_isa(), Attend(scale=size**-0.5, **sizes | more), "float16")
