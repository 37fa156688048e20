"""A pytest plugin that reports each failure as it happens, and ends a test that hangs.

pytest keeps its tracebacks for the end, which a run that is cut short never reaches.
"""

import faulthandler
import hashlib
import os
import sys
import tempfile
from pathlib import Path

import pytest

_STDERR = pytest.StashKey[int]()
_UNFINISHED = "XPLOSS_UNFINISHED_TESTS"
"""A variable that names a folder, which has a file for each test that has begun and not ended."""


def pytest_addoption(parser):
    parser.addoption(
        "--hung-after", type=float, default=60, help="the seconds that a test may take"
    )


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(sys.__stderr__.fileno())  # which no test's capture replaces
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Reporter())
        config.add_cleanup((folder := tempfile.TemporaryDirectory()).cleanup)
        os.environ[_UNFINISHED] = folder.name


def _marker(item):
    return Path(os.environ[_UNFINISHED], hashlib.sha256(item.nodeid.encode()).hexdigest())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The watchdog needs no GIL. It prints every stack and ends the worker. xdist then reports
    the test as failed, and would give it to one new worker after another."""
    if _marker(item).exists():
        item.add_marker(pytest.mark.skip(reason="it has ended a worker"))
    _marker(item).touch()
    seconds, stderr = item.config.getoption("hung_after"), item.config.stash[_STDERR]
    faulthandler.dump_traceback_later(seconds, exit=True, file=stderr)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()
        _marker(item).unlink()


class _Reporter:
    def __init__(self):
        self.running = {}

    def pytest_runtest_logstart(self, nodeid):
        self.running[nodeid] = None

    def pytest_runtest_logreport(self, report):
        if report.when not in ("setup", "call"):
            self.running.pop(report.nodeid, None)
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)

    def pytest_keyboard_interrupt(self):
        print(*(f"\nSTILL RUNNING {nodeid}" for nodeid in self.running), flush=True)
