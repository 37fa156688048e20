"""Functions of the order of a row: ranks, moves, running totals and a general scan.

On symbols, each function records operations from `WHOLE_ROW`. On real arrays it runs as array API
code. An index must lie within its row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xploss._graph.nodes import MAP_OVER, Level
from xploss._graph.symbolic import SymbolicNamespace
from xploss.typing import Array, Namespace

Rows = Sequence[Array]


def _traced(xp: Namespace) -> bool:
    return isinstance(xp, SymbolicNamespace)


def _row(xp: Namespace, op: str, args: Rows, dtype: str, detail: Any = None) -> Array:
    return xp.symbol(op, tuple(args), dtype, Level.ELEMENT, detail)


def _device(x: Array) -> Any:
    return getattr(x, "device", None)


def count(xp: Namespace, x: Array, per: Array | None = None) -> Array:
    """The length of a row of `x` as an integer, divided by that of a row of `per` if given."""
    if _traced(xp):
        return xp.symbol("count", (x,) if per is None else (x, per), "int64", Level.UNIT)
    return x.shape[-1] // (1 if per is None else per.shape[-1])


def places(xp: Namespace, x: Array) -> Array:
    """0, 1, 2 and so on, along each row of `x`."""
    if _traced(xp):
        return _row(xp, "places", [x], "int32")
    return xp.broadcast_to(xp.arange(x.shape[-1], device=_device(x)), x.shape)


def rank(xp: Namespace, x: Array) -> Array:
    """The place of each element if its row were sorted. Equal elements keep their order."""
    if _traced(xp):
        return _row(xp, "rank", [x], "int32")
    return put(xp, places(xp, x), xp.argsort(x, axis=-1, stable=True))


def sort(xp: Namespace, x: Array) -> Array:
    """Each row in rising order."""
    return put(xp, x, rank(xp, x)) if _traced(xp) else xp.sort(x, axis=-1, stable=False)


def take(xp: Namespace, x: Array, index: Array) -> Array:
    """The elements of each row at these places. It undoes `put`."""
    if _traced(xp):
        return xp.symbol("take", (x, index), x.dtype, max(index.node.level, Level.UNIT))
    return xp.take_along_axis(*_with_same_units(xp, x, index), axis=-1)


def put(xp: Namespace, x: Array, ranks: Array) -> Array:
    """Each element of `x` moved to its rank."""
    if _traced(xp):
        return _row(xp, "put", [x, ranks], x.dtype)
    x, ranks = xp.broadcast_arrays(x, ranks)
    return scatter(xp, x, ranks, x.shape[-1])


def add_at(xp: Namespace, x: Array, index: Array, like: Array) -> Array:
    """A row as long as `like`, with the sum of the elements of `x` that have each index."""
    if _traced(xp):
        return _row(xp, "add_at", [x, index, like], x.dtype)
    # A GPU's own scatter would add the terms for one index in a different order on each run.
    order, width = xp.argsort(index, axis=-1, stable=True), like.shape[-1]
    x, index = take(xp, x, order), take(xp, index, order)
    sums = recurrence(xp, xp.astype(previous(xp, index, -1) == index, x.dtype), x)
    is_last = previous(xp, index, -1, reverse=True) != index
    return scatter(xp, sums, xp.where(is_last, index, width), width + 1)[..., :width]


def previous(xp: Namespace, x: Array, first: float, *, reverse: bool = False) -> Array:
    """For each element the one before it, or with `reverse` the one after it."""
    if _traced(xp):
        return _row(xp, "previous", [x, xp.asarray(first, dtype=x.dtype)], x.dtype, reverse)
    return _shifted(xp, x, 1, first, reverse)


def running_max(xp: Namespace, x: Array, *, reverse: bool = False) -> Array:
    """The largest element so far, from the start of the row or with `reverse` from its end."""
    if _traced(xp):
        return _row(xp, "running_max", [x], x.dtype, reverse)
    lowest = -math.inf if xp.isdtype(x.dtype, "real floating") else xp.iinfo(x.dtype).min
    for distance in _doublings(x):
        earlier = _shifted(xp, x, distance, lowest, reverse)
        x = xp.where(earlier > x, earlier, x)
    return x


def running_sum(xp: Namespace, x: Array) -> Array:
    """The sum of the elements so far."""
    if _traced(xp):
        return _row(xp, "recurrence", [x], x.dtype, False)
    return xp.cumulative_sum(x, axis=-1)


def recurrence(xp: Namespace, factor: Array, x: Array, *, reverse: bool = False) -> Array:
    """The row y with `y = x + factor * previous(y, 0)`."""
    if _traced(xp):
        return _row(xp, "recurrence", [x, factor], x.dtype, reverse)
    for distance in _doublings(x):
        x = x + factor * _shifted(xp, x, distance, 0.0, reverse)
        factor = factor * _shifted(xp, factor, distance, 0.0, reverse)
    return x


def map_over(xp: Namespace, function: Callable[..., Array], name: str, *rows: Array) -> Array:
    """`function(xp, *rows)`, with rows along one of a loss's `named_axes`. It may sort or scan.

    Derivatives treat the result as a constant. That is right if the result depends only on the
    order of the elements.
    """
    return _row(xp, MAP_OVER, rows, rows[0].dtype, (function, name))


class Loop(NamedTuple):
    """The `detail` of a scan's node."""

    reverse: bool
    carried: int
    given: int
    """How many of the node's first arguments are `looped` nodes, the inputs of a step: the index,
    the carried rows, and then the parts. The other arguments are what the step returns: the carried
    rows' next values, and then its outputs."""
    result: int
    """Which of the values that the step returns this node stands for."""


