import attrs
import numpy as np
import pytest
import tiny

import modelbay
from modelbay.manifest import ParameterInfo
from modelbay.plugin import Precision, Role
from modelbay.quantization.calibrated import Calibration, in_blocks
from modelbay.quantization.formats import FLOAT16, FLOAT32, INT4, INT8, in_groups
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


@pytest.mark.parametrize("columns", [40, 800])
def test_calibration_lowers_the_error_on_inputs_that_it_has_not_seen(columns):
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
    calibrated = Calibration.from_moments(blocks @ blocks.mT).quantize(weights)
    plain, better = (
        np.square(unseen @ (each.values()[:, :columns] - weights).T).mean()
        for each in (round_nearest(weights, INT4), calibrated)
    )
    assert better < plain / 3
    assert -8 <= calibrated.codes.min() < calibrated.codes.max() <= 7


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
    assert formats("tower.fc.weight", "vision") == formats("lm_head.weight", "head") == [8, 32]
    assert [default_scheme(count).name for count in (999_999_999, 10**9)] == ["q8", "q4"]


@pytest.mark.parametrize("name", SCHEMES)
def test_a_sensitive_matrix_is_float16_or_better(name):
    gate = ParameterInfo(names=["gate.weight"], shape=[16, 64], role=Role.SENSITIVE.value)
    assert SCHEMES[name].layout.format_of(gate) in (FLOAT16, FLOAT32)
