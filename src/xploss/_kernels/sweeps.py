"""From the plan of a call to the sweeps that a device launches, in order."""

from collections.abc import Mapping
from dataclasses import dataclass

from xploss._graph.nodes import SORTS_OR_SCANS, Level, NotFusableError, ancestry
from xploss._graph.primitives import copy_into
from xploss._graph.symbolic import Symbol
from xploss._kernels.geometry import Sweep, lay_out
from xploss._kernels.long_rows import Cutting, split_long_rows, without_look_ups
from xploss._kernels.schedule import Schedule, trace
from xploss._plan.stage import ITEM_SIZES, POSITION, SCALAR, ArrayInfo, Plan, Scope, Stage
from xploss.typing import Array

_LONGEST_MATERIALISED_ROW = 2**31 - 64
"""Indices into a materialised row are 32-bit integers."""


def plan_sweeps(plan: Plan, given: Mapping[str, ArrayInfo], cutting: Cutting) -> list[Sweep]:
    """Traces and lays out each stage. Raises `NotFusableError` if one can have no kernel."""
    arrays = {**given, **dict.fromkeys(plan.constants, ArrayInfo((), SCALAR))}
    sweeps = []
    for stage in _with_totals_merged(plan, given).stages:
        stage = as_given(stage, arrays)
        for slot in stage.operands:
            if slot.name in plan.positions:
                arrays[slot.name] = ArrayInfo(slot.shape, POSITION, (1,))
            elif arrays[slot.name].dtype not in ITEM_SIZES:
                raise NotFusableError(f"kernels do not read {arrays[slot.name].dtype}")
        sweep = lay_out(stage, trace(stage, plan.dtype), arrays)
        if sweep.extents and sweep.length > _LONGEST_MATERIALISED_ROW:
            raise NotFusableError(SORTS_OR_SCANS)
        # Parts cost a loss that looks up a label a further pass, so it must gain more from them.
        few = 4 * sweep.units.count < cutting.fewest_units and cutting.is_idle(sweep)
        if few and sweep.schedule.picks and not sweep.extents:
            sweep = lay_out(stage, without_look_ups(sweep.schedule), arrays)
        sweeps += [sweep] if sweep.extents else split_long_rows(sweep, cutting)
        arrays |= sweep.results
    return sweeps


def as_given(stage: Stage, given: Mapping[str, ArrayInfo]) -> Stage:
    """The stage to trace, with each operand that is a Python number marked as uniform.

    Such an operand has no address to step through.
    """
    if 0 in stage.space:
        raise NotFusableError("the input is empty")
    numbers = {name for name, array in given.items() if array.dtype == SCALAR}
    operands = (x._replace(level=Level.UNIFORM) if x.name in numbers else x for x in stage.operands)
    return stage._replace(operands=tuple(operands))


def _with_totals_merged(plan: Plan, given: Mapping[str, ArrayInfo]) -> Plan:
    """The plan with its first two stages merged, where that is possible.

    It is possible if the second stage needs the first's totals only after its own loop ends.

    A weighted mean without a gradient then reads its weights once, which is 1.6 times as fast.
    """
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
    """One program for several separately traced stages. Each may read the earlier ones' results."""

    schedules: tuple[Schedule, ...]

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        known = {name: x.node for name, x in operands.items()}
        for schedule in self.schedules:
            nodes = ancestry(schedule.traced.values())
            copies = {node: known[node.detail] for node in nodes if node.op == "operand"}
            for name, node in schedule.traced.items():
                known[name] = copy_into(scope.xp.graph, node, copies)
        return {name: Symbol(scope.xp, node) for name, node in known.items()}
