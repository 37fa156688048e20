import pytest

from tests.cuda import emulator
from tests.support.backends import BACKENDS, CudaTorch, CuPy

ON_CUDA = [backend for backend in BACKENDS if isinstance(backend, CuPy | CudaTorch)]


@pytest.fixture(params=ON_CUDA, ids=lambda backend: backend.name)
def xp(request):
    """In this folder, only the backends that run CUDA kernels."""
    with request.param.activate(float64=True):
        yield request.param


@pytest.fixture
def cupy():
    """The stand-in for CuPy."""
    with emulator.installed() as module:
        yield module
