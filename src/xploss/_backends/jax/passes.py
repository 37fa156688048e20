"""Rewrites a graph so that XLA makes one kernel of each pass over the data.

XLA will not repeat costly work, such as an exponential that both the value and the gradient need.
It stores that array instead, which on an accelerator takes far longer. So each result, and each
term of a reduction, is computed from its own alias of the operands, and the reductions of a pass
are a single operation. Within a kernel, the code generator merges the repeated work again.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from xploss._backends.formulas import GraphRewrite
from xploss._graph.nodes import ROW_REDUCTIONS, Graph, Level, Node, ancestry
from xploss._graph.primitives import ONE_PASS_BODIES, Lowering, copy_into, expand
from xploss._graph.replay import picking_first
from xploss._graph.symbolic import Symbol, SymbolicNamespace
from xploss.typing import Array

_LONGEST_UNROLLED_ROW = 4
_LONGEST_RUN = 8


class _Fold(NamedTuple):
    """A reduction of several rows together, whose `merge` is associative and commutative."""

    merge: Callable[..., Sequence[Array]]
    """Takes a namespace and two states, each with a number for each row, and gives their union."""
    identity: tuple[Any, ...]


_FOLDS = {
    "sum": _Fold(lambda xp, a, b: [a[0] + b[0]], (0.0,)),
    "max": _Fold(lambda xp, a, b: [xp.maximum(a[0], b[0])], (-math.inf,)),
    "any": _Fold(lambda xp, a, b: [a[0] | b[0]], (False,)),
}


class _Folding(SymbolicNamespace):
    """The namespace of a primitive's `one_pass` body, which adds to a given graph."""

    def __init__(self, graph: Graph, dtype: str) -> None:
        super().__init__(dtype, row_rank=1, graph=graph)

    def record_primitive(self, function: Any, inputs: tuple[Array, ...]) -> Array:
        body = ONE_PASS_BODIES.get(function.name, function.function)
        return body(self, *map(self.asarray, inputs))

    def fold(self, merge: Any, identity: tuple[Any, ...], *rows: Symbol) -> list[Symbol]:
        """The state that `merge` makes of the elements of these rows, starting from `identity`."""
        # The code identifies the function, so that equal folds become one node.
        fold = _known_folds.setdefault(merge.__code__, _Fold(merge, identity))
        places = enumerate(rows)
        return [self.symbol("fold", rows, x.dtype, Level.UNIT, (fold, i)) for i, x in places]


_known_folds: dict[object, _Fold] = {}


def _lowering(body: Callable[..., Array]) -> Lowering:
    def lower(graph: Graph, *args: Node) -> list[Node] | None:
        if args[0].level != Level.ELEMENT:
            return None
        xp = _Folding(graph, args[0].dtype)
        found = body(xp, *(Symbol(xp, arg) for arg in args))
        return [x.node for x in (found if isinstance(found, tuple) else [found])]

    return lower


def for_rows_of(shape: tuple[Any, ...]) -> GraphRewrite:
    """The rewrite for a stage whose rows have this shape, which is empty if it has none."""
    length = math.prod(shape)
    if isinstance(length, int) and 0 < length <= _LONGEST_UNROLLED_ROW:
        return _Unrolled(length)
    return _InPasses(merges_axes=len(shape) > 1)


@dataclass(frozen=True)
class _InPasses:
    merges_axes: bool
    """Whether each row had several axes before the operands were reshaped."""

    def __call__(self, results: Mapping[str, Node]) -> Mapping[str, Node]:
        lowerings = {name: _lowering(body) for name, body in ONE_PASS_BODIES.items()}
        graph, results = Graph(), picking_first(expand(results, lowerings))
        numbers, reduced = itertools.count(), dict[Node, Node]()

        def apart(root: Node) -> Node:
            number, copies = next(numbers), dict(reduced)
            for x in ancestry([root], reduced):
                if x.op == "operand" and x.level == Level.ELEMENT:
                    copies[x] = _aliased(graph, x, number, self.merges_axes)
            return copy_into(graph, root, copies)

        passes = _passes(ancestry(results.values()))
        for turn in sorted(set(passes.values())):
            nodes = {x: x.detail or (_FOLDS[x.op], 0) for x in passes if passes[x] == turn}
            folds = list(dict.fromkeys((fold, x.args) for x, (fold, _) in nodes.items()))
            terms = tuple(apart(term) for _, args in folds for term in args)
            call = partial(_fold_all, [fold for fold, _ in folds])
            states = graph.node("call", terms, terms[0].dtype, Level.UNIT, call)
            for x, (fold, place) in nodes.items():
                call = partial(_part, folds.index((fold, x.args)), place)
                reduced[x] = graph.node("call", (states,), x.dtype, Level.UNIT, call)
        return {name: apart(root) for name, root in results.items()}


def _passes(nodes: Sequence[Node]) -> dict[Node, tuple[int, int]]:
    """For each reduction, its turn, which begins with how many readings of the row come before it.

    One that reads no array, such as a sum of weights that are all 1, precedes the next reading.
    """
    before: dict[Node, int] = {}
    reads: dict[Node, bool] = {}
    found = {}
    for node in nodes:
        before[node] = max((before[arg] for arg in node.args), default=0)
        reads[node] = node.level == Level.ELEMENT and node.op == "operand"
        reads[node] |= any(reads[arg] for arg in node.args)
        if node.op in ROW_REDUCTIONS:
            found[node] = before[node], sys.maxsize if reads[node] else node.depth
            before[node] += reads[node]
        reads[node] &= node.level == Level.ELEMENT
    return found


