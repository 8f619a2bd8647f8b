"""Runs a compiled library over weights and KV pages. It needs `tvm_ffi`, but not the compiler."""
