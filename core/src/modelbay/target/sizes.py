"""Sizes that the kernels and the runtime must agree on."""

PAGE = 64
"""Tokens in a page of the KV cache."""

ROW_BLOCK = 64
"""Rows of activations that share one unpacking of the weights."""

LARGEST_TENSOR = 2**31 - 1
"""The most elements that a GPU kernel's 32-bit indices can address."""

FLOAT16_MAX = 65504.0

STRETCH = 256
"""Sampling first picks a stretch of this many consecutive token ids, then one token in it."""

SLICES = 256
"""Every parallel loop is cut into this many equal slices, which the thread pool hands out."""
