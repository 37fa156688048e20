"""Runs a graph on the arrays of any library."""

from collections.abc import Callable, Container, Mapping
from functools import cache
from typing import Any, Protocol

import numpy as np

from xploss._graph.nodes import (
    ROW_REDUCTIONS,
    SORTS_OR_SCANS,
    Graph,
    Level,
    Node,
    NotFusableError,
    ancestry,
    sorts_or_scans,
)
from xploss._graph.operations import OPERATIONS
from xploss._graph.primitives import copy_into, expand
from xploss.typing import Array, Namespace

_NUMBERS = (bool, int, float)
_ELEMENTWISE = {"where": "where", "cast": "astype"} | {
    op: x.standard for op, x in OPERATIONS.items()
}


class Arrays(Protocol):
    """The array library, device and row length with which a graph is replayed.

    It also has a method for each operation that the standard lacks, such as `total`.
    """

    xp: Namespace
    device: Any
    length: int
    """The length of a row."""
    reusable: tuple[int, ...] | None
    """The shape of the intermediates that may be overwritten, or None if none may be. It can be set
    only if all the library's functions take `out`."""
    natives: Mapping[str, Callable[..., Array]]
    """The library's own versions of primitives."""

    def dtype_named(self, name: str) -> Any:
        """The library's own dtype."""


class Replay:
    """The operations behind some results, each done once and dropped after its last use.

    `native` names the primitives that are not expanded, because the library has its own version.
    """

    def __init__(self, results: Mapping[str, Node], native: Container[str] = ()) -> None:
        if sorts_or_scans(results.values()):
            raise NotFusableError(SORTS_OR_SCANS)
        self._results = picking_first(expand(results, kept=native))
        self.nodes = ancestry(self._results.values())
        last_use = {arg: node for node in self.nodes for arg in node.args}
        self._dropped: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for arg in last_use.keys() - self._results.values():
            self._dropped[last_use[arg]].append(arg)

    def __call__(self, arrays: Arrays, operand: Callable[[str], Array]) -> dict[str, Array]:
        """The results, as fresh arrays. An operand may be a Python number."""
        run = _Run(arrays)
        for node in self.nodes:
            run.release(self._dropped[node])
            run.values[node] = operand(node.detail) if node.op == "operand" else run.compute(node)
            for dropped in self._dropped[node]:
                del run.values[dropped]
        results: dict[str, Array] = {}
        for name, node in self._results.items():
            x = run.array(node)
            shared = node.op == "operand" or any(x is other for other in results.values())
            results[name] = arrays.xp.astype(x, x.dtype, copy=True) if shared else x
        return results


