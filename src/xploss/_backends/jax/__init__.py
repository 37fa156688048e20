"""JAX arrays: every call is jitted, and runs CPU kernels or the formulas."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xploss._backends.formulas import Library as Library
from xploss._backends.formulas import plan_for, run_formulas
from xploss._backends.fused import SWITCHED_OFF, backward
from xploss._backends.host import as_numpy
from xploss._backends.jax import autodiff
from xploss._backends.labelled import paired
from xploss._kernels import switch
from xploss._kernels.executable import Unfused
from xploss._plan.definition import Definition
from xploss._plan.request import VALUE as VALUE
from xploss._plan.request import Operands, Request, gradient_of
from xploss._plan.spec import Spec, named
from xploss.typing import Array


def run(loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
    spec = loss._spec
    operands = _convert(spec, operands)
    *outputs, fault = _run(spec, request, switch.enabled, operands)
    if _on_host(fault) and fault:
        # This names the value, which it could not pick out of a sharded array.
        run_formulas(spec, request, jax.device_get(operands), autodiff.library(concrete=True))
    return tuple(outputs)


def explain(loss: Definition, request: Request, operands: Operands) -> str:
    spec, operands = loss._spec, _convert(loss._spec, operands)
    plan_for(spec, request, operands, autodiff.library())
    found = autodiff.choose(spec, request, operands) if switch.enabled else SWITCHED_OFF
    if isinstance(found, Unfused):
        return f"jitted JAX code, because {found.reason}"
    kernel = f"{found.summary}, on XLA's threads"
    return kernel + backward(autodiff.takes_gradients_early(spec, operands[:1]))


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


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(spec: Spec, request: Request, fused: bool, operands: Operands) -> tuple[Array, ...]:
    """The outputs, and whether an input was outside its domain."""
    operands = _varying_alike(operands)
    shardings = [jax.typeof(x).sharding for x in operands if x is not None]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return autodiff.outputs(spec, request, fused, operands)
    # Along explicit axes, each gather or sort in a formula would have to say how it is sharded.
    return jax.sharding.auto_axes(
        partial(autodiff.outputs, spec, request, fused),
        axes=mesh.explicit_axes,
        out_sharding=tuple(
            jax.NamedSharding(mesh, p) for p in _partitions(spec, request, operands)
        ),
    )(operands)


def _partitions(spec: Spec, request: Request, operands: Operands) -> list[jax.P]:
    """A gradient is sharded like its input, and any other output like the prediction."""
    stages = plan_for(spec, request, operands, autodiff.library()).stages
    axes = {slot.name: slot.axes for stage in stages for slot in stage.results}
    inputs = named(spec, operands).items()
    own = {gradient_of(name): jax.typeof(x).sharding.spec for name, x in inputs}
    pred = jax.typeof(operands[0]).sharding.spec
    return [*(own.get(out, jax.P(*(pred[axis] for axis in axes[out]))) for out in request), jax.P()]


def _varying_alike(operands: Operands) -> Operands:
    """Under `shard_map`, a gradient varies between shards if any operand does."""

    def varying(x: Array) -> frozenset[Any]:
        return frozenset() if x is None else jax.typeof(x).manual_axis_type.varying

    def cast(x: Array) -> Array:
        missing = tuple(axes - varying(x))
        return jax.lax.pcast(x, missing, to="varying") if missing and x is not None else x

    axes = frozenset[Any]().union(*map(varying, operands))
    return tuple(map(cast, operands))
