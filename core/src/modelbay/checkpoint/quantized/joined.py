"""Joins the tensors of each quantized matrix into one, and refuses unsupported formats by name."""

from collections.abc import Mapping

from modelbay.checkpoint.quantized.compressed import join_compressed
from modelbay.checkpoint.quantized.declared import DeclaredQuantization, unsupported
from modelbay.checkpoint.quantized.float8 import join_float8
from modelbay.checkpoint.quantized.integers import join_integers
from modelbay.checkpoint.quantized.microscaled import join_microscaled
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError

_UNSUPPORTED_SUFFIXES = {
    ".q_invperm": "EXL2",
    ".trellis": "EXL3",
    ".absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".biases": "MLX",
    ".W_q": "HQQ",
}
"""Tensor name suffixes that reveal an unsupported quantizer."""
_ACTIVATION_SUFFIXES = (
    *(f".{of}_scale" for of in ("input", "output", "activation", "q", "k", "v", "kv", "prob")),
    ".input_scale_ub",
    ".input_zero_point",
)


def join_quantized(
    stored: Mapping[str, StoredTensor], declared: DeclaredQuantization | None
) -> dict[str, StoredTensor]:
    tensors = dict(stored)
    for ending, form in _UNSUPPORTED_SUFFIXES.items():
        if any(name.endswith(ending) for name in tensors):
            raise unsupported(form)
    if declared is not None and declared.method == "compressed":
        join_compressed(tensors)
    elif declared is not None and declared.method == "mxfp4":
        join_microscaled(tensors)
    elif declared is not None and declared.method != "fp8":
        join_integers(tensors, declared)
    for ending, form in ((".qweight", "GPTQ or AWQ"), (".weight_packed", "compressed-tensors")):
        if packed := next((name for name in tensors if name.endswith(ending)), None):
            raise CheckpointError(
                f"The checkpoint is already quantized ({form}, as {packed} shows), but no file "
                'says how. Restore "quantization_config" in config.json, or quantize_config.json.'
            )
    join_float8(tensors, declared.block if declared else ())
    if declared or any(tensor.dtype.startswith("F8") for tensor in stored.values()):
        # Static activation scales are not used: activations are quantized dynamically, if at all.
        return {name: t for name, t in tensors.items() if not name.endswith(_ACTIVATION_SUFFIXES)}
    return tensors