def picking_first(results: Mapping[str, Node]) -> Mapping[str, Node]:
    """The same results, with each `pick` moved ahead of the elementwise work that feeds it.

    That work is then done for one element of each row, not for the whole row.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}

    @cache
    def at(node: Node, index: Node) -> Node:
        if node.level != Level.ELEMENT:
            return node
        if node.op == "primitive":
            return at(node.detail.body, index)
        if node.op in _ELEMENTWISE or node.op == "constant":
            args = tuple(at(arg, index) for arg in node.args)
            return graph.node(node.op, args, node.dtype, Level.UNIT, node.detail)
        return graph.node("pick", (node, index), node.dtype, Level.UNIT)

    for node in ancestry(results.values()):
        if node.op == "pick":
            copies[node] = at(*(copy_into(graph, arg, copies) for arg in node.args))
    return {name: copy_into(graph, node, copies) for name, node in results.items()}


class _Run:
    """The values of one replay. What follows from Python numbers alone stays a Python number."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._calls: dict[tuple[str, tuple[Node, ...]], dict[int, Array]] = {}
        self._spare: dict[str, list[Array]] = {}
        self.values: dict[Node, Any] = {}

    def release(self, nodes: list[Node]) -> None:
        """Lets later results overwrite these nodes' arrays, to avoid page faults in new memory."""
        for node in nodes:
            if node.op in (*_ELEMENTWISE, "primitive") and self._is_reusable(node):
                self._spare.setdefault(node.dtype, []).append(self.values[node])

    def array(self, node: Node) -> Array:
        return (
            self._full((), self.values[node], node) if self._is_number(node) else self.values[node]
        )

    def compute(self, node: Node) -> Any:
        arrays, xp, op, args = self._arrays, self._arrays.xp, node.op, node.args
        if op == "constant":
            fills_row = node.level == Level.ELEMENT or type(node.detail) not in _NUMBERS
            shape = (arrays.length,) * (node.level == Level.ELEMENT)
            return self._full(shape, node.detail, node) if fills_row else node.detail
        if op == "length":
            n = arrays.length
            return float(n) if type(n) is int else self._full((), n, node)
        if op in _ELEMENTWISE:
            if all(map(self._is_number, args)) and node.dtype != "float128":
                return self._on_host(node)
            return self._elementwise(node)
        if op in ROW_REDUCTIONS:
            return getattr(xp, op)(self.values[args[0]], axis=-1, keepdims=True)
        if op == "pick":
            x, index = map(self.array, args)
            rows = xp.broadcast_to(x, (*index.shape[:-1], arrays.length))
            return xp.take_along_axis(rows, index, axis=-1)
        if op == "call":
            return node.detail(*map(self.array, args))
        if op == "primitive":
            call = node.detail.primitive.name, args
            if call not in self._calls:
                found = arrays.natives[call[0]](*map(self.array, args), **self._out(node))
                self._calls[call] = dict(enumerate(found if type(found) is tuple else [found]))
            return self._calls[call].pop(node.detail.position)
        return getattr(arrays, op)(self.array(args[0]))

    def _elementwise(self, node: Node) -> Array:
        xp, args = self._arrays.xp, node.args
        if node.op == "cast":
            return xp.astype(self.array(args[0]), self._arrays.dtype_named(node.dtype))
        if out := self._out(node):
            return getattr(xp, _ELEMENTWISE[node.op])(*map(self.array, args), **out)
        if node.op == "where":
            if_true = self.array(args[1]) if self._is_number(args[2]) else self.values[args[1]]
            return xp.where(self.array(args[0]), if_true, self.values[args[2]])
        operation, values = OPERATIONS[node.op], [self.values[arg] for arg in args]
        # Python's operator is avoided in two cases: torch computes `number / tensor` by way of the
        # reciprocal, and it cannot trace an operator with a Python bool.
        numerator = node.op == "div" and self._is_number(args[0])
        if operation.operator and not numerator and bool not in map(type, values):
            return operation.operator(*values)
        return getattr(xp, operation.standard)(*map(self.array, args))

    def _on_host(self, node: Node) -> Any:
        with np.errstate(all="ignore"):
            args = [np.array(self.values[arg], arg.dtype) for arg in node.args]
            if node.op == "cast":
                return args[0].astype(node.dtype).item()
            return getattr(np, _ELEMENTWISE[node.op])(*args).item()

    def _out(self, node: Node) -> dict[str, Array]:
        """The `out` keyword with a spare array for an elementwise node, or {} if none fits."""
        fits = self._spare.get(node.dtype) and any(map(self._is_reusable, node.args))
        return {"out": self._spare[node.dtype].pop()} if fits else {}

    def _is_reusable(self, node: Node) -> bool:
        shape = self._arrays.reusable
        return shape is not None and getattr(self.values[node], "shape", None) == shape

    def _is_number(self, node: Node) -> bool:
        return type(self.values[node]) in _NUMBERS

    def _full(self, shape: tuple[int, ...], value: Any, like: Node) -> Array:
        arrays, value = self._arrays, int(value) if type(value) is bool else value
        return arrays.xp.full(
            shape, value, dtype=arrays.dtype_named(like.dtype), device=arrays.device
        )
