"""CPU kernels, written against TVM's IR builder and specialized for an instruction set."""
