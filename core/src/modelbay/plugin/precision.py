"""What a matrix is for, and how precisely it must be stored."""

import enum


class Role(enum.Enum):
    """What a matrix is for. Layers declare it, so no quantization has to know a family's names."""

    BODY = "body"
    EMBEDDING = "embedding"
    HEAD = "head"
    ROUTER = "router"
    """The router of a mixture of experts: always float32."""
    SENSITIVE = "sensitive"
    """A small projection, such as a gate or a decay: float16 or better in every quantization."""
    VISION = "vision"


class Precision(enum.IntEnum):
    """The minimum bits per weight. A quantization that stores more is left as it is."""

    AT_LEAST_8_BITS = 8
    AT_LEAST_16_BITS = 16
    FLOAT32 = 32
