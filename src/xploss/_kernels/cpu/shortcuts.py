"""Chooses a loop body's shortcut: a simpler graph, for vectors whose numbers are all ordinary."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from xploss._graph.nodes import Node, ancestry
from xploss._graph.ranges import simplified
from xploss._kernels.cpu.operations import cost

_BOUNDS = (2.0**16, 28.0)
"""The second is for a number of which an exponential is taken, and the first for any other."""
_COST_OF_A_CHECK, _COST_OF_THE_BRANCH = 2, 2
_LEAST_SAVING = 0.12
"""A smaller share is not worth compiling the body twice."""


class Shortcut(NamedTuple):
    bounds: Mapping[Node, float]
    """The largest size of each of these nodes for which it is right."""
    roots: list[Node]


def find_shortcut(roots: Sequence[Node], known: Container[Node]) -> Shortcut | None:
    """Starts from the tightest bound on all that the body reads, and drops what does not pay."""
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
    return Shortcut(bounds, simplified(body, roots, bounds)) if bounds and least <= limit else None
