"""Who holds what, and what is refused, worked out without Ray."""

import socket
import sys

import attrs
import formats
import numpy as np
import pytest

import modelbay
from modelbay.cluster import connection, versions
from modelbay.cluster.cutting import cut_weights
from modelbay.cluster.local import PLACE
from modelbay.cluster.parts import Split
from modelbay.cluster.placement import Placement
from modelbay.manifest import Call, Cut, Manifest, ParameterInfo, Weight
from modelbay.quantization import panels
from modelbay.quantization.formats import Format, Quantized


def manifest(weights, parameters=(), **calls):
    ends = {"embed": None, "blocks": [], "finish": None, "head": None, "picture": None}
    usual = {"plugin": "", "target": "", "picture_inputs": {}}
    return Manifest(weights=weights, parameters=list(parameters), **usual | ends | calls)


def packed(matrix, rows, format, gated, stack):
    """Some rows of a matrix, packed as a matrix of their own."""

    def panel(taken):
        if not isinstance(matrix, Quantized):
            return panels.pack(matrix[taken], format)
        zeros = None if matrix.zeros is None else matrix.zeros[taken]
        own = Quantized(matrix.codes[taken], matrix.scales[taken], matrix.group, zeros)
        return panels.pack(own, format)

    spans = panels.panel_rows(len(rows), gated, stack)
    return np.concatenate([panel(rows[start:stop]) for start, stop in spans])


@pytest.mark.parametrize("format", Format)
@pytest.mark.parametrize(
    ("gated", "stack", "cut"),
    [
        (False, 1, Cut([(48, 96), (112, 128), (200, 216)], None)),
        (False, 1, Cut([(0, 288)], (64, 160))),
        (True, 1, Cut([(64, 144), (208, 288)], None)),
        (True, 2, Cut([(n + 32, n + 72) for n in range(0, 288, 72)], None)),
    ],
)
def test_a_cut_has_the_very_codes_of_the_whole(tmp_path, format, gated, stack, cut):
    matrix = formats.stored(np.random.default_rng(0).standard_normal((288, 160), "f4"), format)
    whole = packed(matrix, np.arange(288), format, gated, stack)
    whole.tofile(tmp_path / "weights")
    rows = np.concatenate([np.arange(*span) for span in cut.rows])
    expected = packed(matrix, rows, format, gated, stack)[:, 2 if cut.columns else 0 :]

    info = ParameterInfo(names=["w"], shape=[288, 160], role="body")
    form = {"parameter": "w", "layout": format.value, "gated": gated, "stack": stack}
    before = manifest([Weight(shape=list(whole.shape), dtype="uint32", **form)], [info])
    weight = Weight(shape=list(expected.shape), dtype="uint32", **form)
    after = manifest([weight], [attrs.evolve(info, cut=cut)])
    pieces = [piece for _, piece in cut_weights(before, tmp_path / "weights", after)]
    fields = [
        a.view(panels.record_dtype(format))[..., 0] for a in (np.concatenate(pieces), expected)
    ]
    for number, (start, stop) in enumerate(panels.panel_rows(len(rows), gated, stack)):
        for name in fields[0].dtype.names:  # What lies in the padding is never read.
            got, wanted = (each[name][number, ..., : stop - start] for each in fields)
            assert got.tobytes() == wanted.tobytes()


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
    calls = [Call(function="", inputs=[], weights=[number]) for number in range(len(sizes))]
    whole = manifest(weights, blocks=calls[:-1], head=calls[-1])
    parts = Split(stages).parts(whole)
    assert [len(part.blocks) for part in parts] == expected
    assert sum(part.of(whole).weight_bytes for part in parts) == whole.weight_bytes


@pytest.mark.parametrize(
    ("nodes", "workers", "device", "expected"),
    [
        ([{"CPU": 64}] * 2, 2, "auto", Placement({"CPU": 64}, 64, "cpu", 1)),
        ([{"CPU": 64}] * 2, 3, "auto", Placement({"CPU": 32}, 32, "cpu", 2)),
        ([{"CPU": 8, "GPU": 2}], 2, "auto", Placement({"GPU": 1}, 1, "auto", 1)),
        ([{"CPU": 8, "GPU": 2}], 2, "cpu", Placement({"CPU": 4}, 4, "cpu", 2)),
        ([{"CPU": 8, "GPU": 1}], 2, "auto", Placement({"CPU": 4}, 4, "cpu", 2)),
        ([{"CPU": 2, PLACE: 99}], 4, "auto", Placement({PLACE: 1}, 1, "cpu", 4)),
    ],
)
def test_workers_divide_the_cores_or_take_a_card_each(nodes, workers, device, expected):
    assert Placement.plan(nodes, workers, device, None) == expected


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
        Placement.plan([{"CPU": 6, "GPU": 1}, {"CPU": 3}], 2, device, threads)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_shards": 4}, "6 heads and 2 key/value heads .* Choose from 1, 2, 6,"),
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
