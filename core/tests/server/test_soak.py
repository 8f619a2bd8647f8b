import json
import subprocess
import sys


def test_a_short_soak(pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "benchmarks" / "soak.py", "--requests=200"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert sum(report["outcomes"].values()) == 200
    assert {"stream", "bad", "disconnect", "worker_lost"} <= report["outcomes"].keys()
    assert (report["worker_restarts_total"], report["kv_pages_in_use"]) == (1, 0)
