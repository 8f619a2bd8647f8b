"""Stands in for nvcc: compiles CUDA source for the CPU, into what `driver.cc` loads."""

import os
import re
import subprocess
import sys
from pathlib import Path

# As on a card, a vector at an address that is no multiple of its size stops the program.
FLAGS = "-O1 -w -shared -fPIC -std=c++17 -fno-strict-aliasing -U_FORTIFY_SOURCE -fno-gnu-unique"
CHECKS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error"


def launcher(name, parameters):
    kinds = [each.replace("__restrict__", "").rsplit(None, 1)[0] for each in parameters.split(",")]
    values = [f"*({kind}*)a[{n}]" for n, kind in enumerate(kinds)]
    pointers = [f"on_device({v}, 1) && " for v, k in zip(values, kinds, strict=True) if "*" in k]
    sizes = ", ".join([*(f"sizeof({kind})" for kind in kinds), "0"])
    return (
        f'extern "C" {{ size_t sizes_{name}[] = {{{sizes}}}; }}\n'
        f'extern "C" bool launch_{name}(unsigned* grid, unsigned* size, void** a, '
        f"bool on_device(const void*, size_t)) {{ return {''.join(pointers)}"
        f"emulator::launch([](void** a) {{ {name}({', '.join(values)}); }}, grid, size, a); }}\n"
    )


def main(out, source):
    text = Path(source).read_text()
    text = re.sub(
        r"__forceinline__ __device__ \w+ ptx_.*?\n}\n|#include <[^>]*>", "", text, flags=re.S
    )
    text = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 __shared__", text)
    if fault := os.environ.get("EMULATED_CUDA_FAULT"):  # As "pattern => replacement".
        text, count = re.subn(*fault.split(" => "), text)
        assert count, fault
    kernels = re.findall(r"__global__ void (?:__launch_bounds__\([\d, ]+\) )?(\w+)\((.*)\) {", text)
    text += "".join(launcher(*kernel) for kernel in kernels)
    header = str(Path(__file__).with_name("device.h"))
    command = ["g++", *FLAGS.split(), *CHECKS.split(), "-include", header, "-xc++", "-", "-o", out]
    subprocess.run(command, input=text, text=True, check=True)
    library = Path(out).read_bytes()
    Path(out).write_bytes(len(library).to_bytes(8, "little") + library)


if __name__ == "__main__":
    main(*sys.argv[-2:])
