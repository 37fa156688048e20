"""The loop for libraries without autodiff: NumPy, CuPy and any other of the standard."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from xploss._backends import numpy as numpy_backend
from xploss._backends.blocks.loop import InBlocks, Library, dtype_name
from xploss._backends.host import as_numpy
from xploss._backends.protocol import Backend
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec, named
from xploss.typing import Array, Namespace

_ELEMENTS_AT_ONCE = 2**21


class InPlace(Library):
    """Adds into its totals, so that the loop holds each gradient once."""

    def add(self, total: Array, x: Array) -> Array:
        total += x
        return total

    def add_product(self, total: Array, grad: Array, left: Array) -> Array:
        """In parts, because the product alone is as large as the total."""
        count = total.shape[0]
        step = max(1, _ELEMENTS_AT_ONCE // max(total.shape[1], 1))
        for start in range(0, count, step):
            part = slice(start, min(start + step, count))
            self.add(total[part, :], self.xp.matrix_transpose(grad[:, part]) @ left)
        return total


class _Standard(InPlace):
    def __init__(self, backend: Backend, xp: Namespace, device: object = None) -> None:
        self._backend, self.xp, self.device = backend, xp, device

    def evaluate(self, spec: Spec, request: Request, operands: Operands) -> Sequence[Array]:
        return self._backend.run(spec.template, request, operands)

    def add_product(self, total: Array, grad: Array, left: Array) -> Array:
        """The standard does not promise that a slice is a view."""
        return Library.add_product(self, total, grad, left)

    def convert(self, x: Array) -> Array:
        known = dtype_name(x) in self.xp.__array_namespace_info__().dtypes(device=self.device)
        return self.xp.asarray(x if known else x.astype(np.float32), device=self.device)


class _NumpyLike(_Standard):
    add_product = InPlace.add_product

    def __init__(self, backend: Backend, xp: Namespace) -> None:
        super().__init__(backend, xp)
        self.on_gpu = backend is not numpy_backend
        self._scores: dict[str, Array] = {}

    def convert(self, x: Array) -> Array:
        return sys.modules["cupy"].asarray(x) if self.on_gpu else x

    def narrowed(self, grad: Array, dtype: Any) -> Array:
        """NumPy is slow to round to a subnormal float16, as it must for most of a mean's gradient.

        Floats near 0.75 are as far apart as those subnormals, so adding it rounds in the same way.
        """
        if not self.on_gpu and (grad.dtype, dtype) == (np.float32, np.float16):
            grad = np.where(np.abs(grad) < 2.0**-14, np.copysign(grad + 0.75 - 0.75, grad), grad)
        return super().narrowed(grad, dtype)

    def rows_to_visit(self, kept: Array) -> Array:
        return self.xp.nonzero(kept)[0]

    def product(self, name: str, left: Array, right: Array, bias: Array | None) -> Array:
        """Into the first block's memory, which is then touched only once."""
        out, shape = self._scores.get(name), (left.shape[0], right.shape[0])
        if out is None or out.shape[0] < shape[0] or out.shape[1] != shape[1]:
            out = self._scores[name] = self.xp.empty(shape, dtype=left.dtype)
        scores = self.xp.matmul(left, self.xp.matrix_transpose(right), out=out[: shape[0]])
        return scores if bias is None else self.add(scores, bias)


def run(
    backend: Backend, loss: InBlocks, request: Request, operands: Operands
) -> tuple[Array, ...]:
    spec, first = loss._spec, operands[0]
    context: Any = contextlib.nullcontext()
    if backend is numpy_backend:
        library: _Standard = _NumpyLike(backend, np)
    elif backend is (cupy_backend := sys.modules.get("xploss._backends.cupy")):
        library, context = _NumpyLike(backend, vars(cupy_backend)["xp"]), first.device
    elif hasattr(first, "__array_namespace__"):
        library = _Standard(backend, first.__array_namespace__(), first.device)
    else:
        raise TypeError(
            f"{spec.name} does not take a {type(first).__module__} array. Call its sum_and_weight "
            "on each chunk of rows, and add up the results."
        )

    def convert(name: str, x: Array) -> Array:
        if type(x) is float or (backend is not numpy_backend and isinstance(x, type(first))):
            return x
        return library.convert(as_numpy(x, f"{spec.name}: {name}"))

    with context, np.errstate(all="ignore"):
        arrays = {name: convert(name, x) for name, x in named(spec, operands).items()}
        return tuple(loss._compute(spec, library, request, arrays))
