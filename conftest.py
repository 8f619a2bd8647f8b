"""Fixtures for every test in the repository."""

import os
from pathlib import Path

import pytest
import tiny
from click.testing import CliRunner

import modelbay
from modelbay.cli import main

# Apart from the user's own cache, and lasting: most of a first run's time goes into compiling.
os.environ["MODELBAY_HOME"] = os.environ.get(
    "MODELBAY_TEST_HOME", str(Path.home() / ".cache" / "modelbay-tests")
)

# Tests run side by side, and the thread pools of torch and BLAS would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure(config):
    if "gpu" not in config.option.markexpr:  # The other tests hold the CPU's exact results.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def command():
    """Runs a command in this process. It must exit with `status`; returns all that it printed."""

    def run(*arguments, status=0, input=""):
        done = CliRunner().invoke(main, list(map(str, arguments)), input=input)
        assert done.exit_code == status, done.output
        assert "bug in modelbay" not in done.output
        return done.output

    return run


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a small random Llama. Copy it before changing it."""
    return tiny.write_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def engine(tiny_llama):
    with modelbay.Engine(tiny_llama, quantization="q8") as running:
        yield running


@pytest.fixture(scope="session")
def smollm():
    """A real model, for tests that need replies with sense in them."""
    with modelbay.Engine(tiny.SMOLLM, quantization="q8") as running:
        yield running
