"""From the plan of a call to the sweeps that a device launches, in order."""

from collections.abc import Mapping

from xploss._graph.nodes import SORTS_OR_SCANS, Level, NotFusableError
from xploss._kernels.geometry import Sweep, lay_out
from xploss._kernels.long_rows import split_long_rows
from xploss._kernels.trace import trace
from xploss._plan.stage import ITEM_SIZES, POSITION, SCALAR, ArrayInfo, Plan, Stage

_LONGEST_HELD_ROW = 2**31 - 64
"""Places in it are 32-bit."""


def plan_sweeps(
    plan: Plan, given: Mapping[str, ArrayInfo], *, gathers_slowly: bool = False
) -> list[Sweep]:
    """Traces and lays out each stage. Raises `NotFusableError` if one can have no kernel."""
    arrays = {**given, **dict.fromkeys(plan.constants, ArrayInfo((), SCALAR))}
    sweeps = []
    for stage in plan.stages:
        stage = as_given(stage, arrays)
        for slot in stage.operands:
            if slot.name in plan.positions:
                arrays[slot.name] = ArrayInfo(slot.shape, POSITION, (1,))
            elif arrays[slot.name].dtype not in ITEM_SIZES:
                raise NotFusableError(f"kernels do not read {arrays[slot.name].dtype}")
        sweep = lay_out(stage, trace(stage, plan.dtype), arrays)
        if sweep.extents and sweep.length > _LONGEST_HELD_ROW:
            raise NotFusableError(SORTS_OR_SCANS)
        sweeps += [sweep] if sweep.extents else split_long_rows(sweep, gathers_slowly)
        arrays |= sweep.results
    return sweeps


def as_given(stage: Stage, given: Mapping[str, ArrayInfo]) -> Stage:
    """The stage to trace. An input that is a Python number has no address to step through."""
    if 0 in stage.space:
        raise NotFusableError("the input is empty")
    numbers = {name for name, array in given.items() if array.dtype == SCALAR}
    operands = (x._replace(level=Level.UNIFORM) if x.name in numbers else x for x in stage.operands)
    return stage._replace(operands=tuple(operands))
