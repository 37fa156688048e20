"""The fixtures that make one suite run over every backend and dtype."""

import gc

import pytest
import torch

from tests.support.backends import BACKENDS, why_no_gpu


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        action="store_true",
        help="run the suite on CuPy and CUDA torch, not the other backends; fail with no GPU",
    )


def pytest_configure(config):
    if config.getoption("gpu"):
        if reason := why_no_gpu():
            raise pytest.UsageError(f"--gpu: {reason}")
        if not torch.cuda.is_available():
            raise pytest.UsageError("--gpu: torch finds no GPU")


def pytest_collection_modifyitems(config, items):
    def on_cpu(item):
        backend = item.callspec.params.get("xp") if hasattr(item, "callspec") else None
        return not getattr(backend, "needs_gpu", True)

    if config.getoption("gpu"):
        config.hook.pytest_deselected(items=list(filter(on_cpu, items)))
        items[:] = [item for item in items if not on_cpu(item)]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every framework and every test


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def xp(request):
    """A backend. Its `run` takes and returns NumPy arrays, and does the work in its own library."""
    wide = "dtype" in request.fixturenames and request.getfixturevalue("dtype") == "float64"
    with request.param.activate(float64=wide):
        yield request.param
