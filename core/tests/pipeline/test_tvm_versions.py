import os
from importlib import metadata

import pytest
import tiny

from modelbay import imports

PINS = [f"{name}=={version}" for name, version in imports.TVM.items()]


def test_the_advice_names_the_pinned_versions():
    assert set(PINS) <= set(metadata.requires("modelbay"))


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("tvm.py", "raise ImportError('no libLLVM')", "libtvm_runtime"),
        ("apache_tvm-0.22.dist-info/METADATA", "Name: apache-tvm\nVersion: 0.22.0", "at 0.22.0"),
    ],
)
def test_a_missing_or_wrong_tvm_is_named(tiny_llama, tmp_path, file, text, cause):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(text)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = tiny.cli(
        "run", tiny_llama, "Hi", "--device", "cpu", env=os.environ | {"PYTHONPATH": path}
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr and " ".join(PINS) in done.stderr
    if "dist-info" in file:
        examined = tiny.cli("doctor", "llama", "--quick", env=os.environ | {"PYTHONPATH": path})
        assert (examined.returncode, cause in examined.stdout) == (1, True)
