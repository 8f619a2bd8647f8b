"""The quantizations that search their scales and mix formats, and the measure of their loss."""

import json

import attrs
import gguf_files
import numpy as np
import pytest
import tiny

import modelbay
from modelbay.manifest import ParameterInfo
from modelbay.plugin import Precision
from modelbay.quantization import formats
from modelbay.quantization.checks import conformed
from modelbay.quantization.exponents import round_in_range
from modelbay.quantization.rounding import round_nearest
from modelbay.quantization.schemes import SCHEMES
from modelbay.quantization.search import nearest_levels, round_searched
from modelbay.runtime.device import Device
from modelbay.testing.running import PROSE

SEARCHED = [
    formats.NORMAL4_BLOCKS,
    formats.INT5_BLOCKS,
    formats.INT6_BLOCKS,
    formats.INT6_FINE_BLOCKS,
    formats.INT5,
]


@pytest.mark.parametrize("format", SEARCHED, ids=str)
def test_the_search_loses_less_than_plain_rounding_on_rows_of_any_size(format):
    random = np.random.default_rng(0)
    weights = random.standard_t(8, (300, 300)).astype("f4")
    weights[:, 64:128], weights[7] = 0, 0
    sizes = 10.0 ** np.linspace(-20, 25, 300, dtype="f4")[:, None]
    rounded = round_in_range(weights * sizes, format, lambda rows: round_searched(rows, format))
    conformed(attrs.evolve(rounded, exponents=None), format, weights.shape)
    errors = rounded.values() / sizes - weights
    assert errors.std() < 0.97 * (round_nearest(weights, format).values() - weights).std()
    assert not errors[weights == 0].any()


def test_a_tables_nearest_level_is_found():
    values, table = np.linspace(-40, 40, 7919, dtype="f4"), np.array(formats.NORMAL4_BLOCKS.table)
    found = nearest_levels(values, formats.NORMAL4_BLOCKS)
    np.testing.assert_array_equal(
        abs(found - values), abs(values[:, None] - table).min(1).astype("f4")
    )


def decoder(width, inner, keys, layers, tied):
    shapes = {"qkv": (width + 2 * keys, width), "o": (width, width)}
    shapes |= {"gate_up": (2 * inner, width), "down": (width, inner)}
    table = ParameterInfo(
        names=["embed", "head"][: 1 + tied], shape=[50000, width], role="embedding"
    )
    head = ParameterInfo(names=["head"], shape=[50000, width], role="head")
    blocks = [
        ParameterInfo(names=[f"layers.{layer}.{name}"], shape=list(shape), role="body")
        for layer in range(layers)
        for name, shape in shapes.items()
    ]
    return [table, *blocks, *[head] * (not tied)]


def layout_of(name, parameters, **changes):
    return SCHEMES[name].mixture.applied(attrs.evolve(SCHEMES[name].layout, **changes), parameters)


@pytest.mark.parametrize("name, usual", [("q4_mixed", 4.5), ("q5", 5.5), ("q6", 6.5625)])
@pytest.mark.parametrize(
    "shape",
    [(2048, 8192, 2048, 24, True), (4096, 14336, 1024, 32, False), (3584, 18944, 512, 28, False)],
)
def test_none_is_larger_than_llama_cpps_k_type(name, usual, shape):
    """Those give 6.5625 bits to the head, and to the values and `down` in half of the blocks."""
    width, inner, keys, layers, _ = shape
    parameters = decoder(*shape)
    raised = 50000 * width + layers * width * (inner + keys) / 2
    theirs = (usual * sum(each.size for each in parameters) + (6.5625 - usual) * raised) / 8
    assert 0.97 * theirs < sum(map(layout_of(name, parameters).bytes_of, parameters)) <= theirs


def test_small_matrices_and_outer_blocks_get_the_extra_bit():
    parameters = decoder(2048, 8192, 2048, 10, False)
    layout = layout_of("q4_mixed", parameters, least={"layers.0.o": Precision.AT_LEAST_8_BITS})
    bits = {each.names[0]: layout.format_of(each).bits for each in parameters}
    assert {bits[f"layers.{n}.down"] for n in range(10)} == {5}
    assert [bits[f"layers.{n}.gate_up"] for n in range(10)] == [4] * 9 + [5]
    assert [bits[name] for name in ("embed", "head", "layers.0.o", "layers.4.qkv")] == [4, 6, 8, 5]
    layout = layout_of("q5", parameters := decoder(2048, 8192, 2048, 10, True))
    down = [layout.format_of(each).bits for each in parameters if "down" in each.names[0]]
    assert down == [5] * 9 + [6]


def test_no_row_is_padded_to_a_block():
    parameters = decoder(576, 1536, 192, 4, True)
    layout = layout_of("q4_mixed", parameters)
    assert all(bool(layout.format_of(p).block) == (p.shape[1] == 1536) for p in parameters)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("wide"), **gguf_files.WIDE)


def quality(command, *arguments):
    said = command("bench", *arguments, "--quality", "--tokens", 200, "--json")
    return json.loads(said[said.index("{") :])


def test_more_bits_lose_less_and_a_converted_folder_loses_the_same(wide, command, tmp_path):
    four, six = (quality(command, wide, "-q", name) for name in ("q4_mixed", "q6"))
    assert 0 < 4 * six["kl_divergence"] < four["kl_divergence"]
    assert four["weight_bytes"] < six["weight_bytes"]

    ids = modelbay.load_tokenizer(wide).encode(PROSE.read_text(), add_special_tokens=False)[:200]
    with modelbay.Engine(wide, quantization="q4_mixed") as engine:
        opening = modelbay.load_tokenizer(wide).encode("")
        loss = -np.mean(tiny.prompt_logprobs(engine, opening + ids)[16:])
    assert four["perplexity"] == pytest.approx(np.exp(loss), rel=1e-3)

    command("convert", wide, "-q", "q4_mixed", "-o", tmp_path / "out")
    assert "Give --reference" in command("bench", tmp_path / "out", "--quality", status=1)
    converted = quality(command, tmp_path / "out", "--reference", wide)
    assert converted["kl_divergence"] == four["kl_divergence"]


def test_inspect_recommends_the_best_that_fits(wide, command, monkeypatch):
    def report(free):
        monkeypatch.setattr(Device, "free_memory", lambda _: free)
        said = command("inspect", wide, "--json")
        return json.loads(said[said.index("{") :])

    roomy = report(1 << 30)
    assert roomy["recommended_quantization"] == "q8"
    tight = (roomy["memory"]["q5"] + roomy["state"]["kv_cache"] + 100) / 0.85
    assert report(tight)["recommended_quantization"] == "q5"
    assert report(1000)["recommended_quantization"] is None
