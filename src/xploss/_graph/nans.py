"""Finds the results that a NaN input must reach, and those that it reaches with no check."""

import math
from collections.abc import Sequence
from typing import Literal

from xploss._graph.nodes import (
    MAP_OVER,
    NAMED_REDUCTIONS,
    ROW_REDUCTIONS,
    WHOLE_ROW,
    Level,
    Node,
    ancestry,
)
from xploss._graph.primitives import sum_of_others
from xploss._graph.symbolic import Symbol
from xploss.typing import Array, Namespace

Reach = Literal["element", "label", "row"]
"""Of an operand's row: the element in the result's own place, that at the label, or any."""

_NAN = "nan"

_Fact = bool | str | None
"""What is certain of a value: that it is true, false or NaN. None if nothing is."""


def carries_nan(y: Array, x: Array, *, across_row: bool = False) -> bool:
    """Whether `y` is certain to be NaN wherever `x` is NaN.

    With `across_row`, `y` must be NaN throughout every row in which `x` has a NaN.

    The answer is False for real arrays, which do not record how they were computed.
    """
    if not isinstance(y, Symbol):
        return False
    # Each node has two facts: one for the element where `x` is NaN, and one that holds for every
    # element of that row.
    facts: dict[Node, tuple[_Fact, ...]] = {
        x.node: (_NAN, None if x.node.level == Level.ELEMENT else _NAN)
    }

    def facts_of(root: Node) -> tuple[_Fact, ...]:
        for node in ancestry([root], facts):
            here, everywhere = ([facts[arg][place] for arg in node.args] for place in (0, 1))
            if node.op == "primitive" and node.detail.primitive is not sum_of_others:
                facts[node] = facts_of(node.detail.body)
            elif node.op in ("sum", "max", "any", "primitive"):
                facts[node] = (here[0] or None,) * 2
            elif node.op in WHOLE_ROW:
                facts[node] = None, None
            elif node.op == "pick":
                facts[node] = (everywhere[0],) * 2
            else:
                facts[node] = _fact(node, here), _fact(node, everywhere)
        return facts[root]

    return facts_of(y.node)[across_row] == _NAN


def reach(root: Node) -> dict[str, Reach]:
    """For each operand that a result depends on, the elements of its row that it depends on."""

    def needs(node: Node) -> Sequence[Node]:
        return [node.detail.body] if node.op == "primitive" else node.args

    found: dict[Node, set[Reach]] = {root: {"element"}}
    for node in reversed(ancestry([root], needs=needs)):
        for place, arg in enumerate(needs(node)):
            ways = found[node]
            if node.op in (*ROW_REDUCTIONS, *NAMED_REDUCTIONS, MAP_OVER):
                ways = {"row"}
            elif node.op == "pick" and place == 0:
                ways = {"label" if node.args[1].op == "operand" else "row"}
            found.setdefault(arg, set()).update(ways)
    operands = {node.detail: ways for node, ways in found.items() if node.op == "operand"}
    return {name: min(ways) if len(ways) == 1 else "row" for name, ways in operands.items()}


def keep_nan(xp: Namespace, y: Array, x: Array) -> Array:
    """`y`, but NaN where `x` is."""
    return y if carries_nan(y, x) else xp.where(xp.isnan(x), xp.full_like(x, math.nan), y)


def _fact(node: Node, args: list[_Fact]) -> _Fact:
    op = node.op
    if op == "constant":
        return node.detail if node.dtype == "bool" else _NAN if node.detail != node.detail else None
    if op == "where":
        condition, if_true, if_false = args
        if condition is None:
            return if_true if if_true == if_false else None
        return if_true if condition else if_false
    if op in ("and", "or"):
        decisive = op == "or"
        return decisive if decisive in args else None if None in args else not decisive
    if op == "not":
        return None if args[0] is None else not args[0]
    if _NAN not in (args[:1] if op == "copysign" else args):
        return None
    if op in ("lt", "le", "eq", "ne"):
        return op == "ne"
    if op == "pow":  # any number to the power of 0 is 1, and so is 1 to any power
        return _NAN if node.args[1].op == "constant" and node.args[1].detail != 0 else None
    return _NAN if node.dtype.startswith("float") and op != "hypot" else None