@dataclass(frozen=True)
class _Unrolled:
    """Makes each column of a short row an array, so that all of the work is elementwise."""

    length: int

    def __call__(self, results: Mapping[str, Node]) -> Mapping[str, Node]:
        graph, numbers, found = Graph(), itertools.count(), {}
        for name, root in picking_first(expand(results)).items():
            places = range(self.length if root.level == Level.ELEMENT else 1)
            columns = tuple(self._columns(graph, root, next(numbers))[i] for i in places)
            joined = graph.node("call", columns, root.dtype, root.level, _joined)
            found[name] = joined if columns[1:] else columns[0]
        return found

    def _columns(self, graph: Graph, root: Node, number: int) -> list[Node]:
        """A node's value at each place in the row, from the aliases that have this number."""
        columns: dict[Node, list[Node]] = {}

        def at(node: Node, place: int) -> Node:
            op, args, detail = node.op, tuple(columns[x][place] for x in node.args), node.detail
            if op == "operand" and node.level == Level.ELEMENT:
                op, args, detail = "call", (_aliased(graph, node, number),), partial(_column, place)
            elif op == "operand":
                return _aliased(graph, node, number)
            elif op == "pick":
                args = copy_into(graph, node.args[0], {}), args[1]
            elif op in ROW_REDUCTIONS:
                op, args, detail = (
                    "call",
                    tuple(columns[node.args[0]]),
                    partial(_merged, _FOLDS[op]),
                )
            level = Level.UNIT if node.level == Level.ELEMENT else node.level
            return graph.node(op, args, node.dtype, level, detail)

        for node in ancestry([root]):
            columns[node] = [at(node, place) for place in range(self.length)]
        return columns[root]


def _aliased(graph: Graph, operand: Node, number: int, pinned: bool = False) -> Node:
    x = copy_into(graph, operand, {})
    if x.level == Level.UNIFORM or "float" not in x.dtype:
        return x
    return graph.node("call", (x,), x.dtype, x.level, partial(_alias, number, pinned))


def _alias(number: int, pinned: bool, x: Array) -> Array:
    """`x`, by an operation that compiles to nothing, but that XLA takes for a new array.

    It rounds to a format with a wider range, which depends on `number`. XLA would move an earlier
    reshape into the middle of the arithmetic, and store the array there, unless it is `pinned`.
    """
    if pinned:
        x = jnp.where(jax.lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) != -1, x, 0)
    info = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(x, info.nexp + 1 + number, info.nmant)


def _part(fold: int, place: int, states: Sequence[Sequence[Array]]) -> Array:
    return states[fold][place]


def _column(place: int, x: Array) -> Array:
    return x[..., place : place + 1]


def _joined(*columns: Array) -> Array:
    return jnp.concat(jnp.broadcast_arrays(*map(jnp.atleast_1d, columns)), axis=-1)


def _merged(fold: _Fold, *columns: Array) -> Array:
    if fold is _FOLDS["sum"] and jnp.issubdtype(columns[0].dtype, jnp.floating):
        # XLA would take a common factor such as 1/4 out of the sum, which could then overflow.
        columns = tuple(_alias(0, False, x) for x in columns)
    return functools.reduce(lambda a, b: fold.merge(jnp, [a], [b])[0], columns)


def _fold_all(folds: Sequence[_Fold], *terms: Array) -> list[list[Array]]:
    """The state of each fold, after all of them have read their terms side by side."""

    def merge(first: Any, second: Any) -> list[list[Array]]:
        return [list(f.merge(jnp, a, b)) for f, a, b in zip(folds, first, second, strict=True)]

    remaining = iter(jnp.broadcast_arrays(*terms))
    rows = [[next(remaining) for _ in fold.identity] for fold in folds]
    starts = jax.tree.map(
        lambda x, start: x.dtype.type(start), rows, [[*x.identity] for x in folds]
    )

    def at_once(rows: Any) -> Any:
        return jax.lax.reduce(rows, starts, merge, [rows[0][0].ndim - 1])

    def in_runs(rows: Any) -> Any:
        while isinstance(length := rows[0][0].shape[-1], int) and length > _LONGEST_RUN:
            rows = at_once(jax.tree.map(_as_runs, rows, starts))
        return at_once(rows)

    # A machine with an accelerator may still run this on its CPU. There XLA adds one term after
    # another, which loses a long row's digits.
    states = jax.lax.platform_dependent(rows, cpu=in_runs, default=at_once)
    # Without the barrier, the forward and the backward pass would each drop the folds that they do
    # not use. Their reductions would then differ, and both would run.
    return jax.tree.map(lambda x: x[..., None], jax.lax.optimization_barrier(states))


def _as_runs(x: Array, identity: Array) -> Array:
    """Each row as several short ones, of which the last is filled up with `identity`."""
    *units, length = x.shape
    count = math.ceil(length / _LONGEST_RUN)
    padding = [*[(0, 0, 0)] * len(units), (0, count * _LONGEST_RUN - length, 0)]
    return jax.lax.pad(x, identity, padding).reshape(*units, count, _LONGEST_RUN)
