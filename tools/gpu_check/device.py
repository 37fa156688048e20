"""The GPU as the steps reach it, or in a rehearsal the emulator."""

from tests.support.backends import BACKENDS
from tools.gpu_check import REHEARSAL

_NAMED = {backend.name: backend for backend in BACKENDS}

CUPY = _NAMED["cuda-emulated" if REHEARSAL else "cupy"]
TORCH = _NAMED["torch-cuda-emulated" if REHEARSAL else "torch-cuda"]
JAX_PLATFORM = "cpu" if REHEARSAL else "cuda"
