import attrs
import formats
import numpy as np
import pytest
import tiny

import modelbay
from modelbay.checkpoint.mapping import apply_rules
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.manifest import ParameterInfo
from modelbay.pipeline.weights.tensors import decoded, in_formats
from modelbay.plugin import Format, Fuse, Precision, Role, Stack
from modelbay.quantization.calibrated import Calibration, in_blocks
from modelbay.quantization.formats import (
    E4M3,
    FLOAT16,
    FLOAT32,
    INT4,
    INT5_BLOCKS,
    INT8,
    NORMAL4_BLOCKS,
    RowRange,
    in_groups,
)
from modelbay.quantization.rounding import round_nearest
from modelbay.quantization.schemes import SCHEMES, default_scheme


@pytest.mark.parametrize(("format", "steps"), [(INT4, 8), (INT8, 254)])
def test_rounding_stays_within_a_step(format, steps):
    random = np.random.default_rng(0)
    for _ in range(100):
        shape, size = random.integers(1, 90, 2), 10.0 ** random.integers(-2, 4)
        rows = (random.standard_t(3, shape) * size * random.integers(0, 2, (shape[0], 1))).astype(
            "f4"
        )
        groups = in_groups(rows)
        errors = np.abs(in_groups(round_nearest(rows, format).values()) - groups)
        assert (errors <= np.abs(groups).max(-1, keepdims=True) / steps * 1.01 + 1e-5).all()


