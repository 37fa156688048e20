"""Takes a total in the sweep that uses it, such as a mean's denominator beside its numerator."""

from collections.abc import Mapping
from dataclasses import dataclass

from xploss._graph.nodes import Level, ancestry
from xploss._graph.primitives import copy_into
from xploss._graph.symbolic import Symbol
from xploss._kernels.schedule import Schedule
from xploss._kernels.sweeps import as_given
from xploss._kernels.trace import trace
from xploss._plan.stage import ArrayInfo, Plan, Scope, Stage
from xploss.typing import Array


def merge_totals(plan: Plan, given: Mapping[str, ArrayInfo]) -> Plan:
    """A plan with the same outputs, whose first two stages are one if they can be."""
    if len(plan.stages) < 2:
        return plan
    first, second, *rest = plan.stages
    if any(slot.level != Level.FINAL for slot in first.results) or not _same_loops(first, second):
        return plan
    totals, user = (trace(as_given(stage, given), plan.dtype) for stage in (first, second))
    stores = [node for name, node in user.results.items() if name not in user.final_results]
    in_loop = ancestry([*stores, *user.totals])
    operands = {slot.name: slot for slot in second.operands + first.operands}
    read_alike = all(operands[slot.name].dtype == slot.dtype for slot in second.operands)
    if not read_alike or any(user.operands.get(name) in in_loop for name in totals.results):
        return plan
    merged = second._replace(
        program=_InTurn((totals, user)),
        operands=tuple(slot for name, slot in operands.items() if name not in totals.results),
        results=second.results + first.results,
    )
    return plan._replace(stages=(merged, *rest))


def _same_loops(first: Stage, second: Stage) -> bool:
    """Whether the first stage can run over the space of the second."""
    walks_rows = any(slot.level == Level.ELEMENT for slot in first.operands)
    axes = range(len(first.space)) if walks_rows else first.unit_axes
    return first.row_axes == second.row_axes and all(
        first.space[i] == second.space[i] for i in axes
    )


@dataclass(frozen=True)
class _InTurn:
    """The program of stages that were traced apart. Each may read the results of earlier ones."""

    schedules: tuple[Schedule, ...]

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        known = {name: x.node for name, x in operands.items()}
        for schedule in self.schedules:
            nodes = ancestry(schedule.traced.values())
            copies = {node: known[node.detail] for node in nodes if node.op == "operand"}
            for name, node in schedule.traced.items():
                known[name] = copy_into(scope.xp.graph, node, copies)
        return {name: Symbol(scope.xp, node) for name, node in known.items()}
