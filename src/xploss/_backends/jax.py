"""JAX arrays: the formulas under `jit`, with the closed form as their derivative rule."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from xploss._backends.formulas import Library, plan_for, run_formulas
from xploss._backends.host import as_numpy
from xploss._backends.labelled import paired
from xploss._plan.request import VALUE, Operands, Request, gradient_of
from xploss._plan.spec import Spec
from xploss.typing import Array


def _log1p(x: Array) -> Array:
    """XLA's float64 `log1p` is off by up to 120 eps near −0.41."""
    if x.dtype != np.float64:
        return jnp.log1p(x)
    return jnp.where(x < -0.25, jnp.log(1 + x), jnp.log1p(x))


_XP = SimpleNamespace(**{**vars(jnp), "log1p": _log1p})


def run(loss: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    spec = loss._spec
    operands = _convert(spec, operands)
    *outputs, fault = _run(spec, request, operands)
    if _on_host(fault) and fault:
        # This names the value, which it could not pick out of a sharded array.
        run_formulas(spec, request, jax.device_get(operands), _library(concrete=True))
    return tuple(outputs)


def explain(loss: Any, request: Request, operands: Operands) -> str:
    plan_for(loss._spec, request, _convert(loss._spec, operands), _library())
    return "jitted JAX code, because XLA fuses the formulas itself"


def to_numpy(x: Array, label: str) -> np.ndarray | None:
    return None if isinstance(x, jax.core.Tracer) else as_numpy(x, label)


def as_jax(x: Any, label: str) -> Array:
    """`x` as a JAX array."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, list | tuple) and any(isinstance(v, jax.Array) for v in jax.tree.leaves(x)):
        return jnp.asarray(x)
    array = as_numpy(x, label)
    if array.dtype.kind in "iu":
        # Without x64, JAX would wrap a large integer around to a plausible one.
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        array = narrowed if np.array_equal(narrowed, array) else array.astype(float)
    return jnp.asarray(array)


def _convert(spec: Spec, operands: Operands) -> Operands:
    return tuple(
        x if x is None or type(x) is float else as_jax(x, f"{spec.name}: {name}")
        for name, x in zip(spec.operand_names, paired(spec, operands), strict=True)
    )


def _on_host(x: Array) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return x.is_fully_addressable and all(device.platform == "cpu" for device in x.devices())


def _library(*, concrete: bool = False) -> Library:
    default_float = str(jax.dtypes.canonicalize_dtype(float))
    return Library(
        _XP,
        lambda name: jax.dtypes.canonicalize_dtype(jnp.dtype(name)),
        str,
        default_float,
        concrete=concrete,
        detach=jax.lax.stop_gradient,
    )


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    """The outputs, and whether an input was outside its domain."""
    shardings = [jax.typeof(x).sharding for x in operands if x is not None]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return _outputs(spec, request, operands)
    # Along explicit axes, each gather or sort in a formula would have to say how it is sharded.
    return jax.sharding.auto_axes(
        partial(_outputs, spec, request),
        axes=mesh.explicit_axes,
        out_sharding=tuple(
            jax.NamedSharding(mesh, p) for p in _partitions(spec, request, operands)
        ),
    )(operands)


def _partitions(spec: Spec, request: Request, operands: Operands) -> list[jax.P]:
    """A gradient is sharded like its input, and any other output like the prediction."""
    stages = plan_for(spec, request, operands, _library()).stages
    axes = {slot.name: slot.axes for stage in stages for slot in stage.results}
    inputs = zip(spec.input_names, operands, strict=False)
    own = {gradient_of(name): jax.typeof(x).sharding.spec for name, x in inputs}
    pred = jax.typeof(operands[0]).sharding.spec
    return [*(own.get(out, jax.P(*(pred[axis] for axis in axes[out]))) for out in request), jax.P()]


def _outputs(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    *outputs, fault = run_formulas(spec, request, operands, _library(), flag_faults=True)
    if VALUE in request:
        outputs[request.index(VALUE)] = _value(spec, *operands)
    return *outputs, fault


def _formula(spec: Spec, *operands: Any) -> Array:
    return run_formulas(spec, (VALUE,), operands, _library())[0]


_value = jax.custom_jvp(_formula, nondiff_argnums=(0,))


def _value_jvp(spec: Spec, operands: Operands, tangents: Sequence[Any]) -> tuple[Array, Array]:
    value = _value(spec, *operands)
    moving = [
        index
        for index, tangent in enumerate(tangents)
        if tangent is not None
        and not isinstance(tangent, SymbolicZero)
        and tangent.dtype != jax.dtypes.float0
    ]
    closed = [index for index in moving if spec.operand_names[index] in spec.closed_forms]
    others = [index for index in moving if index not in closed]

    terms = []
    if closed:
        # The gradients are linear in the upstream value, and their transpose is the tangent. So
        # reverse mode, which transposes again, runs the same code as `grad` does.
        request = tuple(gradient_of(spec.operand_names[index]) for index in closed)
        transposed = jax.linear_transpose(
            lambda upstream: run_formulas(spec, request, (*operands[:-1], upstream), _library()),
            value,
        )
        terms += transposed(tuple(tangents[index] for index in closed))
    if others:
        primals = [operands[index] for index in others]
        directions = [tangents[index] for index in others]
        terms.append(jax.jvp(_formula_of(spec, operands, others), primals, directions)[1])
    return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)


_value.defjvp(_value_jvp, symbolic_zeros=True)


def _formula_of(spec: Spec, operands: Operands, indices: list[int]) -> Callable[..., Array]:
    """The value as a function of some operands, for those that have no closed form."""

    def formula(*changed: Array) -> Array:
        replaced = dict(zip(indices, changed, strict=True))
        return _formula(spec, *(replaced.get(index, x) for index, x in enumerate(operands)))

    return formula
