"""A disk cache of each CPU kernel's object file.

Generating kernels is most of a compilation, and most of them recur: in a model's other
quantizations, in related models, and each time that a plugin's author tries a change.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import tvm
from tvm import tirx

from modelbay.compiler.schedule import TIR_PIPELINE

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def write_kernel(kernel: tirx.PrimFunc, target: tvm.target.Target, cache: Path, file: Path) -> None:
    """Write a kernel's object to `file`, from the folder `cache` if it is there.

    `cache` must belong to this target and this version of the compiler alone.
    """
    copy = cache / hashlib.sha256(tvm.ir.save_json(kernel).encode()).hexdigest()
    with contextlib.suppress(FileNotFoundError):
        data = copy.read_bytes()
        checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            file.write_bytes(code)
            return
    module = tvm.IRModule({kernel.attrs["global_symbol"]: kernel})
    tirx.build(module, target, TIR_PIPELINE).write_to_file(str(file))
    code = file.read_bytes()
    with contextlib.suppress(OSError):  # If it cannot be cached, it is generated again next time.
        descriptor, partial = tempfile.mkstemp(dir=cache)
        with os.fdopen(descriptor, "wb") as out:
            out.write(hashlib.sha256(code).digest() + code)
        os.replace(partial, copy)
