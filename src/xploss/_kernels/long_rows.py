"""Cuts very long rows into parts, so that a few rows can still occupy a whole device.

Each pass over the row becomes a sweep whose units are the parts, and a small sweep that combines
what the parts reduced. The emitters know nothing of this.
"""

import math
from collections.abc import Mapping

from xploss._cache import cached
from xploss._graph.nodes import Graph, Level, Node, ancestry
from xploss._kernels.geometry import Loops, Sweep
from xploss._kernels.schedule import Schedule
from xploss._plan.stage import ITEM_SIZES, ArrayInfo, Shape

# These depend on the row alone, so that a sum does not depend on the batch it is in.
_LONG_ROW = 2**19
_PART = 2**15
_SHORTEST_PART = 2**10

PARTIAL, COMBINED = "_parts_", "_row_"
"""These begin the names of a reduction's result for each part, and for the whole row."""


def split_long_rows(sweep: Sweep) -> list[Sweep]:
    """Sweeps that together do the work of this one."""
    schedule, units, row = sweep.schedule, sweep.units, sweep.row
    if (
        row.count < _LONG_ROW
        or row.sizes[-1] < _SHORTEST_PART
        or not schedule.passes
        or schedule.picks  # which index the whole row
        or (not sweep.rows_are_innermost and units.sizes[-1] >= _SHORTEST_PART)
    ):
        return [sweep]

    size = min(row.sizes[-1], _PART)
    cuts = math.ceil(row.sizes[-1] / size)
    parts = (*row.sizes[:-1], cuts)
    arrays = dict(sweep.arrays)
    # Each array's strides along the units, along the parts, and within a part.
    strides: dict[str, tuple[Shape, ...]] = {
        name: (units.strides[name], (*row.strides[name][:-1], step * size), (step,))
        for name in arrays
        for step in row.strides[name][-1:]
    }

    def add_array(name: str, dtype: str, per_part: bool) -> None:
        shape = units.sizes + (parts if per_part else ())
        arrays[name] = ArrayInfo.contiguous(shape, dtype, ITEM_SIZES[dtype])
        steps = arrays[name].strides
        rank = len(units.sizes)
        strides[name] = (steps[:rank], steps[rank:] or (0,) * len(parts), (0,))

    def loops(piece: Schedule, sizes: Shape, which: slice) -> Loops:
        names = [*piece.operands, *piece.results]
        return Loops(sizes, {name: sum(strides[name][which], ()) for name in names})

    def make(piece: Schedule, units: Loops, row: Loops, last: int) -> Sweep:
        operands = {name: arrays[name] for name in piece.operands}
        results = {name: arrays[name] for name in piece.results}
        return Sweep(piece, units, row, operands, results, last, bool(piece.passes), sweep.length)

    sweeps = []
    for on_parts, piece in pieces(schedule):
        for name, node in piece.results.items():
            if name not in arrays:
                add_array(name, node.dtype, per_part=on_parts)
        if on_parts:
            outer = loops(piece, units.sizes + parts, slice(0, 2))
            inner, last = loops(piece, (size,), slice(2, 3)), row.sizes[-1] - (cuts - 1) * size
        else:
            outer = loops(piece, units.sizes, slice(0, 1))
            inner, last = loops(piece, parts, slice(1, 2)), cuts
        sweeps.append(make(piece, outer, inner, last))
    return sweeps


@cached(lambda found: sum(piece.size for _, piece in found))
def pieces(schedule: Schedule) -> list[tuple[bool, Schedule]]:
    """The schedules of the sweeps, each with whether its units are parts."""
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
