"""Weight formats, the named quantizations that choose among them, and packing for the kernels."""
