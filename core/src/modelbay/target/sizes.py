"""Sizes that the kernels and the runtime must agree on."""

PAGE = 64
"""Tokens in a page of the KV cache."""

ROW_BLOCK = 64
"""Rows of activations that share one unpacking of the weights."""

SLICES = 256
"""Every parallel loop is cut into this many equal slices, which the thread pool hands out."""
