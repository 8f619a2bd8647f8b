import functools

import numpy as np
import pytest

from modelbay import target

WIDE = target.Isa(name="wide", lanes=16, accumulators=24, dot="plain", cpu=target.choose_isa().cpu)
"""AVX-512's tiles with ordinary instructions, so that any machine runs them."""


@pytest.fixture(params=[*target.available_isas(), WIDE], ids=lambda isa: isa.name)
def isa(request):
    return request.param


@pytest.fixture(scope="session")
def build():
    """Compile one kernel into a function of arrays, which returns the last argument."""
    import tvm

    from modelbay.compiler.schedule import TIR_PIPELINE
    from modelbay.compiler.targets import llvm_target

    @functools.cache
    def compile_kernel(kernel, isa):
        named = kernel.with_attr("global_symbol", "main")
        function = tvm.tirx.build(named, llvm_target(isa), TIR_PIPELINE)["main"]

        def run(*arrays):
            tensors = [tvm.runtime.tensor(array) for array in arrays]
            function(*tensors)
            for array, tensor in zip(arrays, tensors, strict=True):
                np.copyto(array, tensor.numpy())
            return arrays[-1]

        return run

    return compile_kernel
