"""Pre-quantized checkpoints: each matrix's codes, scales and zero points become one tensor."""
