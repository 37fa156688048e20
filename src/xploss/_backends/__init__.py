"""One module per array library: how a call runs there, and its bridge to autodiff."""

import sys
from typing import Any, Protocol

import numpy as np

from xploss._backends import numpy as numpy_backend
from xploss._internals.dynamo import preload, torch_is_compiling
from xploss._locking import load
from xploss._plan import Definition, Operands, Request
from xploss.typing import Array, Namespace


class Backend(Protocol):
    """A module that runs the calls whose prediction belongs to one array library."""

    def run(self, loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
        """The requested outputs. Of the loss it reads only `_spec` and `_scalars`."""

    def explain(self, loss: Definition, request: Request, operands: Operands) -> str:
        """How `run` would compute the call, as the end of the sentence "The loss runs as ..."."""

    def to_numpy(self, x: Array, label: str) -> np.ndarray | None:
        """The numbers in an array, or None if it is being traced. `label` names it in errors."""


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
    """Whether `x` is of the class `name` in `module`, which this never imports.

    Another thread may still be importing the module, which then lacks the class.
    """
    return module in sys.modules and isinstance(x, getattr(sys.modules[module], name, ()))


def namespace_of(x: Array) -> Namespace:
    """The namespace of an array. For a tensor it is torch, which `torch.compile` can follow."""
    if hasattr(x, "is_cuda"):
        import torch

        return torch
    return getattr(backend_of(x), "xp", None) or x.__array_namespace__()


def as_integers(x: Array) -> Array:
    """`x` in its library's default integer type."""
    xp = namespace_of(x)
    return x.long() if hasattr(x, "is_cuda") else xp.astype(x, xp.arange(0).dtype)


def as_graph_inputs(scalars: list[Any]) -> list[Any]:
    """A loss's `_scalars`, as tensors if torch is imported and is not compiling.

    That is the form which `torch.compile` takes quickest, under any transform. Each becomes a pair,
    whose second is a float32 with no axes, which Inductor can pass into a CUDA graph. A float64 of
    that shape would make Dynamo trace the user's function twice.
    """
    if torch_is_compiling() or "torch.compiler" not in sys.modules or not scalars:
        return scalars
    import torch  # which waits, if another thread has only begun to import it

    def pair(x: np.ndarray) -> tuple[Array, Array]:
        narrow = torch.from_numpy(x.astype(np.float32).reshape(()))
        return torch.frombuffer(x, dtype=torch.float64), narrow

    with torch.inference_mode(False), np.errstate(over="ignore"):  # a call may be differentiated
        return [None if x is None else pair(x) for x in scalars]


def detached(x: Array) -> Array:
    """`x`, with no gradient in torch or JAX."""
    if hasattr(x, "is_cuda"):
        return x.detach()
    return sys.modules["jax"].lax.stop_gradient(x) if _is_instance(x, "jax", "Array") else x
