"""The array API namespace for JAX: `jax.numpy`, less the faults of XLA's compiler."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xploss.typing import Array


def _log1p(x: Array) -> Array:
    """XLA's float64 `log1p` is off by up to 120 eps near −0.41."""
    if x.dtype != np.float64:
        return jnp.log1p(x)
    return jnp.where(x < -0.25, jnp.log(1 + x), jnp.log1p(x))


def _astype(x: Array, dtype: Any, **options: Any) -> Array:
    """XLA turns a product with a converted condition into a selection, which would drop a NaN."""
    x = jnp.asarray(x)
    if x.dtype == bool and jnp.issubdtype(dtype, jnp.floating):
        return jnp.where(x, jnp.ones((), dtype), jnp.zeros((), dtype))
    return jnp.astype(x, dtype, **options)


def _scatter_into_zeros(shape: tuple[int, ...], index: Array, x: Array) -> Array:
    """Row by row, or XLA would gather the rows from all devices."""
    zeros = jnp.zeros(shape[-1], x.dtype)
    return jnp.vectorize(lambda i, row: zeros.at[i].set(row), signature="(n),(n)->(m)")(index, x)


def _scan(step: Any, start: Any, parts: Any, reverse: bool, needed: Array | None) -> Any:
    """`lax.scan`, which skips each step that is not `needed`."""
    if needed is None:
        return jax.lax.scan(step, start, parts, reverse=reverse)

    def step_if_needed(carried: Any, given: Any) -> Any:
        return jax.lax.cond(given[0], step, lambda carried, _: (carried, []), carried, given[1])

    return jax.lax.scan(step_if_needed, start, (needed, parts), reverse=reverse)


xp = SimpleNamespace(**{**vars(jnp), "log1p": _log1p, "astype": _astype})
xp.scan, xp.scatter_into_zeros = _scan, _scatter_into_zeros
