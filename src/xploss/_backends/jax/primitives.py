"""The two JAX primitives behind which kernels run.

Each carries a function of plain JAX code that means the same. That is what forward mode
differentiates, and what is compiled wherever a kernel cannot or should not run.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from xploss._backends.jax import ffi
from xploss._graph.nodes import NotFusableError
from xploss._internals import jax as internals
from xploss._internals.jax import Zero, is_undefined_primal, lower_fun
from xploss._kernels.cpu.executable import CpuExecutable
from xploss.typing import Array

Plain = Callable[..., Sequence[Array]]


@dataclass(frozen=True)
class Kernel:
    """An executable as a function of arrays, whose last result is the fault flag."""

    name: str
    executable: CpuExecutable = dataclasses.field(repr=False)
    plain: Plain = dataclasses.field(repr=False)
    mapped: tuple[bool, ...] = ()
    """Which arrays have a first axis of examples, if any has."""

    def __call__(self, *arrays: Array) -> list[Array]:
        return _bind_kernel(*arrays, function=self)

    def formulas(self, *arrays: Array) -> Sequence[Array]:
        if not self.mapped:
            return self.plain(*arrays)
        *outputs, faults = jax.vmap(self.plain, _in_axes(self.mapped))(*arrays)
        return [*outputs, faults.any()]

    def for_arrays(self, arrays: Sequence[Array]) -> CpuExecutable:
        if not self.mapped:
            return self.executable
        pairs = list(zip(arrays, self.mapped, strict=True))
        steps = [mapped * x.dtype.itemsize * math.prod(x.shape[1:]) for x, mapped in pairs]
        return self.executable.repeated(next(x.shape[0] for x, mapped in pairs if mapped), steps)


@dataclass(frozen=True)
class Linear:
    """A linear function with a transpose of its own.

    Its first argument has the shape and dtype of its result. Then come the arrays that it only
    reads, and last the `count` arrays in which it is linear. `transposed` takes the cotangent in
    place of those last ones.
    """

    formulas: Plain = dataclasses.field(repr=False)
    transposed: Plain = dataclasses.field(repr=False)
    count: int

    def __call__(self, *arrays: Array) -> Array:
        return _bind_linear(*arrays, function=self)[0]


def _in_axes(mapped: Sequence[bool]) -> tuple[int | None, ...]:
    return tuple(0 if x else None for x in mapped)


def _leading(x: Array, axis: int | None, size: int) -> Array:
    return jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)


def _batch_size(arrays: Sequence[Array], axes: Sequence[int | None]) -> Any:
    return next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)


def _formulas(*arrays: Array, function: Kernel | Linear) -> list[Array]:
    return list(function.formulas(*arrays))


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], *, function: Kernel | Linear
) -> tuple[list[Array], list[Any]]:
    moving = {index: x for index, x in enumerate(tangents) if type(x) is not Zero}

    def formulas(*changed: Array) -> list[Array]:
        replaced = dict(zip(moving, changed, strict=True))
        return list(function.formulas(*(replaced.get(index, x) for index, x in enumerate(arrays))))

    outputs, changes = jax.jvp(formulas, [arrays[index] for index in moving], [*moving.values()])
    return outputs, [
        Zero(jax.typeof(x).to_tangent_aval()) if x.dtype == bool else change
        for x, change in zip(outputs, changes, strict=True)
    ]


def _run_eagerly(*arrays: Array, function: Kernel) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(function)(*arrays)


def _declare(*arrays: Any, function: Kernel) -> list[Any]:
    mapped = [x.shape[:1] for x, mapped in zip(arrays, function.mapped, strict=False) if mapped]
    leading, like = next(iter(mapped), ()), arrays[0]
    types = [((*leading, *x.shape), x.dtype) for x in function.executable.outputs]
    unsharded = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=unsharded)
        for shape, dtype in [*types, ((), "bool")]
    ]


def _lower_for_cpu(context: Any, *arrays: Any, function: Kernel) -> Any:
    """Lowers to a call of the kernel if it can run, and otherwise to the formulas.

    Only at lowering is it known whether the program is exported, or partitioned over devices.
    """
    if internals.runs_here_whole(context) and all(x.size for x in context.avals_in):
        with contextlib.suppress(NotFusableError):
            return lower_fun(ffi.caller(function.for_arrays(context.avals_in)))(context, *arrays)
    return lower_fun(_formulas)(context, *arrays, function=function)


def _map_kernel(
    arrays: Sequence[Array], axes: Sequence[int | None], *, function: Kernel
) -> tuple[list[Array], list[int | None]]:
    """The kernel's rule for `vmap`. The axis of an inner `vmap` is merged into the new one."""
    size, inner = _batch_size(arrays, axes), function.mapped or (False,) * len(arrays)
    triples = list(zip(arrays, axes, inner, strict=True))
    counts = [x.shape[axis == 0] for x, axis, was_mapped in triples if was_mapped]
    sizes, mapped, moved = (size, *counts[:1]), [], []
    for x, axis, was_mapped in triples:
        mapped.append(was_mapped or axis is not None)
        if mapped[-1]:
            x = _leading(x, axis, size)
            if counts and not was_mapped:
                x = jnp.broadcast_to(x[:, None], sizes + x.shape[1:])
            x = x.reshape(math.prod(sizes), *x.shape[len(sizes) :])
        moved.append(x)
    *outputs, fault = dataclasses.replace(function, mapped=tuple(mapped))(*moved)
    return [*(x.reshape(sizes + x.shape[1:]) for x in outputs), fault], [*[0] * len(outputs), None]


def _map_linear(
    arrays: Sequence[Array], axes: Sequence[int | None], *, function: Linear
) -> tuple[list[Array], list[int]]:
    size, count = _batch_size(arrays, axes), function.count
    fixed = [True, *(axis is not None for axis in axes[1:-count])]
    mapped = fixed + [True] * count
    moved = [_leading(x, a, size) if m else x for x, a, m in zip(arrays, axes, mapped, strict=True)]
    formulas = jax.vmap(function.formulas, _in_axes(mapped))
    transposed = jax.vmap(function.transposed, _in_axes([*fixed, True]))
    return [Linear(formulas, transposed, count)(*moved)], [0]


def _transpose(cotangents: Sequence[Any], *arrays: Any, function: Linear) -> list[Any]:
    fixed = arrays[: -function.count]
    if type(cotangents[0]) is Zero:
        return [None] * len(arrays)
    pairs = zip(arrays[len(fixed) :], function.transposed(*fixed, *cotangents), strict=True)
    return [None] * len(fixed) + [
        grad.astype(x.aval.dtype) if is_undefined_primal(x) else None for x, grad in pairs
    ]


_bind_kernel = internals.primitive(
    "xploss_kernel",
    _formulas,
    run=_run_eagerly,
    declare=_declare,
    jvp=_jvp,
    batch=_map_kernel,
    lower_for_cpu=_lower_for_cpu,
)
_bind_linear = internals.primitive(
    "xploss_tangent",
    _formulas,
    run=_formulas,
    declare=lambda model, *others, function: [model],
    jvp=_jvp,
    batch=_map_linear,
    transpose=_transpose,
)
