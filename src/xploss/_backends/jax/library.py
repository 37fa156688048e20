"""JAX as array code sees it: `jax.numpy` with workarounds for XLA, and the loop over blocks."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xploss._backends.library import Arrays, Library, Step
from xploss._plan import Operands, Request, Spec
from xploss.typing import Array


def _log1p(x: Array) -> Array:
    """XLA's float64 `log1p` is off by up to 120 eps near −0.41."""
    if x.dtype != np.float64:
        return jnp.log1p(x)
    return jnp.where(x < -0.25, jnp.log(1 + x), jnp.log1p(x))


def _astype(x: Array, dtype: Any, **options: Any) -> Array:
    """`astype`, which converts booleans to floats by a `where`.

    XLA turns a product with a converted condition into a selection, which would drop a NaN.
    """
    x = jnp.asarray(x)
    if x.dtype == bool and jnp.issubdtype(dtype, jnp.floating):
        return jnp.where(x, jnp.ones((), dtype), jnp.zeros((), dtype))
    return jnp.astype(x, dtype, **options)


def _scatter(shape: tuple[int, ...], index: Array, x: Array, fill: float) -> Array:
    """Zeros with `x` at `index` along the last axis.

    It goes row by row, or XLA would gather the rows from all devices.
    """
    blank = jnp.full(shape[-1], fill, x.dtype)
    return jnp.vectorize(lambda i, row: blank.at[i].set(row), signature="(n),(n)->(m)")(index, x)


def _scan(step: Any, start: Any, parts: Any, reverse: bool, needed: Array | None) -> Any:
    """`lax.scan`, which skips each step that is not `needed`."""
    if needed is None:
        return jax.lax.scan(step, start, parts, reverse=reverse)

    def step_if_needed(carried: Any, given: Any) -> Any:
        return jax.lax.cond(given[0], step, lambda carried, _: (carried, []), carried, given[1])

    return jax.lax.scan(step_if_needed, start, (needed, parts), reverse=reverse)


def _searchsorted(ordered: Array, x: Array, side: str = "left") -> Array:
    """`searchsorted`, by stable sorts if the length is symbolic, since JAX's cannot export that."""
    if isinstance(count := x.shape[0], int):
        return jnp.searchsorted(ordered, x, side=side)
    ranks = jnp.concat([x, ordered] if side == "left" else [ordered, x]).argsort().argsort()
    return (ranks[:count] if side == "left" else ranks[-count:]) - x.argsort().argsort()


xp = SimpleNamespace(**{**vars(jnp), "log1p": _log1p, "astype": _astype})
xp.scan, xp.scatter = _scan, _scatter
xp.searchsorted = _searchsorted


def as_function(
    library: Library, spec: Spec, request: Request, operands: Operands, names: Iterable[str]
) -> tuple[Callable[..., tuple[Array, ...]], list[Array]]:
    """A call's array code as a function of the operands of these names, and their values."""

    def outputs(*changed: Array) -> tuple[Array, ...]:
        current = spec.replacing(operands, dict(zip(names, changed, strict=True)))
        return spec.run(library, request, current)

    return outputs, [jnp.asarray(spec.named(operands)[name]) for name in names]


def _matmul(left: Array, right: Array, dtype: Any) -> Array:
    """The product in the precision of its factors, unless the user has set one for all products.

    By default a TPU would round float32 factors to bfloat16, and a GPU to 11 bits.
    """
    is_free = left.dtype.itemsize > 2 and not jax.default_matmul_precision.value
    precision = "highest" if is_free else None
    return jnp.matmul(left, right, precision=precision, preferred_element_type=dtype)


