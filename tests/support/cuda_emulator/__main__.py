"""Runs a command beside the emulated card, with tests/support on PYTHONPATH."""

import subprocess
import sys
import tempfile
from pathlib import Path

from cuda_emulator import environment

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(sys.argv[1:], env=environment(Path(folder))).returncode)
