"""What a checkpoint's config files say about its quantization."""

from typing import Literal

import attrs

from modelbay.errors import CheckpointError
from modelbay.plugin import Checkpoint, Settings
from modelbay.quantization.formats import (
    BFLOAT16,
    E4M3,
    E5M2,
    FLOAT16,
    INT4,
    INT4_ZEROS,
    INT8,
    MXFP4,
    Format,
)
from modelbay.quantization.layout import Layout
from modelbay.quantization.schemes import Scheme

SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where the quantizers wrote their settings before config.json had a place for them."""
_DISPLAY_NAMES = {"bitsandbytes_4bit": "bitsandbytes", "exl2": "EXL2", "exl3": "EXL3"}
_FLOAT_LAYOUTS = ("float-quantized", "naive-quantized")
_INTEGER_LAYOUTS = ("pack-quantized", "int-quantized", "naive-quantized")


@attrs.frozen(kw_only=True)
class DeclaredQuantization:
    """A checkpoint's `quantization_config`, in terms that all methods share."""

    method: Literal["awq", "gptq", "fp8", "mxfp4", "compressed"]
    name: str
    """The name of the scheme, as `-q` takes it."""
    body: Format
    """The weight format of the linear layers."""
    group: int = 0
    """AWQ and GPTQ: how many inputs share a scale, or 0 for all."""
    symmetric: bool = False
    activation_order: bool = False
    lowered_zeros: Literal["no", "each", "by word"] = "no"
    """How GPTQ v1 subtracted 1 from its zero points. By word, a 0 borrows from the next."""
    block: tuple[int, ...] = ()
    """FP8: how many rows and columns share a scale."""

    def scheme(self, config: Settings) -> Scheme:
        dtype = config.values.get("dtype") or config.values.get("torch_dtype")
        embeddings = BFLOAT16 if dtype == "bfloat16" else FLOAT16
        return Scheme(self.name, Layout(self.body, embeddings))


AWQ = DeclaredQuantization(method="awq", name="q4f16_autoawq", body=INT4_ZEROS, group=128)
FLOAT8 = DeclaredQuantization(method="fp8", name="fp8", body=E4M3)


def unsupported(form: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint is already quantized as {form}, which modelbay does not read. Use the "
        "original float16 or bfloat16 checkpoint, or one in GGUF, AWQ, GPTQ, FP8 or MXFP4."
    )


def quantizer_settings(folder: Checkpoint) -> Settings:
    """The quantizer's settings, if any. Those in config.json override a side file's."""
    config = folder.settings("config.json")
    places = (
        config.section("quantization_config"),
        config.section("text_config").section("quantization_config"),
        config.section("compression_config"),
    )
    own = next((place for place in places if place.values), places[0])
    for name, method in SIDE_FILES.items():
        if side := folder.settings(name).values:
            values = {"quant_method": method, **side, **own.values}
            return Settings(values, own.source if own.values else name)
    return own


def read_declared(folder: Checkpoint) -> DeclaredQuantization | None:
    """Parse the quantizer's settings. `None` means that they declare no quantization."""
    config, settings = folder.settings("config.json"), quantizer_settings(folder)
    if config.number("quantization_bit", 0):
        raise unsupported(
            f"int{config.size('quantization_bit')} by its own code (quantization_bit)"
        )
    if isinstance(config.values.get("quantization"), dict) and "quant_method" not in settings:
        raise unsupported("MLX")
    if not settings.values:
        return None
    eight_or_four = settings.flag("load_in_8bit", False) or settings.flag("load_in_4bit", False)
    method = settings.text("quant_method", "bitsandbytes" if eight_or_four else "").lower()
    match method:
        case "awq":
            return _awq(settings)
        case "gptq":
            return _gptq(settings)
        case "fp8" | "fbgemm_fp8":
            return _float8(settings, "weight_block_size")
        case "modelopt" if settings.text("quant_algo", "") == "FP8":
            return FLOAT8
        case "mxfp4":
            return DeclaredQuantization(method="mxfp4", name="mxfp4", body=MXFP4)
        case "compressed-tensors":
            return _compressed(settings)
    raise unsupported(_DISPLAY_NAMES.get(method, method[:40]) or 'something with no "quant_method"')


