"""Chooses a loop body's fast path: a simpler graph, for vectors of numbers of ordinary size.

For such numbers the guards against overflow never fire. Interval arithmetic finds those guards and
removes them, so the fast path has the same results, bit for bit.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xploss._graph.nodes import Level, Node, ancestry
from xploss._kernels.cpu.operations import cost

_BOUNDS = (2.0**16, 28.0)
"""The bounds on magnitude that a fast path may assume. The tighter one is for a number whose
exponential is taken, and the looser one for any other."""
_COST_OF_A_CHECK, _COST_OF_THE_BRANCH = 2, 2
_LEAST_SAVING = 0.12
"""The share of the body's cost that a fast path must save, to be worth compiling the body twice."""


class FastPath(NamedTuple):
    bounds: Mapping[Node, float]
    """For each of these nodes, the largest magnitude at which the fast path is valid."""
    roots: list[Node]


def find_fast_path(roots: Sequence[Node], known: Container[Node]) -> FastPath | None:
    """The fast path for a loop body, or None if it would not save enough.

    The search starts with the tightest bound on every float that the body reads. It then drops or
    loosens each bound that does not pay for its check.
    """
    body = ancestry(roots, known)
    read = [arg for node in body for arg in node.args if arg in known or arg.op == "operand"]
    floats = [node for node in read if node.dtype.startswith("float") and node.op != "constant"]

    def work(roots: Sequence[Node]) -> int:
        return sum(cost(node) for node in ancestry(roots, known) if node.args)

    def price(bounds: Mapping[Node, float]) -> int:
        checks = _COST_OF_THE_BRANCH + _COST_OF_A_CHECK * sum(x not in known for x in bounds)
        return checks + work(simplified(body, roots, bounds))

    bounds = dict.fromkeys(floats, _BOUNDS[-1])
    least, limit = price(bounds), (1 - _LEAST_SAVING) * work(roots)
    if least - _COST_OF_A_CHECK * len(bounds) > limit:
        return None
    for node in list(bounds):
        others = {x: bound for x, bound in bounds.items() if x is not node}
        for looser in (others, others | {node: _BOUNDS[0]}):
            if (found := price(looser)) <= least:
                bounds, least = looser, found
                break
    return FastPath(bounds, simplified(body, roots, bounds)) if bounds and least <= limit else None


_SLACK = 1e-5
"""The relative margin by which each range is widened. It far exceeds any operation's error."""


class _Range(NamedTuple):
    """The bounds of a value that is not NaN. Only a constant's may be infinite."""

    low: float
    high: float

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


def _corners(function: Callable[[float, float], float]) -> Callable[..., Sequence[float]]:
    return lambda x, y: [function(a, b) for a in x for b in y]


def _rising(function: Callable[[float], float]) -> Callable[..., Sequence[float]]:
    return lambda x: [*map(function, x)]


_EXTREMES: dict[str, Callable[..., Sequence[float]]] = {
    "add": _corners(operator.add),
    "sub": _corners(operator.sub),
    "mul": _corners(operator.mul),
    "fma": lambda x, y, z: [  # a CPU without this instruction rounds the product too
        a * b * (1 + error) + c for a in x for b in y for c in z for error in (-_SLACK, _SLACK)
    ],
    "div": lambda x, y: [math.inf] if y.low <= 0 <= y.high else _corners(operator.truediv)(x, y),
    "neg": lambda x: [-x.high, -x.low],
    "abs": lambda x: [max(x.low, -x.high, 0.0), x.size],
    "floor": _rising(math.floor),
    "rint": _rising(round),
    "sin": lambda x: [-1.0, 1.0],
    "cos": lambda x: [-1.0, 1.0],
    **{x: _rising(getattr(math, x)) for x in ("sqrt", "exp", "expm1", "log", "log1p", "tanh")},
}
"""From the ranges of an operation's arguments to numbers between which its result lies."""


def simplified(
    body: Sequence[Node], roots: Sequence[Node], bounds: Mapping[Node, float]
) -> list[Node]:
    """Simpler nodes that equal `roots`, provided that no node in `bounds` exceeds its magnitude.

    `body` lists the nodes that may be rewritten, arguments first.
    """
    graph = _Simplifier({node: _Range(-bound, bound) for node, bound in bounds.items()})
    copies: dict[Node, Node] = {}
    for node in body:
        if node.args:
            copies[node] = graph.copy(node, tuple(copies.get(arg, arg) for arg in node.args))
    return [copies.get(root, root) for root in roots]


