"""Finds a schedule with fewer passes, from the primitives that have a `guess`.

A norm must know a row's scale before it sums the squares. By guessing that the scale is 1, it does
both in one pass. A group of rows for which a guess is wrong starts again, so no bit changes.
"""

import operator
from functools import partial, reduce
from typing import NamedTuple

from xploss._graph.nodes import Graph, Level, Node
from xploss._graph.primitives import GUESSES, copy_into
from xploss._graph.symbolic import Symbol, SymbolicNamespace
from xploss._kernels.schedule import Schedule

_MISSED = "_missed"


class Guess(NamedTuple):
    schedule: Schedule
    totals: list[Node]
    """What stands in this schedule for each total of the other."""
    missed: Node
    """Whether the guess is wrong for a row."""


def find_guess(schedule: Schedule) -> Guess | None:
    """The guess for a schedule, or None if it would save no pass."""
    if len(schedule.passes) < 2:
        return None
    xp, exact = SymbolicNamespace(schedule.dtype, row_rank=1), []

    def guessed(name: str, graph: Graph, *args: Node) -> list[Node]:
        result, holds = GUESSES[name](xp, *(Symbol(xp, arg) for arg in args))
        exact.append(holds)
        return [result.node]

    lowerings, copies = {name: partial(guessed, name) for name in GUESSES}, dict[Node, Node]()
    results = {
        name: copy_into(xp.graph, node, copies, ["multiply_add"], lowerings)
        for name, node in schedule.traced.items()
    }
    if not exact:
        return None
    missed = ~reduce(operator.and_, exact)
    results[_MISSED] = xp.graph.node("anywhere", (missed.node,), "bool", Level.FINAL)
    shorter = Schedule(results, {**schedule.levels, _MISSED: Level.FINAL}, schedule.dtype)
    check = shorter.results[_MISSED]
    totals = [total for total in shorter.totals if total is not check]
    if len(shorter.passes) >= len(schedule.passes) or len(totals) != len(schedule.totals):
        return None
    return Guess(shorter, totals, check.args[0])
