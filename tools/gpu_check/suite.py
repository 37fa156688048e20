"""A pytest plugin that keeps the tests that use a GPU."""

import pytest

from tools.gpu_check import REHEARSAL


def pytest_collection_modifyitems(items):
    from tests.cases import CASES
    from tools.gpu_check.device import CUPY, TORCH  # after pytest has set up JAX

    def wanted(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("case") in CASES and not params["case"].typical:
            # Compiling takes most of the time, and both libraries launch the same kernels.
            wide = params.get("dtype") == "float64" and item.path.name != "test_accuracy.py"
            return params.get("xp") is TORCH and not wide
        return params.get("xp") in (CUPY, TORCH) or item.path.name == "test_on_gpu.py"

    items[:] = filter(wanted, items)
    if REHEARSAL:  # the first test of each file, and of each function where training is tested
        whole, first = ("test_gpu_training.py", "test_on_gpu.py"), {}
        for item in items:
            first.setdefault((item.path, item.path.name in whole and item.originalname), item)
        items[:] = first.values()


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and not reporter.stats.get("passed"):  # with no GPU, every test is skipped
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
