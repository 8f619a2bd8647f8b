"""A model's parameters: rounded, then packed for the kernels or written to a converted folder."""
