"""Moves sums of `weight * exp(x - max(x))` into the pass that finds the maximum.

Such a sum can be kept beside a running maximum and rescaled whenever that rises, which saves one
reading of the row. The pattern is found in the graph, so any formula that has it gains.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from xploss._graph.nodes import Graph, Level, Node, ancestry
from xploss._kernels.schedule import Schedule

SOFTMAX_TERM = "softmax_term"
"""An operation on `(x, weight)`. Only a `sum` takes it, whose `detail` is a `Part`."""

Part = Literal["peaks", "tail"]
"""The weights of the elements that equal the maximum, or the terms of all the others."""


class _Match(NamedTuple):
    exponential: Node
    peak: Node
    weight: Node | None
    parts: tuple[Part, ...]


@lru_cache(maxsize=1024)
def with_online_softmax(schedule: Schedule) -> Schedule:
    """A schedule with the same results, and with as many passes or fewer."""
    graph = Graph()
    copies: dict[Node, Node] = {}

    def unit(op: str, *args: Node, detail: Part | None = None) -> Node:
        return graph.node(op, args, args[0].dtype, Level.UNIT, detail)

    def at_peak(node: Node, peak: Node) -> Node:
        """The value of `node` for an element that equals the maximum."""
        if node is peak.args[0]:
            return copies[peak]
        if node.level != Level.ELEMENT:
            return copies[node]
        args = tuple(at_peak(arg, peak) for arg in node.args)
        return graph.node(node.op, args, node.dtype, Level.UNIT, node.detail)

    def online_sum(match: _Match) -> Node:
        x = copies[match.peak.args[0]]
        one = graph.node("constant", (), x.dtype, Level.UNIFORM, 1.0)
        weight = copies[match.weight] if match.weight else one
        term = graph.node(SOFTMAX_TERM, (x, weight), x.dtype, Level.ELEMENT)
        sums = [unit("sum", term, detail=part) for part in match.parts]
        if match.parts[0] == "peaks":
            # The factor is 1 for a finite maximum, and otherwise whatever the formula makes it.
            sums[0] = unit("mul", sums[0], at_peak(match.exponential, match.peak))
        return unit("add", *sums) if len(sums) > 1 else sums[0]

    for node in ancestry(schedule.results.values()):
        if node.op == "sum" and (match := _match(node.args[0])):
            copies[node] = online_sum(match)
        else:
            args = tuple(copies[arg] for arg in node.args)
            copies[node] = graph.node(node.op, args, node.dtype, node.level, node.detail)
    results = {name: copies[node] for name, node in schedule.results.items()}
    return Schedule(results, schedule.levels, schedule.dtype)


def _match(term: Node) -> _Match | None:
    """A weighted exponential, at every element or only on one side of `x == max(x)`."""
    if term.op == "sub" and term.args[1].op == "floor" and term.args[1].args[0] is term.args[0]:
        # The tail, less any term that rounds to the peak's 1. Such a tail is then too large by
        # those terms, and `Softmax` reads it only in rows that have none.
        peak = _peak_of(term.args[0])
        return _Match(term.args[0], peak, None, ("tail",)) if peak else None
    if term.op != "where":
        return _match_product(term, ("peaks", "tail"))
    condition, if_true, if_false = term.args
    match = None
    if _is_zero(if_false):
        match = _match_product(if_true, ("peaks",))
    elif _is_zero(if_true):
        match = _match_product(if_false, ("tail",))
    return match if match and _marks(condition, match.peak) else None


def _match_product(term: Node, parts: tuple[Part, ...]) -> _Match | None:
    if peak := _peak_of(term):
        return _Match(term, peak, None, parts)
    if term.op == "mul":
        for factor, weight in (term.args, term.args[::-1]):
            # The weight must be known before the maximum is.
            if (peak := _peak_of(factor)) and weight.depth < peak.depth:
                return _Match(factor, peak, weight, parts)
    return None


def _peak_of(node: Node) -> Node | None:
    """`max(x)`, if the node is `exp(x - max(x))` wherever x is below that."""
    if node.op != "exp":
        return None
    (shifted,), guard = node.args, None
    if shifted.op == "where" and shifted.args[1].op == "constant":
        guard, _, shifted = shifted.args
    if shifted.op != "sub":
        return None
    x, peak = shifted.args
    if peak.op != "max" or peak.args[0] is not x:
        return None
    return peak if guard is None or _marks_in_some_rows(guard, peak) else None


def _marks(condition: Node, peak: Node) -> bool:
    return condition.op == "eq" and set(condition.args) == {peak, peak.args[0]}


def _marks_in_some_rows(condition: Node, peak: Node) -> bool:
    if condition.op == "and":
        varying = [arg for arg in condition.args if arg.level == Level.ELEMENT]
        return len(varying) == 1 and _marks(varying[0], peak)
    return _marks(condition, peak)


def _is_zero(node: Node) -> bool:
    return node.op == "constant" and node.detail == 0
