"""Computes a request on traced arrays, with the closed form as the value's derivative rule."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from xploss._backends.formulas import Library, run_formulas
from xploss._backends.jax import ffi
from xploss._backends.jax.namespace import xp
from xploss._backends.jax.primitives import Kernel, Linear
from xploss._internals.jax import HAS_PRIMITIVES
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.executable import Executable, Unfused, compile_call
from xploss._plan.request import VALUE, Operands, Request, gradient_of
from xploss._plan.spec import Spec
from xploss._plan.stage import ArrayInfo
from xploss.typing import Array

FEWEST_IN_EXAMPLE = 2**8
"""With fewer elements the formulas are as quick, however many examples a `vmap` adds."""


def library(*, concrete: bool = False) -> Library:
    return Library(
        xp,
        lambda name: jax.dtypes.canonicalize_dtype(jnp.dtype(name)),
        str,
        str(jax.dtypes.canonicalize_dtype(float)),
        concrete=concrete,
        detach=jax.lax.stop_gradient,
    )


def choose(spec: Spec, request: Request, operands: Operands) -> Executable | Unfused:
    """The executable for these arrays, or why there is none, as far as a trace can tell."""
    types = [None if x is None else jax.typeof(x) for x in operands]
    given = [x for x in types if x is not None]
    if not HAS_PRIMITIVES:
        return Unfused("xploss does not know this JAX")
    if jax.default_backend() != "cpu":
        return Unfused("JAX has kernels on the CPU only")
    if not all(isinstance(size, int) for x in given for size in x.shape):
        return Unfused("a size is symbolic")
    if math.prod(given[0].shape) < FEWEST_IN_EXAMPLE:
        return Unfused("XLA fuses so small a call better")
    for mesh in (x.sharding.mesh for x in given):
        if any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items()):
            return Unfused("the arrays lie on several devices, outside shard_map")
    if refusal := ffi.refusal():
        return refusal
    arrays = [x and ArrayInfo.contiguous(x.shape, x.dtype.name, x.dtype.itemsize) for x in types]
    return compile_call(CpuExecutable, spec, request, arrays, library().default_float)


def outputs(spec: Spec, request: Request, fused: bool, operands: Operands) -> tuple[Array, ...]:
    """The outputs, and whether an input was outside its domain. Only if `fused` may kernels run."""
    if request == (VALUE,):
        return _value(spec, fused, *operands)
    if kernel := fused and _kernel(spec, request, operands):
        return tuple(kernel(*_given(operands)))
    results = run_formulas(spec, request, operands, library(), flag_faults=True)
    return (_value(spec, False, *operands)[0], *results[1:]) if request[0] == VALUE else results


def takes_gradients_early(spec: Spec, arrays: Sequence[Array]) -> bool:
    """Whether the value's kernel gives their gradients too, which saves backward a pass.

    In half precision, a gradient could underflow before a loss scale reached it.
    """
    return spec.options["reduction"] != "none" and all(x.dtype.itemsize >= 4 for x in arrays)


def _given(operands: Operands) -> list[Array]:
    return [x for x in operands if x is not None]


def _placer(operands: Operands) -> Callable[[Sequence[Array]], Operands]:
    """Puts other arrays in the places of the operands that are given. It keeps none of these."""
    present = [x is not None for x in operands]

    def place(arrays: Sequence[Array]) -> Operands:
        remaining = iter(arrays)
        return tuple(next(remaining) if given else None for given in present)

    return place


def _kernel(spec: Spec, request: Request, operands: Operands) -> Kernel | None:
    executable, place = choose(spec, request, operands), _placer(operands)
    if not isinstance(executable, CpuExecutable):
        return None
    return Kernel(spec.name, executable, lambda *x: outputs(spec, request, False, place(x)))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _value(spec: Spec, fused: bool, *operands: Array) -> tuple[Array, ...]:
    if kernel := fused and _kernel(spec, (VALUE,), operands):
        return tuple(kernel(*_given(operands)))
    return run_formulas(spec, (VALUE,), operands, library(), flag_faults=True)


@partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(
    spec: Spec, fused: bool, operands: Operands, tangents: Sequence[Any]
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    moving = {
        index: x
        for index, x in enumerate(tangents)
        if x is not None and not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0
    }
    closed = {i: x for i, x in moving.items() if spec.operand_names[i] in spec.closed_forms}
    others = {i: x for i, x in moving.items() if i not in closed}
    request = tuple(gradient_of(spec.operand_names[index]) for index in closed)
    has_kernel = fused and closed and isinstance(choose(spec, request, operands), Executable)

    terms = []
    if has_kernel and takes_gradients_early(spec, [*closed.values()]):
        value, *grads, fault = outputs(spec, (VALUE, *request), fused, operands)
        terms.append(Linear(_dot, _scaled, len(grads))(value, *grads, *closed.values()))
    else:
        value, fault = _value(spec, fused, *operands)
        if closed:
            tangent = _tangent(spec, request, operands)
            function = tangent if has_kernel else lambda *x: tangent.formulas(*x)[0]
            terms.append(function(value, *_given(operands), *closed.values()))
    if others:
        terms.append(_differentiate_formula(spec, operands, others))
    change = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)
    return (value, fault), (change, SymbolicZero(jax.typeof(fault).to_tangent_aval()))


def _dot(value: Array, *arrays: Array) -> list[Array]:
    """The tangent of a masked element may be NaN."""
    grads, tangents = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    pairs = zip(grads, tangents, strict=True)
    terms = [jnp.where(g == 0, 0, g * x).sum().astype(value.dtype) for g, x in pairs]
    return [sum(terms[1:], terms[0])]


def _scaled(value: Array, *arrays: Array) -> list[Array]:
    """XLA drops all of this for an upstream gradient of 1. A masked 0 must stay 0 beside ∞."""
    *grads, scale = arrays
    return [jnp.where(jnp.isfinite(scale) | (g != 0), g * scale.astype(g.dtype), 0) for g in grads]


def _tangent(spec: Spec, request: Request, operands: Operands) -> Linear:
    """The gradients are linear in the upstream value, and their transpose is the tangent."""
    place, count = _placer(operands), len(request)

    def gradients(fused: bool, value: Array, *arrays: Array) -> Sequence[Array]:
        return outputs(spec, request, fused, (*place(arrays)[:-1], arrays[-1]))[:-1]

    def formulas(value: Array, *arrays: Array) -> Sequence[Array]:
        plain = partial(gradients, False, value, *arrays[:-count])
        return jax.linear_transpose(plain, value)(arrays[-count:])

    return Linear(formulas, partial(gradients, True), count)


def _differentiate_formula(spec: Spec, operands: Operands, tangents: dict[int, Array]) -> Array:
    """The value's tangent, for the operands that have no closed form."""

    def formula(*changed: Array) -> Array:
        replaced = dict(zip(tangents, changed, strict=True))
        current = tuple(replaced.get(index, x) for index, x in enumerate(operands))
        return run_formulas(spec, (VALUE,), current, library())[0]

    return jax.jvp(formula, [operands[index] for index in tangents], [*tangents.values()])[1]
