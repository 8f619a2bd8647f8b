"""Who holds what, and what is refused, worked out without Ray."""

import socket
import sys

import attrs
import formats
import numpy as np
import pytest

import modelbay
from modelbay.checkpoint.rows import from_runs, joined_rows
from modelbay.cluster import connection, versions
from modelbay.cluster.cutting import cut_weights
from modelbay.cluster.local import PLACE
from modelbay.cluster.parts import ParallelLayout
from modelbay.cluster.placement import WorkerPlacement
from modelbay.manifest import Call, Cut, Manifest, ParameterInfo, Weight
from modelbay.manifest.inputs import StateTensor
from modelbay.manifest.states import PagedState
from modelbay.quantization.layout import Layout


def manifest(weights, parameters=(), **calls):
    ends = {"embed": None, "blocks": [], "entry_points": {}, "picture": None, "states": []}
    usual = {"plugin": "", "target": "", "windows": [], "widths": {}, "step": None}
    return Manifest(weights=weights, parameters=list(parameters), **usual | ends | calls)


def weights_of(packing):
    """A matrix and its bias."""
    order = {"gated": packing.gated, "stack": packing.stack}
    matrix = {"shape": list(packing.shape), **attrs.asdict(packing, recurse=False)}
    return [
        Weight(parameter="w", layout="panels", dtype="uint32", **matrix),
        Weight(parameter="b", layout="bias", dtype="float32", shape=[packing.padded_rows], **order),
    ]


