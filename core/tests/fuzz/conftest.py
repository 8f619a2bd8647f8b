"""Runs the fuzzers' cases, each from its own seed and under a cap on memory and time.

By default each test has a fixed number of cases. MODELBAY_FUZZ_MINUTES shares that much time among
the tests instead, and MODELBAY_FUZZ_SEED is the first seed.
"""

import contextlib
import faulthandler
import itertools
import os
import random
import signal
import sys
import time
import traceback

import pytest

from modelbay.system import native

MINUTES = float(os.environ.get("MODELBAY_FUZZ_MINUTES", "0"))
FIRST_SEED = int(os.environ.get("MODELBAY_FUZZ_SEED", "0"))
CASE_SECONDS = 120
CASE_MEMORY = 2 << 30


class Hang(BaseException):
    """No `except Exception` in the code under test swallows it."""


@contextlib.contextmanager
def capped():
    def give_up(*_):
        raise Hang(f"no answer in {CASE_SECONDS} seconds")

    before = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(CASE_SECONDS)
    # Native code does not see the alarm.
    faulthandler.dump_traceback_later(2 * CASE_SECONDS, exit=True, file=sys.__stderr__)
    try:
        with native.limited(None, CASE_MEMORY):
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def pytest_configure(config):
    config.addinivalue_line("markers", "fuzz_share(weight): its share of MODELBAY_FUZZ_MINUTES")


def share_of(item):
    """A test's weight in a timed run."""
    marker = item.get_closest_marker("fuzz_share")
    return (marker.args[0] if marker else 1) if "fuzz" in item.fixturenames else 0


@pytest.fixture
def fuzz(request, record_property):
    """`fuzz(case, rounds)` calls `case(chance)` for each seed. Any exception is a finding."""

    def seeds(rounds):
        if not MINUTES:
            return range(FIRST_SEED, FIRST_SEED + rounds)
        share = share_of(request.node) / sum(map(share_of, request.session.items))
        end = time.monotonic() + 60 * MINUTES * share
        return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(FIRST_SEED))

    def run(case, rounds):
        findings, count = {}, 0
        for seed in seeds(rounds):
            count += 1
            try:
                with capped():
                    case(random.Random(seed))
            except (Exception, Hang) as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                kind = (place.filename, place.lineno, str(error)[:60])
                findings.setdefault(kind, f"seed {seed}: {error!r:.400} in {place.name}")
        record_property("fuzz_cases", count)
        assert not findings, "\n".join(findings.values())

    return run


def pytest_terminal_summary(terminalreporter):
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    counts = (dict(report.user_properties).get("fuzz_cases", 0) for report in reports)
    if MINUTES:
        terminalreporter.write_line(f"{sum(counts):,} fuzz cases")