def scan(
    xp: Namespace,
    step: Callable[..., tuple[Rows, Rows]],
    start: Rows,
    *,
    like: Array,
    over: Array,
    cut: Rows = (),
    reverse: bool = False,
    needed: Array | None = None,
) -> tuple[Rows, Rows]:
    """Runs `step(index, carried, *parts)` once for each element of the row `over`.

    The step returns the next carried rows, and its outputs. The carried rows are as long as `like`,
    and begin as `start`. Each row of `cut` is cut into equal parts, one for each step. `scan`
    returns the last carried rows, and for each output the values of all steps, joined end to end.

    A step cannot call `scan` itself. What it returns must be computed from a row, and must not be a
    constant such as `zeros_like(row)`.

    A step with no outputs may be skipped where the boolean row `needed` is false, so it must
    change nothing there.
    """
    if _traced(xp):
        rows = (over,) if needed is None else (over, needed)
        index = xp.symbol("looped", rows, "int32", Level.UNIT, "index")
        carried: Rows = [_row(xp, "looped", [x, like], x.dtype, i) for i, x in enumerate(start)]
        parts = [_row(xp, "looped", [x, over], x.dtype, "part") for x in cut]
        following, outputs = step(index, carried, *parts)
        # A kernel overwrites the carried rows in turn, so one that moves must first be copied.
        moved = [any(x is y for y in carried) for x in following]
        pairs = zip(following, moved, strict=True)
        following = [_row(xp, "cast", [x], x.dtype) if moves else x for x, moves in pairs]
        given, made = [index, *carried, *parts], [*following, *outputs]
        results = [
            _row(xp, "scan", given + made, x.dtype, Loop(reverse, len(start), len(given), i))
            for i, x in enumerate(made)
        ]
        return results[: len(start)], results[len(start) :]

    steps = over.shape[-1]
    slices = [
        xp.moveaxis(xp.reshape(x, (*x.shape[:-1], steps, x.shape[-1] // steps)), -2, 0) for x in cut
    ]
    indices = xp.reshape(xp.arange(steps, device=_device(like)), (steps, 1))

    def advance(carried: Rows, parts: Rows) -> tuple[Rows, Rows]:
        return tuple(map(list, step(parts[0], carried, *parts[1:])))  # type: ignore[return-value]

    # This broadcasts each start value against `like`. Unlike a plain broadcast, under JAX's
    # `shard_map` it also makes the value vary over the same mesh axes as `like`.
    carried = [xp.where(like == like, x, x) for x in start]
    if needed is not None:  # all units step together, so a step runs if any unit needs it
        needed = xp.any(needed[None, ...], axis=tuple(range(needed.ndim)))
    if hasattr(xp, "scan"):
        last, stacked = xp.scan(advance, carried, [indices, *slices], reverse, needed)
        return last, [xp.reshape(xp.moveaxis(x, 0, -2), (*x.shape[1:-1], -1)) for x in stacked]
    if needed is not None and _is_readable(xp, needed):
        indices, *slices = (x[needed, ...] for x in (indices, *slices))
    order, each = slice(None, None, -1 if reverse else 1), []
    for arrays in [*zip(*map(xp.unstack, [indices, *slices]), strict=True)][order]:
        carried, outputs = advance(carried, arrays)
        each.append(outputs)
    return carried, [xp.concat(x, axis=-1) for x in zip(*each[order], strict=True)]


def _is_readable(xp: Namespace, x: Array) -> bool:
    """Whether the values of `x` can be read without breaking a trace or waiting for a device."""
    return isinstance(x, np.ndarray) or (hasattr(xp, "is_readable") and xp.is_readable(x))


def _with_same_units(xp: Namespace, *rows: Array) -> Rows:
    units = xp.broadcast_arrays(*(x[..., :1] for x in rows))[0].shape[:-1]
    return [xp.broadcast_to(x, (*units, x.shape[-1])) for x in rows]


def halvings(xp: Namespace, x: Array) -> list[int]:
    """The steps of a binary search along a row of `x`. A graph must serve rows of any length."""
    return [2**k for k in reversed(range(31))] if _traced(xp) else _doublings(x)[::-1]


def _doublings(x: Array) -> list[int]:
    return [2**k for k in range((int(x.shape[-1]) - 1).bit_length())]


def _shifted(xp: Namespace, x: Array, distance: int, fill: float, reverse: bool) -> Array:
    edge, kept = xp.full_like(x[..., :distance], fill), x.shape[-1] - distance
    return xp.concat([x[..., distance:], edge] if reverse else [edge, x[..., :kept]], axis=-1)


def scatter(xp: Namespace, x: Array, index: Array, width: int, fill: float = 0) -> Array:
    """Rows of `fill` with `x` at these places. Where an index repeats, the value is arbitrary."""
    shape = (*x.shape[:-1], width)
    if hasattr(xp, "scatter"):
        return xp.scatter(shape, index, x, fill)
    result = xp.full(shape, fill, dtype=x.dtype, device=_device(x))
    if hasattr(xp, "put_along_axis"):
        xp.put_along_axis(result, index, x, -1)
        return result
    # The standard has no scatter, so each place searches for itself among the sorted indices.
    wanted = xp.arange(math.prod(shape), device=_device(x))
    flat = xp.reshape(index + xp.reshape(wanted, shape)[..., :1], (-1,))
    order = xp.argsort(flat)
    found = xp.searchsorted(xp.take(flat, order), wanted)
    source = xp.take(order, xp.clip(found, max=flat.shape[0] - 1))
    values = xp.where(xp.take(flat, source) == wanted, xp.take(xp.reshape(x, (-1,)), source), fill)
    return xp.reshape(values, shape)
