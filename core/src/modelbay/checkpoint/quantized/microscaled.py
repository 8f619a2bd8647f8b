"""MXFP4 weights: 4-bit floats, with a power-of-two scale for each 32."""

import math

from modelbay.checkpoint.quantized.parts import damaged, take, unpack
from modelbay.checkpoint.tensors import Coding, StoredTensor
from modelbay.quantization.formats import GROUP, MXFP4, Quantized
from modelbay.quantization.records import from_e8m0

_CODES, _SCALES = "_blocks", "_scales"
_NOT_A_NUMBER = 255


def join_microscaled(tensors: dict[str, StoredTensor]) -> None:
    """Replace NAME_blocks and NAME_scales by NAME, with one expert's rows after another."""
    for name in [name.removesuffix(_CODES) for name in tensors if name.endswith(_CODES)]:
        codes, scales = (take(tensors, name + part, ["U8"], None) for part in (_CODES, _SCALES))
        if len(scales.shape) < 2 or codes.shape != (*scales.shape, GROUP // 2):
            shapes = f"{list(codes.shape)}, which scales {list(scales.shape)} do not fit"
            raise damaged(codes.name, f"is {shapes}")
        tensors[name] = _matrix(codes, scales)


def _matrix(codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
    rows, groups = math.prod(scales.shape[:-1]), scales.shape[-1]

    def read_codes(start: int, stop: int) -> Quantized:
        packed, powers = (each.array().reshape(rows, -1)[start:stop] for each in (codes, scales))
        if (powers == _NOT_A_NUMBER).any():
            raise damaged(scales.name, "holds NaN")
        return Quantized(MXFP4, unpack(packed, 4), from_e8m0(powers))

    return StoredTensor(
        codes.name,
        (rows, groups * GROUP),
        "BF16",
        lambda start, stop: read_codes(start, stop).values(),
        Coding(MXFP4, GROUP, read_codes),
        outputs_first=True,
    )