def _awq(settings: Settings) -> DeclaredQuantization:
    for key in ("version", "format", "checkpoint_format"):
        if (layout := settings.text(key, "gemm").lower().rpartition(".")[2]) != "gemm":
            raise unsupported(f"AWQ in the {layout:.40} layout")
    if settings.text("backend", "") == "llm-awq":
        raise unsupported("AWQ in llm-awq's layout")
    if (bits := settings.size("bits", settings.size("w_bit", 4))) != 4:
        raise unsupported(f"{bits}-bit AWQ")
    group = settings.number("group_size", settings.number("q_group_size", 128))
    return attrs.evolve(AWQ, group=max(int(group), 0))


def _gptq(settings: Settings) -> DeclaredQuantization:
    layout = settings.text("checkpoint_format", settings.text("format", "gptq")).lower()
    layout = "marlin" if settings.flag("is_marlin_format", False) else layout
    if layout not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the {layout:.40} layout")
    if (words := settings.text("pack_dtype", "int32").removeprefix("torch.")) != "int32":
        raise unsupported(f"GPTQ packed into {words:.20}")
    for key in ("rotation", "adapter"):  # Each changes what the codes are multiplied with.
        if settings.values.get(key):
            raise unsupported(f'GPTQ with "{key}"')
    if (bits := settings.size("bits")) not in (2, 3, 4, 8):
        raise unsupported(f"{bits}-bit GPTQ")
    symmetric = settings.flag("sym", True)
    bodies = (FLOAT16, INT8) if bits == 8 else (INT4_ZEROS, INT4)
    by_word = "gptqmodel" in str(settings.section("meta").values.get("quantizer"))
    return DeclaredQuantization(
        method="gptq",
        name=f"gptq_int{bits}",
        body=bodies[symmetric],
        group=max(int(settings.number("group_size", -1)), 0),
        symmetric=symmetric,
        activation_order=settings.flag("desc_act", False),
        lowered_zeros="no" if layout == "gptq_v2" else "by word" if by_word else "each",
    )


def _float8(settings: Settings, key: str) -> DeclaredQuantization:
    block = tuple(map(int, settings.numbers(key, ())))
    if block and (len(block) != 2 or min(block) < 1):
        raise settings.error(key, "it must be two sizes")
    body = E5M2 if settings.text("fmt", "e4m3") == "e5m2" else E4M3
    return attrs.evolve(FLOAT8, body=body, block=block)


def _compressed(settings: Settings) -> DeclaredQuantization:
    layout, groups = settings.text("format", "dense"), settings.section("config_groups")
    if (sparse := settings.section("sparsity_config").text("format", "dense")) != "dense":
        raise unsupported(f"compressed-tensors ({sparse:.40})")
    if settings.section("transform_config").values:
        raise unsupported("compressed-tensors with transforms")
    found = []
    for group in map(groups.section, groups.values):
        if not (weights := group.section("weights")).values:  # It is about activations alone.
            continue
        bits, symmetric = weights.size("num_bits", 8), weights.flag("symmetric", True)
        kind, own = weights.text("type", "int"), group.text("format", layout)
        if (kind, bits, symmetric) == ("float", 8, True) and own in _FLOAT_LAYOUTS:
            found.append(_float8(weights, "block_structure"))
        elif kind == "int" and 2 <= bits <= 8 and own in _INTEGER_LAYOUTS:
            body = ((INT4_ZEROS, INT4) if bits <= 4 else (FLOAT16, INT8))[symmetric]
            found.append(
                DeclaredQuantization(method="compressed", name=f"compressed_int{bits}", body=body)
            )
        else:
            raise unsupported(f"compressed-tensors ({own:.40}, {kind:.20}{bits})")
    if not found:
        raise unsupported(f"compressed-tensors ({layout:.40})")
    blocks = {each.block for each in found if each.method == "fp8"}
    first = next((each for each in found if each.method == "compressed"), found[0])
    return attrs.evolve(first, block=blocks.pop() if len(blocks) == 1 else ())
