"""Cuts very long rows into parts, so that a few rows can still occupy a whole device.

Each pass over the row becomes a sweep whose units are the parts, and a small sweep that combines
what the parts reduced. The emitters know nothing of this.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from xploss._cache import cached
from xploss._graph.nodes import Graph, Level, Node, ancestry
from xploss._kernels.geometry import Loops, Sweep
from xploss._kernels.schedule import Schedule
from xploss._plan.stage import ITEM_SIZES, ArrayInfo, Shape

# These limits apply to the row and not to the batch, so that the sum of a row that is innermost in
# memory does not depend on the batch that it is in.
_LONG_ROW = 2**19
_PART = 2**15
_SHORTEST_PART = 2**10
_MOST_EVEN_PARTS = 32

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


def _along_innermost(row: Loops) -> _Cut:
    size = min(row.sizes[-1], _PART)
    cuts = math.ceil(row.sizes[-1] / size)
    parts = {name: (*x[:-1], x[-1] * size) for name, x in row.strides.items()}
    within = Loops((size,), {name: x[-1:] for name, x in row.strides.items()})
    last = row.sizes[-1] - (cuts - 1) * size
    return _Cut(Loops((*row.sizes[:-1], cuts), parts), within, last, keeps_lanes=False)


def _evenly_along_outermost(row: Loops) -> _Cut | None:
    """Cuts the outermost axis into equal parts, or returns None if no small number divides it.

    The number of pixels in an image nearly always has such a divisor.
    """
    cuts = next((n for n in range(_MOST_EVEN_PARTS, 1, -1) if row.sizes[0] % n == 0), None)
    if cuts is None:
        return None
    sizes = (row.sizes[0] // cuts, *row.sizes[1:])
    parts = Loops((cuts,), {name: (x[0] * sizes[0],) for name, x in row.strides.items()})
    return _Cut(parts, Loops(sizes, row.strides), sizes[-1], keeps_lanes=True)


def _cut_for(sweep: Sweep, gathers_slowly: bool) -> _Cut | None:
    schedule, row, neighbours = sweep.schedule, sweep.row, sweep.units.sizes[-1]
    # A `pick` may index any element of the whole row, so a row that has one is not cut.
    if row.count < _LONG_ROW or not schedule.passes or schedule.picks:
        return None
    if not sweep.rows_are_innermost and neighbours >= _SHORTEST_PART:
        return None
    # The innermost axis may be too short to cut, as in an image with its classes on the last axis.
    if row.sizes[-1] < _SHORTEST_PART or (gathers_slowly and not sweep.rows_are_innermost):
        return _evenly_along_outermost(row)
    return _along_innermost(row)


def split_long_rows(sweep: Sweep, gathers_slowly: bool) -> list[Sweep]:
    """Sweeps that together do the work of this one.

    If the device `gathers_slowly`, the cut keeps a vector's lanes on neighbouring addresses, even
    when only a few units lie side by side.
    """
    if (cut := _cut_for(sweep, gathers_slowly)) is None:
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
