"""The loop in JAX: a `scan`, whose derivative rule runs the loop again or gives its gradients."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from xploss._backends import jax as jax_backend
from xploss._backends import numpy as numpy_backend
from xploss._backends.blocks import eager
from xploss._backends.blocks.loop import Arrays, Block, InBlocks, Job, Library, sweep
from xploss._backends.formulas import run_formulas
from xploss._backends.jax import autodiff
from xploss._backends.jax.namespace import xp
from xploss._backends.jax.primitives import Linear
from xploss._kernels import switch
from xploss._plan.request import Operands, Request, gradient_of
from xploss._plan.spec import Spec, named
from xploss.typing import Array


class _Jax(Library):
    xp = xp

    def __init__(self, fused: bool) -> None:
        self.fused, self.on_gpu = fused, jax.default_backend() != "cpu"

    def evaluate(self, spec: Spec, request: Request, operands: Operands) -> Sequence[Array]:
        return autodiff.outputs(spec, request, self.fused, operands)[:-1]

    def pull_back(
        self, function: Callable[..., Array], arrays: Sequence[Array], upstream: Array
    ) -> Sequence[Array]:
        value, pull_back = jax.vjp(function, *arrays)
        return pull_back(upstream.astype(value.dtype))

    def outputs(self, job: Job, arrays: Arrays) -> list[Array]:
        return _outputs(job, self.fused, _varying_alike(arrays))

    def outputs_and_gradients(
        self, job: Job, arrays: Arrays, wanted: tuple[str, ...], upstream: Array
    ) -> tuple[list[Array], Arrays]:
        return super().outputs_and_gradients(job, _varying_alike(arrays), wanted, upstream)

    def total_weight(self, spec: Spec, request: Request, operands: Operands) -> Array:
        return run_formulas(spec, request, operands, autodiff.library())[0]

    def for_product(self, *arrays: Array) -> list[Array]:
        return [x.astype(jnp.result_type(float, *arrays)) for x in arrays]

    def product(self, name: str, left: Array, right: Array, bias: Array | None) -> Array:
        scores = jnp.matmul(left, right.T, preferred_element_type=self.working_dtype(left))
        return scores if bias is None else scores + bias

    def times(self, grad: Array, right: Array) -> Array:
        return jnp.matmul(grad.astype(right.dtype), right, preferred_element_type=grad.dtype)

    def scan(self, block: Block, totals: Arrays, rows: Arrays, size: int) -> tuple[Arrays, Arrays]:
        count = next(iter(rows.values())).shape[0]
        if count <= size:
            return block(totals, rows)
        fewest = -(-count // size)
        blocks = next((n for n in range(fewest, 2 * fewest) if count % n == 0), fewest)
        end = count - count % blocks
        # The blocks interleave, so that each has rows from every shard and keeps all devices busy.
        grids = jax.tree.map(lambda x: x[:end].reshape(end // blocks, blocks, *x.shape[1:]), rows)

        def step(totals: Arrays, index: Array) -> tuple[Arrays, Arrays]:
            cut = partial(jax.lax.dynamic_index_in_dim, index=index, axis=1, keepdims=False)
            return block(totals, jax.tree.map(cut, grids))

        totals, results = jax.lax.scan(step, totals, jnp.arange(blocks))
        results = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(end, *x.shape[2:]), results)
        if end < count:
            totals, rest = self.scan(block, totals, jax.tree.map(lambda x: x[end:], rows), size)
            results = jax.tree.map(lambda *parts: jnp.concatenate(parts), results, rest)
        return totals, results


def run(loss: InBlocks, request: Request, operands: Operands) -> tuple[Array, ...]:
    spec = loss._spec
    arrays = {
        name: x if type(x) is float else jax_backend.as_jax(x, f"{spec.name}: {name}")
        for name, x in named(spec, operands).items()
    }
    results = _run(spec, request, switch.enabled, arrays)
    if jax_backend._on_host(results[0]) and np.isnan(results[0]).any():
        # If a bad label or weight is the cause, NumPy names it.
        eager.run(numpy_backend, loss, request, jax.device_get(operands))
    return tuple(results)


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(spec: Any, request: Request, fused: bool, arrays: Arrays) -> Sequence[Array]:
    compute = partial(spec.cls._compute, spec, _Jax(fused), request)
    shardings = {gradient_of(name): jax.typeof(x).sharding for name, x in arrays.items()}
    mesh = next((sharding.mesh for sharding in shardings.values() if any(sharding.spec)), None)
    if mesh is None:
        return compute(arrays)
    # Along explicit axes, each slice and product would have to say how it is sharded.
    specs = [shardings[output].spec if output in shardings else jax.P() for output in request]
    placed = [jax.NamedSharding(mesh, partition) for partition in specs]
    out = placed if len(placed) > 1 else placed[0]
    return jax.sharding.auto_axes(compute, axes=mesh.explicit_axes, out_sharding=out)(arrays)


def _varying_alike(arrays: Arrays) -> Arrays:
    """Under `shard_map`, a total varies between shards if any array does."""
    given = tuple(map(jnp.asarray, arrays.values()))
    return dict(zip(arrays, jax_backend._varying_alike(given), strict=True))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _outputs(job: Job, fused: bool, arrays: Arrays) -> list[Array]:
    return sweep(job, _Jax(fused), arrays)[0]


@partial(_outputs.defjvp, symbolic_zeros=True)
def _outputs_jvp(
    job: Job, fused: bool, primals: tuple[Arrays], tangents: tuple[Arrays]
) -> tuple[list[Array], list[Any]]:
    (arrays,), names = primals, tuple(primals[0])
    moving = {
        name: x
        for name, x in tangents[0].items()
        if not isinstance(x, SymbolicZero)
        and x.dtype != jax.dtypes.float0
        and name not in job.stationary
    }
    wanted = tuple(moving)
    # In float16, a gradient could underflow before a loss scale reached it.
    if job.is_one_number and all(arrays[p.left].dtype != jnp.float16 for p in job.products):
        (value,), grads = sweep(job, _Jax(fused), arrays, wanted, [1.0])
        changes = [(grads[name] * x).sum().astype(value.dtype) for name, x in moving.items()]
        return [value], [sum(changes[1:], changes[0]) if changes else jnp.zeros_like(value)]

    # One linear function of all the outputs, so that backward runs the loop once.
    outputs = _outputs(job, fused, arrays)
    shapes = [x.shape for x in outputs[: len(outputs) - job.argmax]]
    ends = list(itertools.accumulate(x.size for x in outputs[: len(shapes)]))[:-1]

    def join(parts: Sequence[Array]) -> Array:
        return jnp.concatenate([x.ravel() for x in parts[: len(shapes)]])

    def split(joined: Array) -> list[Array]:
        return list(map(jnp.reshape, jnp.split(joined, ends), shapes))

    def tangent(_: Array, *given: Array) -> list[Array]:
        fixed = dict(zip(names, given, strict=False))

        def joined(*changed: Array) -> Array:
            return join(sweep(job, _Jax(False), fixed | dict(zip(wanted, changed, strict=True)))[0])

        return [jax.jvp(joined, tuple(map(fixed.get, wanted)), given[len(names) :])[1]]

    def gradients(_: Array, *given: Array) -> list[Array]:
        fixed = dict(zip(names, given, strict=False))
        grads = sweep(job, _Jax(fused), fixed, wanted, split(given[-1]), with_outputs=False)[1]
        return [grads[name].astype(fixed[name].dtype) for name in wanted]

    linear = Linear(tangent, gradients, len(wanted))
    changes = split(linear(join(outputs), *arrays.values(), *moving.values()))
    unmoved = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in outputs[len(shapes) :]]
    return outputs, changes + unmoved
