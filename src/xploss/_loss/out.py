"""Writes derivatives into arrays that the caller gives."""

import itertools
from typing import Any

import numpy as np

from xploss._backends import backend_of
from xploss._backends import numpy as numpy_backend
from xploss._backends.labelled import source_of
from xploss._plan.request import VALUE, Operands, Request
from xploss.typing import Array


def run_into(loss: Any, request: Request, operands: Operands, out: Any) -> tuple[Array, ...]:
    """The outputs of a call. The derivatives are written into the arrays in `out`."""
    label, backend = f"{type(loss).__name__}: out", backend_of(operands[0])
    derivatives = [output for output in request if output != VALUE]
    arrays = out if isinstance(out, tuple) else (out,)
    if len(arrays) != len(derivatives):
        raise ValueError(f"{label} has {len(arrays)} arrays, but needs {len(derivatives)}.")
    if any(_overlap(a, b) for a, b in itertools.combinations(arrays, 2)):
        raise ValueError(f"{label} has the same memory for two derivatives. Give each its own.")
    given = dict(zip(derivatives, arrays, strict=True))
    if backend is numpy_backend and not loss._spec.calls:
        results = numpy_backend.run(loss, request, operands, given)
    else:
        results = loss._run_on(backend, request, operands)

    copies = [(given[name], x) for name, x in zip(request, results, strict=True) if name in given]
    for array, result in copies:
        if (
            backend_of(array) is not backend
            or not hasattr(array, "shape")
            or source_of(array) is not None
        ):
            raise TypeError(
                f"{label} is a {type(array).__name__}, not an array like the prediction."
            )
        if (array.shape, array.dtype) != (result.shape, result.dtype):
            raise ValueError(
                f"{label} has shape {tuple(array.shape)} and dtype {array.dtype}, but the result "
                f"has shape {tuple(result.shape)} and dtype {result.dtype}."
            )
    for array, result in copies:
        if array is not result:
            array[...] = result
    return tuple(given.get(name, x) for name, x in zip(request, results, strict=True))


def _overlap(a: Array, b: Array) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.shares_memory(a, b)
    return a is b or (type(a) is type(b) and hasattr(a, "is_set_to") and a.is_set_to(b))
