"""From a stage to the schedule of its graph."""

from xploss._cache import cached
from xploss._graph.nodes import NotFusableError
from xploss._kernels.schedule import Schedule
from xploss._plan.stage import ITEM_SIZES, Stage
from xploss._plan.tracing import Outline


def trace(stage: Stage, dtype: str) -> Schedule:
    """The schedule of a stage with this working dtype. Stages that differ in size share one."""
    if dtype not in ITEM_SIZES:
        raise NotFusableError(f"kernels do not compute in {dtype}")
    return _trace(Outline.of(stage, dtype))


@cached(lambda schedule: schedule.size)
def _trace(outline: Outline) -> Schedule:
    return Schedule(outline.trace(), dict(outline.results), outline.dtype)
