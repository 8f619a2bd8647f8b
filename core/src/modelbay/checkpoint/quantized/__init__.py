"""Checkpoints that come quantized: each matrix's several tensors become one, with its codes."""
