import subprocess
import sys

import pytest

WATCH = """
import sys
def check(event, arguments):
    if event == "import" and arguments[0].startswith("ml_dtypes"):
        assert "numpy.ma" in sys.modules
sys.addaudithook(check)
"""


@pytest.mark.parametrize(
    "use",
    [
        "from modelbay.checkpoint.tensors import numpy_dtype; print(numpy_dtype('BF16'))",
        "from modelbay.quantization.formats import BFLOAT16; print(BFLOAT16.dtype)",
    ],
)
def test_dtypes_are_added_only_after_the_import_that_iterates_over_them(use):
    """Threads that convert weights would otherwise race, and now and then fail."""
    output = subprocess.check_output([sys.executable, "-c", WATCH + use], text=True)
    assert output == "bfloat16\n"
