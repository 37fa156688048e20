"""From the plan of a call to the sweeps that a device launches, in order."""

from collections.abc import Mapping

from xploss._graph.nodes import Level, NotFusableError
from xploss._kernels.geometry import Sweep, lay_out
from xploss._kernels.long_rows import split_long_rows
from xploss._kernels.trace import trace
from xploss._plan.stage import ITEM_SIZES, POSITION, SCALAR, ArrayInfo, Plan


def plan_sweeps(plan: Plan, given: Mapping[str, ArrayInfo]) -> list[Sweep]:
    """Traces and lays out each stage. Raises `NotFusableError` if one can have no kernel."""
    arrays = {**given, **dict.fromkeys(plan.constants, ArrayInfo((), SCALAR))}
    sweeps = []
    for stage in plan.stages:
        if 0 in stage.space:
            raise NotFusableError("the input is empty")
        for slot in stage.operands:
            if slot.name in plan.positions:
                arrays[slot.name] = ArrayInfo(slot.shape, POSITION, (1,))
            elif arrays[slot.name].dtype not in ITEM_SIZES:
                raise NotFusableError(f"kernels do not read {arrays[slot.name].dtype}")
        # An input that is a Python number has no address to step through.
        operands = tuple(
            slot._replace(level=Level.UNIFORM) if arrays[slot.name].dtype == SCALAR else slot
            for slot in stage.operands
        )
        stage = stage._replace(operands=operands)
        sweep = lay_out(stage, trace(stage, plan.dtype), arrays)
        sweeps += split_long_rows(sweep)
        arrays |= sweep.results
    return sweeps
