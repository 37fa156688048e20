"""The fixtures that make one suite run over every backend and dtype."""

import gc
import importlib
import itertools
import os

import jax
import pytest

from tests.cases import CASES, FIRST_CASES
from tests.support import xla
from tests.support.backends import BACKENDS, Backend
from tests.support.case import ABILITIES


def pytest_addoption(parser):
    parser.addoption(
        "--matrix", action="store_true", help="run every case on every backend, in every dtype"
    )
    parser.addoption(
        "--tier", default="1", choices=["1", "2", "both"], help="the quick tests, or the slow ones"
    )
    parser.addoption(
        "--quick-xla", action="store_true", help="let XLA optimise only for the jax-jit backend"
    )
    parser.addoption(
        "--repeats", type=int, default=2, help="how often to run each program that has a race"
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "matrix(unless=None): run only under --matrix, unless `unless(**parameters)`"
    )
    config.addinivalue_line("markers", "every_route: run on every route to a kernel by default too")
    config.addinivalue_line("markers", "second_tier: too slow for the README's command")
    config.addinivalue_line("markers", "tier(of): `of(**parameters)` is 1, 2, or 3 for --matrix")
    config.addinivalue_line("markers", "needs(*abilities): skip a case that lacks one of them")
    if config.getoption("quick_xla"):
        os.environ["XLA_FLAGS"] = xla.as_flags(xla.QUICK)
    # JAX would take 75% of a GPU's memory in each worker, and in each process that a test starts.
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        tiers = {"1": [1], "2": [2], "both": [1, 2]}[config.getoption("tier")]
        return config.getoption("matrix") or _tier(item) in tiers

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_runtest_setup(item):
    params = _params(item)
    needed = [ability for mark in item.iter_markers("needs") for ability in mark.args]
    for ability in (*needed, *getattr(params.get("xp"), "needs", ())):
        if (case := params.get("case")) in CASES and not case.can(ability):
            pytest.skip(f"{case} cannot {ABILITIES[ability]}: {case.cannot[ability]}")


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _tier(item):
    if mark := item.get_closest_marker("tier"):
        return mark.kwargs["of"](**_params(item))
    if not _runs_by_default(item):
        return 3
    return 2 if item.get_closest_marker("second_tier") or _compiles_much(_params(item)) else 1


def _compiles_much(params):
    """Whether a test waits for XLA, Inductor or a C++ compiler, once for each of many cases."""
    xp, case = params.get("xp"), params.get("case")
    return isinstance(xp, Backend) and xp.slow and (case in CASES or xp.name != "jax")


def _runs_by_default(item):
    params = _params(item)
    for mark in item.iter_markers("matrix"):
        if "unless" not in mark.kwargs or not mark.kwargs["unless"](**params):
            return False
    case, xp = params.get("case"), params.get("xp")
    if not isinstance(xp, Backend):
        return True
    if xp.is_route and not item.get_closest_marker("every_route"):
        return False
    wide, folder = params.get("dtype") == "float64", item.path.parent.name
    # An eager JAX call is jitted too, so one of the two suffices for a loss's formulas.
    if case not in CASES:
        spare = xp.name == "jax-jit" and (folder == "losses" or item.path.stem == "test_reduction")
        return not (spare or (xp.slow and wide and folder != "cuda"))
    if case.typical or xp.name == "numpy-plain":
        return True
    if xp.name == "numpy":
        return case in FIRST_CASES or not wide
    return case in FIRST_CASES and not (wide or xp.is_route or xp.name == "jax")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every framework and every test


_tests_run = itertools.count(1)


def pytest_runtest_teardown():
    """Each compiled function maps memory, and the matrix would pass Linux's limit on mappings."""
    if next(_tests_run) % 1000 == 0:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def da():
    """`dask.array`, for a file that tools.gpu_check must be able to import without it."""
    return importlib.import_module("dask.array")


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def xp(request):
    """A backend. Its `run` takes and returns NumPy arrays, and does the work in its own library."""
    wide = "dtype" in request.fixturenames and request.getfixturevalue("dtype") == "float64"
    with request.param.activate(float64=wide):
        yield request.param
