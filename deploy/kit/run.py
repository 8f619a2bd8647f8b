"""Runs what the kit holds. It installs nothing, and unpacks itself into the folder `unpacked`.

python3 KIT/run.py [-o report.md] [tests] [gpu] [cpu]
python3 KIT/run.py modelbay serve FOLDER --model-lib model.tar
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KIT = Path(__file__).resolve().parent
UNPACKED = KIT / "unpacked"
SECONDS = {"tests": 200, "gpu": 280, "cpu": 100}
"""Each part is stopped after so long, so that all end within ten minutes."""


def unpack():
    archives = [KIT / "wheels-{}.{}.tar.xz".format(*sys.version_info), KIT / "modelbay.tar.xz"]
    if not archives[0].exists():
        sys.exit(
            f"This kit is not for Python {platform.python_version()}. Prepare it with --python."
        )
    stamp, sizes = UNPACKED / "stamp", str([each.stat()[6:9:2] for each in archives])
    if stamp.exists() and stamp.read_text() == sizes:
        return
    shutil.rmtree(UNPACKED, ignore_errors=True)
    (UNPACKED / "site").mkdir(parents=True)

    def extract(archive):
        with tarfile.open(archive, "r|xz") as tar:
            tar.extractall(UNPACKED, filter="data")

    with ThreadPoolExecutor() as pool:
        list(pool.map(extract, archives))
    stamp.write_text(sizes)


def environment():
    paths = [str(UNPACKED / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def check(part):
    """Whether it passed, and what it printed."""
    variables = environment() | {"PYTHONUNBUFFERED": "1", "KIT": str(UNPACKED)}
    variables |= dict.fromkeys(("MODELBAY_HOME", "MODELBAY_TEST_HOME"), str(UNPACKED / "home"))
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [f"benchmarks/{'gpu' if part == 'gpu' else 'cores'}.py"]
    if part == "tests":
        workers, chosen = min(os.cpu_count(), 8), (UNPACKED / "tests.txt").read_text()
        command = ["-m", "pytest", "-q", "--tb=short", "-p", "in_a_kit", "-n", str(workers)]
        command += ["-m", "gpu", "-k", chosen, "core/tests/targets"]
        variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's own may not fit.
        variables["PYTEST_PLUGINS"] = "xdist.plugin"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    limited = ["timeout", str(SECONDS[part]), sys.executable, *command]
    done = subprocess.run(limited, cwd=UNPACKED, env=variables, check=False, **streams)
    lines = [line for line in done.stdout.splitlines() if not line.endswith("...")]
    return done.returncode == 0, "\n".join(lines)


def main():
    unpack()
    if sys.argv[1:2] == ["modelbay"]:
        os.execve(sys.executable, [sys.executable, "-m", *sys.argv[1:]], environment())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="tests|gpu|cpu")
    parser.add_argument("-o", "--output", type=Path, default=Path("report.md"))
    given = parser.parse_args()
    if not (UNPACKED / "tests.txt").exists():
        parser.error("this kit has no checks. Prepare it with --device")
    if set(given.parts) - set(SECONDS):
        parser.error(f"choose from {', '.join(SECONDS)}")
    report, failed = f"# modelbay on {platform.platform()}\n", False
    for part in given.parts or SECONDS:
        began = time.monotonic()
        passed, text = check(part)
        verdict = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
        print(section := f"\n## {part}: {verdict}\n\n```text\n{text}\n```\n", flush=True)
        given.output.write_text(report := report + section)
        failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
