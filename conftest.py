"""The fixtures that make one suite run over every backend and dtype."""

import pytest

from tests.support.backends import BACKENDS


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def xp(request):
    """A backend. Its `run` takes and returns NumPy arrays, and does the work in its own library."""
    wide = "dtype" in request.fixturenames and request.getfixturevalue("dtype") == "float64"
    with request.param.activate(float64=wide):
        yield request.param
