"""Kernels for GPUs. One source serves CUDA, Metal, OpenCL and WebGPU."""
