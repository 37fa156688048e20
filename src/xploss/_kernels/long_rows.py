"""Cuts very long rows into parts, so that a few rows can still occupy a whole device.

Each pass over the row becomes a sweep whose units are the parts, and a small sweep that combines
what the parts reduced. The emitters know nothing of this.
"""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from xploss._cache import cached
from xploss._graph.nodes import Graph, Level, Node, ancestry
from xploss._graph.primitives import expand
from xploss._kernels.geometry import Loops, Sweep
from xploss._kernels.schedule import Schedule
from xploss._plan.stage import ITEM_SIZES, ArrayInfo, Shape

# These limits apply to the row and not to the batch, so that on the CPU the sum of a row that is
# innermost in memory does not depend on the batch that it is in.
_LONG_ROW = 2**19
_PART = 2**15
_SHORTEST_PART = 2**10
_MOST_EVEN_PARTS = 32

_SHORTEST_SHARE = 3 * 2**10
"""The least work that is worth a block of threads, where rows are cut to occupy a GPU."""

PARTIAL, COMBINED = "_parts_", "_row_"
"""The name prefixes of a reduction's result for each part, and of its result for the whole row."""


class _Cut(NamedTuple):
    """A row's loops, as loops over its parts and loops within one."""

    parts: Loops
    within: Loops
    last: int
    """The innermost size of the last part."""
    keeps_lanes: bool
    """Whether the innermost loops stay as they were, with the parts outside all others."""


class Cutting(NamedTuple):
    """What a device needs of the cut.

    Attributes:
        gathers_slowly: Whether a vector's lanes must stay on neighbouring addresses, even when only
            a few units lie side by side.
        fewest_units: How many units occupy the device. With fewer, shorter rows are cut too.
    """

    gathers_slowly: bool = False
    fewest_units: int = 0

    def is_idle(self, sweep: Sweep) -> bool:
        """Whether a few rows, which are long enough to share, would leave the device idle."""
        return sweep.units.count < self.fewest_units and sweep.row.count >= _PART


def _along_innermost(row: Loops, longest: int) -> _Cut:
    size = min(row.sizes[-1], longest)
    cuts = math.ceil(row.sizes[-1] / size)
    parts = {name: (*x[:-1], x[-1] * size) for name, x in row.strides.items()}
    within = Loops((size,), {name: x[-1:] for name, x in row.strides.items()})
    last = row.sizes[-1] - (cuts - 1) * size
    return _Cut(Loops((*row.sizes[:-1], cuts), parts), within, last, keeps_lanes=False)