@pytest.mark.parametrize(
    "kinds",
    [*([format] for format in [*formats.CORE, *formats.PUBLISHED]), [formats.Q4_K, formats.Q6_K]],
    ids=lambda kinds: "+".join(map(str, kinds)),
)
@pytest.mark.parametrize(
    ("gated", "stack", "cut"),
    [
        (False, 1, Cut([(48, 96), (112, 128), (200, 216)], None)),
        (False, 1, Cut([(0, 288)], (288, 560))),
        (True, 1, Cut([(64, 144), (208, 288)], None)),
        (True, 2, Cut([(n + 32, n + 72) for n in range(0, 288, 72)], None)),
    ],
)
def test_a_cut_has_the_very_codes_of_the_whole(tmp_path, kinds, gated, stack, cut):
    sizes = [288 // stack] if len(kinds) == 1 else [120 // stack, 168 // stack]
    ranges = list(zip(sizes, kinds, strict=True))
    stored = [formats.stored((size * stack, 560), format) for size, format in ranges]
    if kinds[0].has_codes:
        stored[0] = attrs.evolve(
            stored[0], exponents=np.resize(np.int8([0, -30, 7]), sizes[0] * stack)
        )
    matrix = joined_rows("w", sizes, [formats.tensor(rows) for rows in stored])
    whole, words = formats.pack(matrix, ranges, gated=gated, stack=stack)
    bias = np.arange(1, 289, dtype="f4")
    padding = np.zeros(-len(words) % 16, "u4")
    np.concatenate([words, padding, formats.packed_bias(bias, whole).view("u4")]).tofile(
        tmp_path / "w"
    )

    taken, (start, stop) = (
        np.concatenate([np.arange(*r) for r in cut.rows]),
        cut.columns or (0, 560),
    )
    infos = [
        ParameterInfo(names=["w"], shape=[288, 560], role="body"),
        ParameterInfo(names=["b"], shape=[288], role=None),
    ]
    own = [
        attrs.evolve(infos[0], shape=[len(taken), stop - start], cut=cut),
        attrs.evolve(infos[1], shape=[len(taken)], cut=Cut(cut.rows, None)),
    ]
    layout = Layout(kinds[0], kinds[0], mixed={"w": whole.ranges})
    part = layout.packing_of(own[0], gated, stack)
    before, after = manifest(weights_of(whole), infos), manifest(weights_of(part), own)
    got = np.zeros(after.weight_offsets[1] + after.weights[1].nbytes, "u1")
    for offset, piece in cut_weights(before, tmp_path / "w", after):
        got[offset:][: piece.nbytes] = piece.reshape(-1).view("u1")
    np.testing.assert_array_equal(
        got[after.weight_offsets[1] :].view("f4"), formats.packed_bias(bias[taken], part)
    )
    # The same rows, packed as a matrix of their own with all the columns.
    rows = from_runs(matrix, [(matrix, first, last - first) for first, last in cut.rows])
    formats_of_rows = [(each.rows, each.format) for each in part.ranges]
    packing, expected = formats.pack(rows, formats_of_rows, gated=gated, stack=stack)
    for ours, theirs in zip(part.sections, packing.sections, strict=True):
        blocks, wanted = (
            array[each.start :][: stack * each.panels * each.panel_words].reshape(
                stack * each.panels, each.blocks, -1
            )
            for array, each in ((got.view("u4"), ours), (expected, theirs))
        )
        np.testing.assert_array_equal(blocks, wanted[:, theirs.blocks - ours.blocks :])
    exponents = got.view("u4")[part.exponents_start :][: part.padded_rows]
    np.testing.assert_array_equal(exponents, expected[packing.exponents_start :])


@pytest.mark.parametrize(
    ("blocks", "head", "stages", "expected"),
    [
        ([34] * 16, 279, 2, [9, 7]),  # Llama 3.2 1B, in megabytes.
        ([2] * 30, 30, 2, [16, 14]),
        ([123] * 32, 558, 2, [16, 16]),
        ([481] * 80, 1116, 4, [20, 20, 20, 20]),
        ([1] * 3, 1000, 3, [1, 1, 1]),
        ([1, 1, 9, 9], 0, 2, [3, 1]),
    ],
)
def test_stages_share_the_blocks_by_cost(blocks, head, stages, expected):
    sizes = [*blocks, head]
    weights = [Weight(parameter="", layout="plain", shape=[size], dtype="uint8") for size in sizes]
    calls = [Call(function="", inputs=[], weights=[n], outputs=[]) for n in range(len(sizes))]
    whole = manifest(weights, blocks=calls[:-1], entry_points={"logits": calls[-1]})
    parts = ParallelLayout(stages).parts(whole)
    assert [len(part.blocks) for part in parts] == expected
    assert sum(part.of(whole).weight_bytes for part in parts) == whole.weight_bytes


def test_no_stage_ends_between_a_shared_cache_and_its_readers():
    weights = [Weight(parameter="", layout="plain", shape=[1], dtype="uint8")] * 6
    blocks = [
        Call(function="", inputs=[StateTensor(state)], weights=[number], outputs=[])
        for number, state in enumerate([0, 1, 2, 1, 2, 3])
    ]
    whole = manifest(weights, blocks=blocks, states=[PagedState((1,), "uint8", None)] * 4)
    assert [list(part.blocks) for part in ParallelLayout(3).parts(whole)] == [
        [0],
        [1, 2, 3, 4],
        [5],
    ]
    with pytest.raises(modelbay.ModelbayError, match=r"share their KV cache.* at most 3"):
        ParallelLayout(4).parts(whole)


@pytest.mark.parametrize(
    ("nodes", "workers", "device", "expected"),
    [
        ([{"CPU": 64}] * 2, 2, "auto", WorkerPlacement({"CPU": 64}, 64, "cpu", 1)),
        ([{"CPU": 64}] * 2, 3, "auto", WorkerPlacement({"CPU": 32}, 32, "cpu", 2)),
        ([{"CPU": 8, "GPU": 2}], 2, "auto", WorkerPlacement({"GPU": 1}, 1, "auto", 1)),
        ([{"CPU": 8, "GPU": 2}], 2, "cpu", WorkerPlacement({"CPU": 4}, 4, "cpu", 2)),
        ([{"CPU": 8, "GPU": 1}], 2, "auto", WorkerPlacement({"CPU": 4}, 4, "cpu", 2)),
        ([{"CPU": 2, PLACE: 99}], 4, "auto", WorkerPlacement({PLACE: 1}, 1, "cpu", 4)),
    ],
)
def test_workers_divide_the_cores_or_take_a_card_each(nodes, workers, device, expected):
    assert WorkerPlacement.plan(nodes, workers, device, None) == expected


@pytest.mark.parametrize(
    ("device", "threads", "message"),
    [
        ("cuda", None, "2 workers need a GPU each, but Ray has 1"),
        ("cuda:1", None, "CUDA_VISIBLE_DEVICES"),
        ("cpu", 4, "nodes have 6, 3 cores"),
    ],
)
def test_a_cluster_that_is_too_small_is_refused(device, threads, message):
    with pytest.raises(modelbay.ModelbayError, match=message):
        WorkerPlacement.plan([{"CPU": 6, "GPU": 1}, {"CPU": 3}], 2, device, threads)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_stages": 3}, "has 2 blocks"),
        ({"pipeline_parallel_stages": 0}, "whole number from 1"),
        ({"ray_address": "ray://head:10001"}, "HOST:PORT"),
        ({"ray_address": "head"}, "HOST:PORT"),
        ({"pipeline_parallel_stages": 2}, r"needs ray, .* modelbay\[ray\]"),
    ],
)
def test_what_cannot_work_is_refused_before_ray_starts(tiny_llama, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(modelbay.ModelbayError, match=message):
        modelbay.Engine(tiny_llama, **options)


def test_an_address_where_nothing_answers_is_refused_at_once():
    with socket.socket() as deaf, pytest.raises(modelbay.ModelbayError, match="No Ray cluster"):
        deaf.bind(("127.0.0.1", 0))
        connection._join(f"127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"modelbay": ("9.0", "")}, "The worker has modelbay 9.0, but this machine has modelbay"),
        ({"modelbay-llama": ("9.0", "")}, "has modelbay-llama 9.0, but"),
        ({"modelbay-llama": None}, "lacks modelbay-llama"),
    ],
)
def test_other_versions_are_named(change, message):
    ours = versions.installed("modelbay-llama")
    versions.check_same("The worker", ours, ours)
    theirs = {name: found for name, found in (ours | change).items() if found}
    with pytest.raises(modelbay.ModelbayError, match=message):
        versions.check_same("The worker", theirs, ours)
