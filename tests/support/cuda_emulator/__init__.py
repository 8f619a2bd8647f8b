"""An NVIDIA card of sm_90, on the CPU, for a child process.

TVM's own CUDA runtime and modelbay's CUDA source run unchanged. What nvcc and a card make of that
source, and anything about speed or about work that overlaps, is not shown by it.
"""

import os
import subprocess
import sys
from pathlib import Path

from modelbay.target import toolkit

HERE = Path(__file__).parent


def environment(folder):
    """It has a cache of its own, since its libraries are of no use to a real card."""
    driver, nvcc = folder / "libcuda.so.1", folder / "nvidia" / "cu13" / "bin" / "nvcc"
    compiler = [toolkit.find_nvcc(), "-c", "-Xcompiler=-fPIC"]  # It knows where CUDA's headers are.
    subprocess.run([*compiler, HERE / "driver.cc", "-o", folder / "driver.o"], check=True)
    linker = ["g++", "-shared", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*linker, folder / "driver.o", "-o", driver], check=True)
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{HERE / "nvcc.py"}" "$@"\n')
    nvcc.chmod(0o755)
    return os.environ | {
        "LD_PRELOAD": str(driver),
        "PYTHONPATH": os.pathsep.join([str(folder), *filter(None, sys.path)]),
        "MODELBAY_HOME": str(folder / "home"),
        "MODELBAY_TEST_HOME": str(folder / "home"),
    }
