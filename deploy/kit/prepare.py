"""Prepares a kit for an x86-64 Linux machine that has neither a network nor TVM's compiler.

    python deploy/kit/prepare.py KIT --device cuda:sm_90 [--python 3.12]

It holds what running needs, and this environment's modelbay and plugins. With `--device` it also
holds the GPU tests and the benchmarks, with all that they would compile.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import modelbay
from modelbay.imports import RUNTIME_ONLY
from modelbay.registry.discovery import installed_plugins

ROOT = Path(__file__).parents[2]
FOR_CHECKS = ("conftest.py", "pyproject.toml", "core/tests/targets", "tests/support", "benchmarks")
NOT_NEEDED = ("bin", "hf_xet*", "**/tests", "**/*.pyi", "nvidia/*/include", "nvidia/**/*.a")
REFERENCE_CHECKS = "core/tests/targets/test_gpu_models.py::test_the_reference_checks"
NO_BYTECODE = shutil.ignore_patterns("__pycache__")


def requirements():
    needs = (Requirement(each) for each in metadata.requires("modelbay"))
    own = [str(each) for each in needs if not each.marker and each.name != "apache-tvm"]
    return [*own, "nvidia-cuda-runtime>=13,<14", "pytest", "pytest-xdist"]


def add_wheels(site, python):
    platforms = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 32))]
    flags = ["--only-binary=:all:", "--python-version", python, "--no-compile", "--target", site]
    flags += [f"--platform={each}" for each in platforms]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *flags, *requirements()], check=True
    )
    for path in [each for pattern in NOT_NEEDED for each in site.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def add_tvm_runtime(site):
    """Of TVM's wheel, a hundredth is needed."""
    tvm = metadata.distribution("apache-tvm")
    (folder := site / RUNTIME_ONLY / "lib").mkdir(parents=True)
    for name in ("libtvm_runtime.so", "libtvm_runtime_cuda.so"):
        shutil.copy(tvm.locate_file(f"tvm/lib/{name}"), folder)
    for name in ("LICENSE", "NOTICE"):
        shutil.copy(tvm.locate_file(f"tvm/{name}"), folder.parent)
    (about := site / f"{RUNTIME_ONLY}-{tvm.version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Name: {RUNTIME_ONLY}\nVersion: {tvm.version}\n")


def add_modelbay(site):
    """File for file, since a library is known by the digest of the code that made it."""
    places = {plugin.name: plugin.places() for plugin in installed_plugins()}
    for name, own in (places | {"modelbay": [Path(modelbay.__file__).parent]}).items():
        for place in own:
            if place.is_dir():
                shutil.copytree(place, site / place.name, ignore=NO_BYTECODE)
            else:
                shutil.copy(place, site)
        about = next(each for each in metadata.files(name) if each.name == "METADATA").locate()
        skipped = shutil.ignore_patterns("direct_url.json", "RECORD")
        shutil.copytree(about.parent, site / about.parent.name, ignore=skipped)


def add_checks(folder, device, tests, benchmarks):
    for name in FOR_CHECKS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=NO_BYTECODE)
        else:
            shutil.copy(ROOT / name, folder / name)
    (folder / "tests.txt").write_text(tests)
    homes = dict.fromkeys(("MODELBAY_HOME", "MODELBAY_TEST_HOME"), str(folder / "home"))
    environment = os.environ | homes | {"KIT": str(folder), "KIT_TARGET": device}
    pytest = ["-m", "pytest", "-q", "--tb=no", "-rN", "-p", "in_a_kit", "-n", "auto", "-m", "gpu"]
    commands = [[*pytest, "-k", tests, "--deselect", REFERENCE_CHECKS, "core/tests/targets"]]
    if benchmarks:
        commands += [
            ["benchmarks/gpu.py", "--compile", device],
            ["benchmarks/cores.py", "--compile"],
        ]
    for command in commands:
        subprocess.run([sys.executable, *command], cwd=ROOT, env=environment, check=True)
    for kind in (folder / "home").iterdir():
        if kind.name not in ("libraries", "parameters", "limits"):
            shutil.rmtree(kind) if kind.is_dir() else kind.unlink()


def pack(folder, file, preset):
    with tarfile.open(partial := file.with_suffix(".partial"), "w:xz", preset=preset) as tar:
        tar.add(folder, ".")
    partial.replace(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kit", type=Path)
    parser.add_argument("--device", help="the card that the checks are for, such as cuda:sm_90")
    parser.add_argument("--python", default="3.12", help="the version on that machine")
    parser.add_argument("--tests", default="", help="only these, as pytest's -k takes them")
    parser.add_argument("--no-benchmarks", action="store_true")
    parser.add_argument("--preset", type=int, default=6, help="xz's: 0 is quick, and 9 small")
    given = parser.parse_args()
    given.kit.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as wheels, tempfile.TemporaryDirectory() as own:
        # They take minutes and seldom change. Delete the file to have it made again.
        if not (file := given.kit / f"wheels-{given.python}.tar.xz").exists():
            add_wheels(Path(wheels, "site"), given.python)
            add_tvm_runtime(Path(wheels, "site"))
            pack(wheels, file, given.preset)
        Path(own, "site").mkdir()
        add_modelbay(Path(own, "site"))
        if given.device:
            add_checks(Path(own), given.device, given.tests, not given.no_benchmarks)
        pack(own, given.kit / "modelbay.tar.xz", given.preset)
    shutil.copy(Path(__file__).with_name("run.py"), given.kit)
    size = sum(file.stat().st_size for file in given.kit.iterdir() if file.is_file())
    print(f"{given.kit} has {size / 1e6:.0f} MB. There, run: python3 {given.kit.name}/run.py")


if __name__ == "__main__":
    main()
