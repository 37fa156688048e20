"""Computes a request on traced arrays, with the closed form as the value's derivative rule."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from xploss._backends.jax import ffi, passes
from xploss._backends.jax.library import JaxLibrary, as_function, xp
from xploss._backends.jax.primitives import Kernel, Linear
from xploss._backends.library import Library
from xploss._internals.jax import HAS_PRIMITIVES
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.executable import Executable, Unfused, compile_call
from xploss._plan import TOTAL_WEIGHT, UPSTREAM, VALUE, Operands, Request, Spec, gradient_of
from xploss._plan.stage import ArrayInfo
from xploss.typing import Array

FEWEST_IN_EXAMPLE = 2**8
"""The fewest elements that get a kernel.

With fewer the formulas are as quick, however many examples a `vmap` adds.
"""


def library(fused: bool = False) -> Library:
    """JAX as a `Library`. If `fused`, the losses within a loop over blocks may run as kernels."""

    def evaluate(spec: Spec, request: Request, operands: Operands) -> Sequence[Array]:
        # A denominator needs only the product's shape, so it is given one number, broadcast. It
        # uses no kernel, for which that array would be stored in full.
        return outputs(spec, request, fused and request != (TOTAL_WEIGHT,), operands)[:-1]

    return JaxLibrary(
        xp,
        str(jax.dtypes.canonicalize_dtype(float)),
        lambda name: jax.dtypes.canonicalize_dtype(jnp.dtype(name)),
        on_gpu=jax.default_backend() != "cpu",
        detach=jax.lax.stop_gradient,
        sums_in_memory_order=False,
        fused=evaluate,
    )


def _varying_alike(operands: Operands) -> Operands:
    """The operands, each marked as varying over every mesh axis over which any of them varies.

    Under `shard_map`, a gradient varies between shards if any operand does.
    """

    def varying(x: Array) -> frozenset[Any]:
        return frozenset() if x is None else jax.typeof(x).manual_axis_type.varying

    def cast(x: Array) -> Array:
        missing = tuple(axes - varying(x))
        return jax.lax.pcast(x, missing, to="varying") if missing and x is not None else x

    axes = frozenset[Any]().union(*map(varying, operands))
    return tuple(map(cast, operands))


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
    operands = _varying_alike(tuple(None if x is None else jnp.asarray(x) for x in operands))
    if request == (VALUE,):
        return _value(spec, fused, *operands)
    if kernel := fused and _kernel(spec, request, operands):
        return tuple(kernel(*_given(operands)))
    results = spec.run(library(fused), request, operands, flag_faults=True)
    if request[0] == VALUE and spec.has_plan:  # so that its derivative is the closed form
        return _value(spec, False, *operands)[0], *results[1:]
    return results


def early_gradients(spec: Spec, operands: Operands, names: Iterable[str]) -> Request:
    """As `Spec.early_gradients`, for the operands of these names."""
    dtypes = {name: str(jax.typeof(x).dtype) for name, x in spec.named(operands).items()}
    return spec.early_gradients({x: dtypes[x] for x in names}, dtypes[spec.input_names[0]], False)


def _given(operands: Operands) -> list[Array]:
    return [x for x in operands if x is not None]


def _placer(operands: Operands) -> Callable[[Sequence[Array]], Operands]:
    """A function that puts other arrays in the places of the operands that are not None.

    The function keeps no reference to the operands themselves.
    """
    present = [x is not None for x in operands]

    def place(arrays: Sequence[Array]) -> Operands:
        remaining = iter(arrays)
        return tuple(next(remaining) if given else None for given in present)

    return place


def runs_in_passes(spec: Spec) -> bool:
    """Whether XLA gets the loss as one kernel for each pass, which pays on a GPU or a TPU.

    With several named axes, a call has many stages, and XLA moves less if it may share their work.
    """
    if not HAS_PRIMITIVES or not spec.has_plan or jax.default_backend() == "cpu":
        return False
    return len(spec.cls.named_axes) < 2 and spec.hooks.is_arithmetic(VALUE)


def _kernel(spec: Spec, request: Request, operands: Operands) -> Callable[..., Any] | None:
    """The quick way to the outputs from the given operands. Its derivative is the formulas'."""
    executable, place = choose(spec, request, operands), _placer(operands)

    def plain(*arrays: Array) -> tuple[Array, ...]:
        return outputs(spec, request, False, place(arrays))

    if isinstance(executable, CpuExecutable):
        return Kernel(spec.name, executable, plain)
    if not runs_in_passes(spec):
        return None
    quick = dataclasses.replace(library(), detach=None, rewrite=passes.for_rows_of)
    function = jax.custom_jvp(lambda *x: spec.run(quick, request, place(x), flag_faults=True))
    function.defjvp(partial(jax.jvp, plain))
    return function


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _value(spec: Spec, fused: bool, *operands: Array) -> tuple[Array, ...]:
    if kernel := fused and _kernel(spec, (VALUE,), operands):
        return tuple(kernel(*_given(operands)))
    return spec.run(library(fused), (VALUE,), operands, flag_faults=True)


@partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(
    spec: Spec, fused: bool, operands: Operands, tangents: Operands
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    moving = {
        name: x
        for name, x in spec.named(tangents).items()
        if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0
    }
    closed = {name: x for name, x in moving.items() if name in spec.differentiable}
    others = {name: x for name, x in moving.items() if name not in closed}
    request = tuple(map(gradient_of, closed))
    # XLA cannot move the gradients of a kernel or a loop to the pass that needs them, so the code
    # below chooses whether they are computed along with the value or later.
    opaque = closed and (
        not spec.has_plan or (fused and isinstance(choose(spec, request, operands), Executable))
    )

    terms = []
    if closed and fused and runs_in_passes(spec):
        # Both directions ask for the same outputs. XLA then finds that their reductions are the
        # same, and drops what each does not use.
        value, *_, fault = outputs(spec, (VALUE, *request), fused, operands)
        tangent = _tangent(spec, fused, [*closed], operands, beside=(VALUE,))
        terms.append(tangent(value, *_given(operands), *closed.values()))
    elif opaque and (early := early_gradients(spec, operands, closed)):
        value, *grads, fault = outputs(spec, (VALUE, *early), fused, operands)
        terms.append(Linear(_dot, _scaled, len(grads))(value, *grads, *closed.values()))
    else:
        value, fault = _value(spec, fused, *operands)
        if closed:
            tangent = _tangent(spec, fused, [*closed], operands)
            function = tangent if opaque else lambda *x: tangent.formulas(*x)[0]
            terms.append(function(value, *_given(operands), *closed.values()))
    if others:
        terms.append(_by_autodiff(spec, operands, others))
    change = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)
    return (value, fault), (change, SymbolicZero(jax.typeof(fault).to_tangent_aval()))


def _dot(value: Array, *arrays: Array) -> list[Array]:
    """The sum of each gradient times its tangent. `arrays` has the gradients, then the tangents.

    Elements whose gradient is 0 are left out, since the tangent of a masked element may be NaN.
    """
    grads, tangents = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    pairs = zip(grads, tangents, strict=True)
    terms = [jnp.where(g == 0, 0, g * x).sum().astype(value.dtype) for g, x in pairs]
    total = sum(terms[1:], terms[0])
    return [jnp.zeros_like(value).at[0].set(total) if value.ndim else total]


def _scaled(value: Array, *arrays: Array) -> list[Array]:
    """Each gradient times the upstream gradient, which is the last of `arrays`.

    A masked element's 0 must stay 0 even if the upstream gradient is ∞. XLA removes all of this
    work for an upstream gradient of 1.
    """
    *grads, scale = arrays
    scale = scale[0] if scale.ndim else scale
    return [jnp.where(jnp.isfinite(scale) | (g != 0), g * scale.astype(g.dtype), 0) for g in grads]


def _tangent(
    spec: Spec, fused: bool, names: Sequence[str], operands: Operands, beside: Request = ()
) -> Linear:
    """The function that gives the value's tangent from the tangents of the named operands.

    The gradients are linear in the upstream gradient, and this function is their transpose.
    """
    place, count, request = _placer(operands), len(names), tuple(map(gradient_of, names))

    def gradients(fused: bool, value: Array, *arrays: Array) -> Sequence[Array]:
        given = spec.replacing(place(arrays), {UPSTREAM: arrays[-1]})
        return outputs(spec, beside * fused + request, fused, given)[-count - 1 : -1]

    def formulas(value: Array, *arrays: Array) -> Sequence[Array]:
        if not spec.has_plan:  # the transpose of a loop would store every block
            tangents = dict(zip(names, arrays[-count:], strict=True))
            return [_by_autodiff(spec, place(arrays), tangents)]
        plain = partial(gradients, False, value, *arrays[:-count])
        return jax.linear_transpose(plain, value)(arrays[-count:])

    return Linear(formulas, partial(gradients, fused), count)


def _by_autodiff(spec: Spec, operands: Operands, tangents: dict[str, Array]) -> Array:
    """The value's tangent, from the array code that computes it."""
    function, primals = as_function(library(), spec, (VALUE,), operands, tangents)
    return jax.jvp(function, primals, [*tangents.values()])[1][0]
