"""JAX arrays: every call is jitted, and runs CPU kernels or the formulas."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xploss._backends import numpy as numpy_backend
from xploss._backends.fused import SWITCHED_OFF, backward
from xploss._backends.host import as_numpy
from xploss._backends.jax import autodiff
from xploss._backends.labelled import converted
from xploss._kernels import switch
from xploss._kernels.executable import Unfused
from xploss._plan import TOTAL_WEIGHT, VALUE, Definition, Operands, Request, Spec, operand_of
from xploss.typing import Array


def run(loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
    spec = loss._spec
    operands = converted(spec, operands, as_jax, _narrows)
    *outputs, fault = _run(spec, request, switch.enabled, operands)
    if _on_host(fault) and fault:
        # Running the call again on concrete values raises an error that names the bad value. JAX
        # cannot raise from within a loop over blocks, so such a loss runs on NumPy.
        if spec.has_plan:
            spec.run(replace(autodiff.library(), concrete=True), request, jax.device_get(operands))
        elif not any(isinstance(x, jax.core.Tracer) for x in operands):
            numpy_backend.run_plain(spec, (VALUE,), jax.device_get(operands))
    return tuple(outputs)


def explain(loss: Definition, request: Request, operands: Operands) -> str:
    spec, operands = loss._spec, converted(loss._spec, operands, as_jax, _narrows)
    autodiff.library().plan(spec, request, operands)
    if switch.enabled and autodiff.runs_in_passes(spec):
        return "jitted JAX code, arranged so that XLA makes one kernel of each pass over the data"
    found = autodiff.choose(spec, request, operands) if switch.enabled else SWITCHED_OFF
    if isinstance(found, Unfused):
        return f"jitted JAX code, because {found.reason}"
    kernel = f"{found.summary}, on XLA's threads"
    return kernel + backward(bool(autodiff.early_gradients(spec, operands, spec.input_names[:1])))


def to_numpy(x: Array, label: str) -> np.ndarray | None:
    return None if isinstance(x, jax.core.Tracer) else as_numpy(x, label)


def as_jax(x: Any, label: str) -> Array:
    """`x` as a JAX array."""
    if isinstance(x, jax.Array):
        return x
    if _lists_arrays(x):
        return jnp.asarray(x)
    array = as_numpy(x, label)
    if array.dtype.kind in "iu":
        # Without x64, JAX would wrap a large integer around to a plausible one.
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        array = narrowed if np.array_equal(narrowed, array) else array.astype(float)
    return jnp.asarray(array)


def _lists_arrays(x: Any) -> bool:
    return isinstance(x, list | tuple) and any(isinstance(v, jax.Array) for v in jax.tree.leaves(x))


def _narrows(x: Any) -> bool:
    return not (isinstance(x, jax.Array) or jax.enable_x64.value or _lists_arrays(x))


def _on_host(x: Array) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return x.is_fully_addressable and all(device.platform == "cpu" for device in x.devices())


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(spec: Spec, request: Request, fused: bool, operands: Operands) -> tuple[Array, ...]:
    """The outputs, and whether an input was outside its domain."""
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
    """How each output is sharded, and then the fault flag.

    A derivative is sharded like its input, and a value for each unit like those units.
    """
    inputs = {name: jax.typeof(x).sharding.spec for name, x in spec.named(operands).items()}
    pred = inputs[spec.input_names[0]]
    units = spec.unit_axes(len(pred)) if spec.reduction == "none" else ()
    own = inputs | {VALUE: jax.P(*(pred[axis] for axis in units)), TOTAL_WEIGHT: jax.P()}
    return [*(own.get(operand_of(output), pred) for output in request), jax.P()]