def _evenly_along_outermost(row: Loops, fewest: int) -> _Cut | None:
    """Cuts the outermost axis into equal parts, or returns None if no small number divides it.

    The number of pixels in an image nearly always has such a divisor.
    """
    counts = [*range(fewest, 2 * fewest)] if fewest > _MOST_EVEN_PARTS else []
    counts += range(max(fewest, _MOST_EVEN_PARTS), 1, -1)
    cuts = next((n for n in counts if row.sizes[0] % n == 0), None)
    if cuts is None:
        return None
    sizes = (row.sizes[0] // cuts, *row.sizes[1:])
    parts = Loops((cuts,), {name: (x[0] * sizes[0],) for name, x in row.strides.items()})
    return _Cut(parts, Loops(sizes, row.strides), sizes[-1], keeps_lanes=True)


def _cut_for(sweep: Sweep, cutting: Cutting) -> _Cut | None:
    schedule, row, neighbours = sweep.schedule, sweep.row, sweep.units.sizes[-1]
    is_idle = cutting.is_idle(sweep)
    # A `pick` may index any element of the whole row, so a row that has one is not cut.
    if not (is_idle or row.count >= _LONG_ROW) or not schedule.passes or schedule.picks:
        return None
    if not sweep.rows_are_innermost and neighbours >= _SHORTEST_PART:
        return None
    longest, fewest = _PART, 0
    if is_idle:
        # A multiple of 1024 elements keeps each part aligned as the row is.
        share = sweep.units.count * row.count // cutting.fewest_units // 1024 * 1024
        longest = min(max(share, _SHORTEST_SHARE), _PART)
        fewest = next(
            n for n in itertools.count(1) if n * sweep.units.count >= cutting.fewest_units
        )
    # The innermost axis may be too short to cut, as in an image with its classes on the last axis.
    if row.sizes[-1] < _SHORTEST_PART or (cutting.gathers_slowly and not sweep.rows_are_innermost):
        return _evenly_along_outermost(row, fewest)
    return _along_innermost(row, longest)


def split_long_rows(sweep: Sweep, cutting: Cutting) -> list[Sweep]:
    """Sweeps that together do the work of this one."""
    if (cut := _cut_for(sweep, cutting)) is None:
        return [sweep]
    units, parts, arrays = sweep.units, cut.parts.sizes, dict(sweep.arrays)
    # Each array's strides along the units, along the parts, and within a part.
    strides: dict[str, tuple[Shape, ...]] = {
        name: (units.strides[name], cut.parts.strides[name], cut.within.strides[name])
        for name in arrays
    }

    def add_array(name: str, dtype: str, per_part: bool) -> None:
        shape = units.sizes + (parts if per_part else ())
        arrays[name] = ArrayInfo.contiguous(shape, dtype, ITEM_SIZES[dtype])
        steps = arrays[name].strides
        rank = len(units.sizes)
        still = (0,) * len(cut.within.sizes)
        strides[name] = (steps[:rank], steps[rank:] or (0,) * len(parts), still)

    def loops(piece: Schedule, *which: int) -> Loops:
        sizes, names = (units.sizes, parts, cut.within.sizes), [*piece.operands, *piece.results]
        steps = {name: sum((strides[name][i] for i in which), ()) for name in names}
        return Loops(sum((sizes[i] for i in which), ()), steps)

    sweeps = []
    for on_parts, piece in pieces(sweep.schedule):
        for name, node in piece.results.items():
            if name not in arrays:
                add_array(name, node.dtype, per_part=on_parts)
        outer, inner, last, along = loops(piece, 0), loops(piece, 1), parts[-1], bool(piece.passes)
        if on_parts:
            outer, inner, last = loops(piece, 0, 1), loops(piece, 2), cut.last
        if on_parts and cut.keeps_lanes:
            outer, along = loops(piece, 1, 0), sweep.rows_are_innermost
        operands = {name: arrays[name] for name in piece.operands}
        results = {name: arrays[name] for name in piece.results}
        sweeps.append(Sweep(piece, outer, inner, operands, results, last, along, sweep.length))
    return sweeps


@cached(lambda schedule: schedule.size)
def without_look_ups(schedule: Schedule) -> Schedule:
    """With a sum in place of each look-up by label, since the label may lie in another part."""

    def as_sum(graph: Graph, x: Node, labels: Node, is_label: Node) -> list[Node]:
        zero = graph.node("constant", (), x.dtype, Level.UNIFORM, 0.0)
        marked = graph.node("where", (is_label, x, zero), x.dtype, Level.ELEMENT)
        return [graph.node("sum", (marked,), x.dtype, Level.UNIT)]

    return Schedule(expand(schedule.traced, {"at_label": as_sum}), schedule.levels, schedule.dtype)


@cached(lambda found: sum(piece.size for _, piece in found))
def pieces(schedule: Schedule) -> list[tuple[bool, Schedule]]:
    """The schedule of each sweep over a cut row, paired with whether its units are the parts."""
    graph = Graph()
    copies: dict[Node, Node] = {}

    def copy(results: Mapping[str, Node]) -> Schedule:
        for node in ancestry(results.values(), copies):
            args = tuple(copies[arg] for arg in node.args)
            copies[node] = graph.node(node.op, args, node.dtype, node.level, node.detail)
        levels = {name: schedule.levels.get(name, Level.UNIT) for name in results}
        return Schedule(
            {name: copies[node] for name, node in results.items()}, levels, schedule.dtype
        )

    found = []
    for row_pass in schedule.passes:
        partials = {f"{PARTIAL}{node.order}": node for node in row_pass.reductions}
        found.append((True, copy({**partials, **row_pass.stores})))
        combined = {}
        for name, node in partials.items():
            whole = f"{COMBINED}{node.order}"
            partial = graph.node("operand", (), node.dtype, Level.ELEMENT, name)
            combined[whole] = graph.node(node.op, (partial,), node.dtype, Level.UNIT)
            copies[node] = graph.node("operand", (), node.dtype, Level.UNIT, whole)
        if combined:
            levels = dict.fromkeys(combined, Level.UNIT)
            found.append((False, Schedule(combined, levels, schedule.dtype)))
    if rest := {**schedule.unit_results, **schedule.final_results}:
        found.append((False, copy(rest)))
    return found
