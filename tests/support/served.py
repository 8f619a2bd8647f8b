"""A real `modelbay serve` on loopback, for tests and benchmarks."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families


def wait_for(condition, seconds=60):
    """The condition's first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "what was awaited did not happen"
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Served:
    """`model` is the first model's id. With `wait=False` the port is open, but no more."""

    def __init__(self, source, *flags, wait=True, python=sys.executable, **popen):
        self.source = source and str(source)
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        command = [python, "-m", "modelbay", "serve", "--port", 0]
        command += [source, *flags] if source else flags
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(list(map(str, command)), stderr=log, **popen)
        try:
            self.url = self.wait_for_log(r"(?:Listening|Serving .*) at (http://\S+)", 1800)[1]
            if wait:
                self.model = self.wait_for_log(r"Serving (.*?)(, | at http)", 1800)[1]
        except BaseException:
            self.close()
            raise

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8")

    def wait_for_log(self, pattern, seconds=60):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.log)
            assert match or running, self.log
            return match

        return wait_for(found, seconds)

    def client(self, api_key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=120)

    @contextlib.contextmanager
    def connection(self, path, **body):
        """A request that is sent; leaving the block hangs up on it."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        with contextlib.closing(connection):
            connection.request("POST", path, json.dumps(body))
            yield connection

    def worker(self, source=None):
        name = str(source or self.source)
        children = psutil.Process(self.process.pid).children()
        (found,) = [child for child in children if name in child.cmdline()]
        return found

    def metric(self, name, **labels):
        """A sample of `/metrics`, or `None`. It is the first model's, unless `model` is given;
        `model=None` is for one without that label."""
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        labels = {"model": self.model} | labels
        wanted = {key: str(value) for key, value in labels.items() if value is not None}
        for sample in (sample for family in families for sample in family.samples):
            if sample.name == f"modelbay_{name}" and sample.labels == wanted:
                return sample.value
        return None

    def wait_until_idle(self):
        names = ("requests_in_flight", "sequences_running", "sequences_waiting", "kv_pages_in_use")
        wait_for(lambda: all(self.metric(name) == 0 for name in names))

    def close(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._scratch.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
