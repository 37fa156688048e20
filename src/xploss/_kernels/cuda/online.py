"""The statistics of a softmax in one pass over the row, where their definition takes two.

The sum of exponentials is kept beside a running maximum, and rescaled whenever that rises.
"""

from xploss._cache import cached
from xploss._graph.nodes import Graph, Level, Node
from xploss._graph.primitives import expand
from xploss._kernels.schedule import Schedule

SOFTMAX_TERM = "softmax_term"
"""An element, as `OnlineSoftmax` takes it. Only a `sum` reads it, whose `detail` names a result."""


@cached(lambda schedule: schedule.size)
def with_online_softmax(schedule: Schedule) -> Schedule:
    """A schedule with the same results, and with as many passes or fewer."""
    results = expand(schedule.traced, {"_softmax_statistics": _statistics})
    return Schedule(results, schedule.levels, schedule.dtype)


def _statistics(graph: Graph, x: Node) -> list[Node] | None:
    if x.level != Level.ELEMENT:
        return None
    term = graph.node(SOFTMAX_TERM, (x,), x.dtype, Level.ELEMENT)
    sums = [graph.node("sum", (term,), x.dtype, Level.UNIT, name) for name in ("total", "rest")]
    return [graph.node("max", (x,), x.dtype, Level.UNIT), *sums]
