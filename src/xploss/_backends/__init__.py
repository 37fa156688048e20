"""One module per array library: how a call runs there, and its bridge to autodiff."""

import sys
from typing import Any

import numpy as np

from xploss._backends import numpy as numpy_backend
from xploss._backends.protocol import Backend
from xploss._plan.spec import torch_is_compiling


def backend_of(x: Any) -> Backend:
    """The backend for an array. It never imports a library that the caller has not."""
    if isinstance(x, (np.ndarray, list, tuple)):
        return numpy_backend
    # Import statements and no cache, because torch.compile has to trace this function.
    if hasattr(type(x), "__torch_dispatch__"):
        import xploss._backends.torch as torch_backend

        return torch_backend
    if "jax" in sys.modules and isinstance(x, sys.modules["jax"].Array):
        import xploss._backends.jax as jax_backend

        return jax_backend
    if "cupy" in sys.modules and isinstance(x, sys.modules["cupy"].ndarray):
        import xploss._backends.cupy as cupy_backend

        return cupy_backend
    if "dask.array" in sys.modules and isinstance(x, sys.modules["dask.array"].Array):
        import xploss._backends.dask as dask_backend

        return dask_backend
    if hasattr(x, "__array_namespace__") and not isinstance(x, np.generic):
        import xploss._backends.standard as standard_backend

        return standard_backend
    return numpy_backend


def as_graph_input(numbers: np.ndarray) -> Any:
    """The numbers in the form that `torch.compile` takes in quickest, and within any transform."""
    if torch_is_compiling() or "torch.compiler" not in sys.modules or not numbers.size:
        return numbers
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # a later call may be differentiated
        return torch.frombuffer(numbers, dtype=torch.float64)
