"""Keeps each CPU kernel's object file. Most recur in a model's other quantizations, in its
relatives, and in each attempt of a plugin's author, and generating them is most of a compilation.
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


def write_kernel(kernel: tirx.PrimFunc, target: tvm.target.Target, kept: Path, file: Path) -> None:
    """`kept` must be a folder for this target and this version of the compiler alone."""
    copy = kept / hashlib.sha256(tvm.ir.save_json(kernel).encode()).hexdigest()
    with contextlib.suppress(FileNotFoundError):
        data = copy.read_bytes()
        checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            file.write_bytes(code)
            return
    module = tvm.IRModule({kernel.attrs["global_symbol"]: kernel})
    tirx.build(module, target, TIR_PIPELINE).write_to_file(str(file))
    code = file.read_bytes()
    with contextlib.suppress(OSError):  # Without a copy, it is only generated again.
        descriptor, partial = tempfile.mkstemp(dir=kept)
        with os.fdopen(descriptor, "wb") as out:
            out.write(hashlib.sha256(code).digest() + code)
        os.replace(partial, copy)
