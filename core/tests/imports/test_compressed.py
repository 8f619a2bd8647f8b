"""The integer forms of compressed-tensors. The format's own library writes and decodes them."""

import numpy as np
import pytest
import quantizers
import tiny

import modelbay


def compressing(format, **weights):
    torch = pytest.importorskip("torch")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    args = QuantizationArgs(type="int", **weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=format)
    compressor = BaseCompressor.get_value_from_registry(format)

    def quantizer(weight):
        weight = torch.from_numpy(weight.astype(np.float32))
        groups = weight.reshape(len(weight), -1, args.group_size or weight.shape[1])
        low, high = groups.amin(2), groups.amax(2)
        if weights["strategy"] == "tensor":
            low, high = low.min(), high.max()
        scale, zero = calculate_qparams(low, high, args)
        state = {"weight": weight, "weight_scale": scale.half().float(), "weight_zero_point": zero}
        parts = compressor.compress(state, scheme)
        decoded = compressor.decompress(dict(parts), scheme)["weight"].numpy()
        arrays = {name: part.contiguous().numpy() for name, part in parts.items()}
        return arrays | {"input_scale": np.ones(1, "f4")}, decoded

    groups = {"group_0": scheme.model_dump(mode="json")}
    return quantizer, {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
    }


GROUPS = {"strategy": "group", "group_size": 32}


@pytest.mark.parametrize(
    ("format", "weights", "kept"),
    [
        ("pack-quantized", {"num_bits": 4, **GROUPS}, {"int4"}),
        ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPS}, {"int4_zeros"}),
        ("pack-quantized", {"num_bits": 3, "symmetric": False, **GROUPS}, {"int4_zeros"}),
        ("pack-quantized", {"num_bits": 4, "strategy": "channel"}, {"int4"}),
        ("pack-quantized", {"num_bits": 8, **GROUPS}, {"int8"}),
        ("pack-quantized", {"num_bits": 8, "symmetric": False, **GROUPS}, set()),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}, {"int8"}),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor"}, {"int8"}),
        ("int-quantized", {"num_bits": 8, "symmetric": False, "strategy": "channel"}, set()),
    ],
)
def test_the_weights_are_those_that_the_library_decodes(tmp_path, format, weights, kept):
    coded, plain = quantizers.write_pair(tmp_path, *compressing(format, **weights))
    assert quantizers.assert_same_weights(coded, plain) == kept


def test_it_runs_on_its_codes(tmp_path):
    coded, plain = quantizers.write_pair(
        tmp_path, *compressing("pack-quantized", num_bits=4, **GROUPS)
    )
    scores = []
    for model, quantization in ((coded, None), (plain, "q0f32")):
        with modelbay.Engine(model, quantization=quantization) as engine:
            scores.append(tiny.prompt_logprobs(engine, tiny.random_ids(40)))
    np.testing.assert_allclose(*scores, atol=0.1)


def test_packed_weights_without_their_config_are_refused(tmp_path):
    quantizer, _ = compressing("pack-quantized", num_bits=4, **GROUPS)
    with pytest.raises(modelbay.CheckpointError, match=r"compressed-tensors.*no file says how"):
        quantizers.parameters(quantizers.write_pair(tmp_path, quantizer, None)[0])
