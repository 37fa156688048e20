"""Takes a total in the sweep that uses it, such as a mean's denominator beside its numerator."""

from collections.abc import Mapping
from dataclasses import dataclass

from xploss._graph.nodes import Level, ancestry
from xploss._kernels.sweeps import as_given
from xploss._kernels.trace import trace
from xploss._plan.stage import ArrayInfo, Plan, Program, Scope, Stage
from xploss.typing import Array


def merge_totals(plan: Plan, given: Mapping[str, ArrayInfo]) -> Plan:
    """A plan with the same outputs, whose first two stages are one if they can be."""
    if len(plan.stages) < 2 or not _can_merge(plan.stages[0], plan.stages[1], given, plan.dtype):
        return plan
    first, second, *rest = plan.stages
    totals = [slot.name for slot in first.results]
    operands = {slot.name: slot for slot in second.operands + first.operands}
    reads = (tuple(slot.name for slot in stage.operands) for stage in (first, second))
    merged = second._replace(
        program=_InTurn(first.program, second.program, *reads),
        operands=tuple(slot for name, slot in operands.items() if name not in totals),
        results=second.results + first.results,
    )
    return plan._replace(stages=(merged, *rest))


def _can_merge(first: Stage, second: Stage, given: Mapping[str, ArrayInfo], dtype: str) -> bool:
    if first.row_axes != second.row_axes or any(x.level != Level.FINAL for x in first.results):
        return False
    walks_rows = any(slot.level == Level.ELEMENT for slot in first.operands)
    axes = range(len(first.space)) if walks_rows else first.unit_axes
    if any(first.space[axis] != second.space[axis] for axis in axes):
        return False
    schedule = trace(as_given(second, given), dtype)
    stores = [node for name, node in schedule.results.items() if name not in schedule.final_results]
    in_loop = ancestry([*stores, *schedule.totals])
    return not any(schedule.operands.get(slot.name) in in_loop for slot in first.results)


@dataclass(frozen=True)
class _InTurn:
    """Two programs, of which the second reads the results of the first."""

    first: Program
    second: Program
    first_operands: tuple[str, ...]
    second_operands: tuple[str, ...]

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        totals = self.first(scope, {name: operands[name] for name in self.first_operands})
        known = {**operands, **totals}
        return {
            **totals,
            **self.second(scope, {name: known[name] for name in self.second_operands}),
        }