class _Simplifier:
    def __init__(self, ranges: dict[Node, _Range]) -> None:
        self._ranges = ranges
        self._merged: dict[Hashable, Node] = {}

    def copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        if (shorter := self._without(node, args)) is not None:
            return shorter
        if (key := (node.op, args, node.dtype, node.detail)) not in self._merged:
            self._merged[key] = copy = dataclasses.replace(node, args=args)
            if node.dtype.startswith("float") and (found := self._find_range(copy)):
                self._ranges[copy] = found
        return self._merged[key]

    def _without(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        """An argument or a constant that the node is certain to equal, or None if there is none."""
        op, constants = node.op, [x.detail if x.op == "constant" else None for x in args]
        if op == "where" and constants[0] is not None:
            return args[1] if constants[0] else args[2]
        if op == "where" and args[1] is args[2]:
            return args[1]
        if op == "not" and constants[0] is not None:
            return _truth(not constants[0])
        if op in ("lt", "le", "eq", "ne") and (holds := self._compare(op, *args)) is not None:
            return _truth(holds)
        for own, other in ((0, 1), (1, 0)) if op in ("and", "or", "mul") else ():
            if op == "mul" and constants[own] == 1:
                return args[other]
            if op != "mul" and node.dtype == "bool" and constants[own] is not None:
                return args[own] if constants[own] == (op == "or") else args[other]
        return None

    def _compare(self, op: str, left: Node, right: Node) -> bool | None:
        x, y = self._range(left), self._range(right)
        if x is None or y is None:
            return None
        if left is right:
            return op in ("le", "eq")
        if x.high < y.low:
            return op != "eq"
        return op == "ne" if y.high < x.low else None

    def _range(self, node: Node) -> _Range | None:
        if node.op == "constant" and node.dtype.startswith("float"):
            with np.errstate(over="ignore"):
                value = float(np.dtype(node.dtype).type(node.detail))
            return None if math.isnan(value) else _Range(value, value)
        return self._ranges.get(node)

    def _find_range(self, node: Node) -> _Range | None:
        if node.op == "cast" and node.args[0].dtype == "bool":
            return _Range(0.0, 1.0)
        if node.op == "where":
            sides = [self._range_of_side(node, side) for side in (1, 2)]
            ends = [end for side in sides for end in side or [math.inf]]
            return _Range(min(ends), max(ends)) if all(map(math.isfinite, ends)) else None
        ranges = [x for x in map(self._range, node.args) if x and math.isfinite(x.size)]
        if node.op not in _EXTREMES or len(ranges) < len(node.args):
            return None
        try:
            extremes = _EXTREMES[node.op](*ranges)
        except (OverflowError, ValueError):  # beyond float64, or outside the function's domain
            return None
        low, high = min(extremes), max(extremes)
        if node.op == "mul" and node.args[0] is node.args[1]:
            low = max(low, 0.0)
        return _rounded_outward(low, high, node.dtype)

    def _range_of_side(self, where: Node, side: int) -> _Range | None:
        """The range of one side of a `where`, narrowed if the condition compares that side."""
        condition, chosen = where.args[0], where.args[side]
        found = self._range(chosen)
        if found is None or condition.op not in ("lt", "le") or chosen not in condition.args:
            return found
        is_left = condition.args[0] is chosen
        if (other := self._range(condition.args[is_left])) is None:
            return found
        if is_left == (side == 1):
            return _Range(min(found.low, other.high), min(found.high, other.high))
        low = other.low
        if low == 0 and (condition.op == "lt") == (side == 1):
            low = float(np.finfo(chosen.dtype).smallest_subnormal)
        return _Range(max(found.low, low), max(found.high, low))


def _rounded_outward(low: float, high: float, dtype: str) -> _Range | None:
    """The range widened to allow for rounding, or None if the result may overflow.

    A result that underflows may be 0 or have a large relative error, so a subnormal end is moved
    outward, to 0 or to the nearest normal number.
    """
    info = np.finfo(dtype)
    tiny, low, high = (
        float(info.smallest_normal),
        low - abs(low) * _SLACK,
        high + abs(high) * _SLACK,
    )
    if not max(-low, high) < float(info.max):
        return None
    low = low if abs(low) >= tiny else 0.0 if low >= 0 else -tiny
    high = high if abs(high) >= tiny else 0.0 if high <= 0 else tiny
    return _Range(low, high)


def _truth(value: bool) -> Node:
    return Node("constant", (), "bool", Level.UNIFORM, value, 0, -1)
