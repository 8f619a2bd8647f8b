"""The GPU tests for a machine without the compiler, as a pytest plugin. See `deploy/kit`.

While a kit is prepared, each test runs on the CPU until it has compiled what it needs for the card,
and its outcome means nothing. On the other machine it finds that in the kit.
"""

import importlib.abc
import importlib.util
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from modelbay.pipeline import prepare
from modelbay.pipeline.library.compile import compile_library, list_parameters
from modelbay.runtime.device import open_device
from modelbay.target import compile_target

KIT, TARGET = Path(os.environ["KIT"]), os.environ.get("KIT_TARGET")
os.environ["MODELBAY_ISA"] = "avx2"  # So that one library for the CPU serves any machine.


def compiled(test, write):
    folder = KIT / "kernels" / re.sub(r"\W", "_", test)
    if TARGET:
        folder.mkdir(parents=True)
        write(folder)
        pytest.skip("Compiled.")
    return folder


def absent_card(monkeypatch):
    """What the fixture `gpu` is while a kit is prepared."""
    target, proven = compile_target(TARGET), prepare.verified_library

    def for_both(model, scheme, device, **more):
        list_parameters(model)
        compile_library(model, scheme, target)
        return proven(model, scheme, device, **more)

    monkeypatch.setattr(prepare, "verified_library", for_both)
    return types.SimpleNamespace(name="cpu", device=open_device("cpu"), target=target)


def pytest_sessionfinish(session):
    if TARGET and session.exitstatus == pytest.ExitCode.TESTS_FAILED:
        session.exitstatus = pytest.ExitCode.OK


class _NoTvm(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Tests describe their kernels in the compiler's terms, so its modules must import."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "tvm":
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        classes = {name: type(name, (), {}) for name in ("Module", "Tensor")}
        return mock.MagicMock(__path__=[], **classes)

    def exec_module(self, module):
        pass


if not TARGET and importlib.util.find_spec("tvm") is None:
    sys.meta_path.append(_NoTvm())
    importlib.import_module("modelbay.compiler.kernels.builder").kernel = lambda _: mock.Mock()