class JaxLibrary(Library):
    def pull_back(
        self,
        spec: Spec,
        request: Request,
        operands: Operands,
        wanted: Sequence[str],
        *upstream: Array,
    ) -> Sequence[Array]:
        function, primals = as_function(self, spec, request, operands, wanted)
        results, pull_back = jax.vjp(function, *primals)
        pairs = zip(results, upstream, strict=True)
        return pull_back(tuple((jnp.ones_like(x) * pull).astype(x.dtype) for x, pull in pairs))

    def product_dtype(self, left: Array, right: Array) -> Any:
        return jnp.result_type(float, left, right)

    def product(self, left: Array, right: Array, bias: Array | None, spare: Array | None) -> Array:
        scores = _matmul(left, right.T, self.working_dtype(left))
        return scores if bias is None else scores + bias

    def times(self, grad: Array, right: Array) -> Array:
        return _matmul(grad.astype(right.dtype), right, grad.dtype)

    def materialised(self, x: Array) -> Array:
        if self.on_gpu:
            return jax.lax.optimization_barrier(x)
        # On the CPU, XLA drops a barrier before it fuses, but it cannot fuse across a branch.
        return jax.lax.cond(jax.lax.optimization_barrier(True), lambda: x, lambda: x + x)

    def scan(self, step: Step, totals: Arrays, rows: Arrays, size: int) -> tuple[Arrays, Arrays]:
        count = next(iter(rows.values())).shape[0]
        if not isinstance(count, int):
            return _scan_symbolic(step, totals, rows, size)
        if count <= size:
            return step(totals, rows)
        if (devices := _devices_sharing(rows)) > 1 and count % devices == 0:
            # With totals of its own on each device, they are summed once and not for each block.
            groups = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), rows)
            zeros = jax.tree.map(jnp.zeros_like, totals)
            each, results = jax.vmap(lambda x: self._scan(step, zeros, x, size))(groups)
            totals = jax.tree.map(lambda total, x: total + x.sum(0), totals, each)
            return totals, jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results)
        return self._scan(step, totals, rows, size)

    def _scan(self, step: Step, totals: Arrays, rows: Arrays, size: int) -> tuple[Arrays, Arrays]:
        if (count := next(iter(rows.values())).shape[0]) <= size:
            return step(totals, rows)
        fewest = -(-count // size)
        blocks = next((n for n in range(fewest, 2 * fewest) if count % n == 0), fewest)
        end = count - count % blocks
        # The blocks interleave, so that each has rows from every shard and keeps all devices busy.
        grids = jax.tree.map(lambda x: x[:end].reshape(end // blocks, blocks, *x.shape[1:]), rows)

        def on_block(totals: Arrays, index: Array) -> tuple[Arrays, Arrays]:
            cut = partial(jax.lax.dynamic_index_in_dim, index=index, axis=1, keepdims=False)
            return step(totals, jax.tree.map(cut, grids))

        totals, results = jax.lax.scan(on_block, totals, jnp.arange(blocks))
        results = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(end, *x.shape[2:]), results)
        if end < count:
            totals, rest = self._scan(step, totals, jax.tree.map(lambda x: x[end:], rows), size)
            results = jax.tree.map(lambda *parts: jnp.concatenate(parts), results, rest)
        return totals, results


def _devices_sharing(rows: Arrays) -> int:
    """How many devices the rows may be spread over. A trace knows the mesh, but not its use."""
    mesh = jax.typeof(next(iter(rows.values()))).sharding.mesh
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def _scan_symbolic(step: Step, totals: Arrays, rows: Arrays, size: int) -> tuple[Arrays, Arrays]:
    """For an export with a symbolic batch: whole blocks, and then one of 1 to `size` rows.

    JAX must be able to prove that each length is positive. So the scan takes one step too many,
    which is discarded, and rows are gathered, since a gather may go beyond the end.
    """
    count = next(iter(rows.values())).shape[0]
    blocks, rest = (count - 1) // size, (count - 1) % size + 1

    def gathered(arrays: Arrays, start: Array, length: Any) -> Arrays:
        return jax.tree.map(lambda x: x[start + jnp.arange(length)], arrays)

    def on_block(totals: Arrays, index: Array) -> tuple[Arrays, Arrays]:
        grown, results = step(totals, gathered(rows, index * size, size))
        return jax.tree.map(partial(jnp.where, index < blocks), grown, totals), results

    def joined(whole: Array, last: Array) -> Array:
        block, row = jnp.divmod(jnp.arange(count), size)
        in_whole = (block < blocks).reshape(-1, *[1] * (last.ndim - 1))
        return jnp.where(in_whole, whole[block, row], last[row])

    totals, results = jax.lax.scan(on_block, totals, jnp.arange(blocks + 1))
    totals, last = step(totals, gathered(rows, blocks * size, rest))
    return totals, jax.tree.map(joined, results, last)