@pytest.mark.parametrize(
    ("columns", "format"),
    [(40, INT4), (800, INT4), (800, NORMAL4_BLOCKS), (300, INT5_BLOCKS)],
    ids=str,
)
def test_calibration_lowers_the_error_on_inputs_that_it_has_not_seen(columns, format):
    random = np.random.default_rng(0)
    mixing = random.normal(size=(columns // 4, columns)) * random.lognormal(size=columns)
    seen, unseen = (
        (
            random.normal(size=(3000, len(mixing))) @ mixing + random.normal(size=(3000, columns))
        ).astype("f4")
        for _ in range(2)
    )
    weights = random.normal(size=(32, columns)).astype(np.float32)
    weights[0] = 0
    blocks = in_blocks(seen)
    calibrated = Calibration.from_moments(blocks @ blocks.mT, len(seen)).quantize(weights, format)
    plain, better = (
        np.square(unseen @ (each.values()[:, :columns] - weights).T).mean()
        for each in (round_nearest(weights, format), calibrated)
    )
    assert better < plain / 3
    assert (calibrated.codes.min(), calibrated.codes.max()) == format.code_range


def test_a_dataset_is_the_users_text(tiny_llama, tmp_path):
    def scores(name, text, **options):
        (tmp_path / name).write_text(text, **options)
        with modelbay.Engine(
            tiny_llama, quantization="q4_calibrated", dataset=tmp_path / name
        ) as e:
            return list(tiny.prompt_logprobs(e, tiny.random_ids(20)))

    text = "Some words. " * 60
    plain = scores("a.txt", text + "\n\n")
    assert scores("b.jsonl", f'{{"text": "{text}"}}\n', encoding="utf-16") == plain
    assert scores("c.txt", "0123456789" * 60) != plain
    with pytest.raises(modelbay.RequestError, match="5 tokens, but calibration needs 512"):
        scores("d.txt", "short")
    with pytest.raises(modelbay.RequestError, match="Line 2 of"):
        scores("e.jsonl", '{"text": "a"}\n[]')


def test_a_plugins_map_only_ever_raises_the_precision():
    least = {Role.VISION: Precision.AT_LEAST_8_BITS, "layers.*.o_proj": Precision.AT_LEAST_16_BITS}

    def formats(name, role):
        matrix = ParameterInfo(names=[name], shape=[32, 32], role=role)
        return [
            attrs.evolve(SCHEMES[scheme].layout, least=least).format_of(matrix).bits
            for scheme in ("q4", "q0f32")
        ]

    assert formats("layers.0.up.weight", "body") == [4, 32]
    assert formats("layers.0.o_proj.weight", "body") == [16, 32]
    assert formats("tower.fc.weight", "vision") == [8, 32]
    assert formats("lm_head.weight", "head") == [6, 32]
    assert [default_scheme(count).name for count in (999_999_999, 10**9)] == ["q8", "q4_mixed"]


@pytest.mark.parametrize("name", SCHEMES)
def test_a_sensitive_matrix_is_float16_or_better(name):
    gate = ParameterInfo(names=["gate.weight"], shape=[16, 64], role=Role.SENSITIVE.value)
    assert SCHEMES[name].layout.format_of(gate) in (FLOAT16, FLOAT32)


def rounded(weights, format):
    given = StoredTensor("w", weights.shape, "F32", lambda start, stop: weights[start:stop])
    return decoded(in_formats(given, [RowRange(len(weights), format)], round_nearest), [format])


@pytest.mark.parametrize("format", [*formats.CORE, *formats.PUBLISHED, *formats.UNUSUAL], ids=str)
def test_any_format_rounds_rows_of_any_size_as_well_as_its_bits_allow(format):
    random = np.random.default_rng(0)
    sizes = 10.0 ** np.linspace(-22, 30, 200, dtype="f4")[:, None]
    weights = random.normal(size=(200, 300)).astype("f4")
    weights[:, 64:128], weights[7] = 0, 0
    errors = (rounded(weights * sizes, format).whole() / sizes - weights).std(axis=1)
    mantissas = {"float8_e4m3fn": 5, "float8_e5m2": 4, "bfloat16": 9, "float16": 12, "float32": 24}
    assert errors.max() < 2.5 * 2.0 ** -mantissas.get(format.name, format.bits)
    assert errors[7] == 0


@pytest.mark.parametrize("format", [INT4, formats.Q4_K, E4M3], ids=str)
def test_imported_float32_scales_beyond_the_range_of_float16_are_kept(format):
    rows, sizes = formats.stored((3, 300), format), np.float32([[2**-40], [1], [2**40]])
    names = [n for n, array in rows.arrays().items() if array.dtype.kind == "f" and n != "codes"]
    rows = attrs.evolve(rows, **{name: getattr(rows, name) * sizes for name in names})
    kept = in_formats(formats.tensor(rows), [RowRange(3, format)], None)
    got = decoded(kept, [format]).whole()
    np.testing.assert_allclose(got / sizes, formats.values(rows) / sizes, atol=1e-6)


def test_parts_in_different_formats_keep_their_codes_through_the_rules():
    kinds = {"gate": formats.Q4_K, "up": formats.Q6_K}
    tensors = {
        f"experts.{n}.{part}.weight": formats.tensor(formats.stored((40, 70), format, n))
        for n in range(3)
        for part, format in kinds.items()
    }
    rules = [Fuse("experts.*.both", parts=("gate", "up")), Stack("experts")]
    (stack,) = apply_rules(tensors, rules).values()
    assert stack.coding.sizes == (40, 40)
    for part, name in zip(stack.coding.parts, kinds, strict=True):
        expected = np.concatenate([tensors[f"experts.{n}.{name}.weight"].whole() for n in range(3)])
        np.testing.assert_allclose(part.coding.read(0, 120).values(), expected, atol=5e-7)
    np.testing.assert_array_equal(
        stack.whole(), np.concatenate([t.whole() for t in tensors.values()])
    )

    tensors["experts.1.up.weight"] = tensors["experts.1.gate.weight"]
    (stack,) = apply_rules(tensors, rules).values()
    assert stack.coding is None  # One kernel reads all experts, so these become floats.


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bits": 1}, "2 to 8 bits"),
        ({"bits": 4.0}, "must be integers"),
        ({"group": 8}, "a group has 16"),
        ({"zeros": True, "minimums": True}, "only one of"),
        ({"table": range(8)}, "a value for each code"),
        ({"table": [np.nan] * 16}, "holds numbers"),
        ({"block": 80, "scale_bits": 4}, "multiple of the group"),
        ({"block": 256}, "scales within a block"),
        ({"scales": "e8m0", "minimums": True}, "neither minimums nor blocks"),
        ({"floats": True}, "only float formats"),
        ({"name": "a/b"}, "letters, digits"),
    ],
)
def test_a_descriptor_that_no_kernel_can_read_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Format(**{"name": "own", "bits": 4} | fields)
