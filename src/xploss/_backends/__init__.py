"""One module per array library: how a call runs there, and its bridge to autodiff."""

import sys
from typing import Any

import numpy as np

from xploss._backends import numpy as numpy_backend
from xploss._backends.protocol import Backend
from xploss._internals.dynamo import preload, torch_is_compiling
from xploss._locking import load


def backend_of(x: Any) -> Backend:
    """The backend for an array. It never imports a library that the caller has not."""
    if isinstance(x, (np.ndarray, list, tuple)):
        return numpy_backend
    if hasattr(type(x), "__torch_dispatch__"):
        preload("xploss._backends.torch")
        import xploss._backends.torch as torch_backend

        return torch_backend
    if _is_instance(x, "jax", "Array"):
        return load("xploss._backends.jax")
    if _is_instance(x, "cupy", "ndarray"):
        import xploss._backends.cupy as cupy_backend

        return cupy_backend
    if _is_instance(x, "dask.array", "Array"):
        return load("xploss._backends.dask")
    if hasattr(x, "__array_namespace__") and not isinstance(x, np.generic):
        return load("xploss._backends.standard")
    return numpy_backend


def _is_instance(x: Any, module: str, name: str) -> bool:
    """Another thread may still be importing the module, which then lacks the class."""
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name, ()))


def as_graph_inputs(scalars: list[Any]) -> list[Any]:
    """A loss's `_scalars`, in the form that `torch.compile` takes quickest, in any transform."""
    if torch_is_compiling() or "torch.compiler" not in sys.modules or not scalars:
        return scalars
    import torch  # which waits, if another thread has only begun to import it

    with torch.inference_mode(False):  # a later call may be differentiated
        return [None if x is None else torch.frombuffer(x, dtype=torch.float64) for x in scalars]
