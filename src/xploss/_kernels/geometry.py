"""The loops of a stage over real memory: axes in memory order, merged wherever strides allow."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from xploss._graph.nodes import Level
from xploss._kernels.schedule import Schedule
from xploss._plan.stage import ITEM_SIZES, ArrayInfo, Shape, Slot, Stage

Step = Literal["same", "dense", "strided"]


class Loops(NamedTuple):
    """Nested loops, outermost first, and each array's stride in bytes along each of them."""

    sizes: Shape
    strides: Mapping[str, Shape]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.sizes)


class Sweep(NamedTuple):
    """A stage, ready for an emitter and its launcher."""

    schedule: Schedule
    units: Loops
    row: Loops
    operands: Mapping[str, ArrayInfo]
    """The arrays that the graph reads. The first is the one that sets the order of the loops."""
    results: Mapping[str, ArrayInfo]
    """Each is to be allocated with these strides, which follow the prediction's memory order."""
    last_row_size: int
    """The innermost size of `row`, for the last unit in each run of the innermost loop over
    `units`. It differs from `row.sizes[-1]` only where the units are the parts of a long row."""
    rows_are_innermost: bool
    """Whether to walk along a row, rather than across neighbouring units, in the innermost loop."""
    length: int
    """The value of the graph's `length` node."""
    extents: tuple[tuple[str, Shape], ...] = ()
    """Empty unless rows are materialised, in which case `row` has a loop for each axis of any row.
    Each entry pairs an operand that has a row of its own length with the indices of that row's
    loops. The entry named `""` gives the loops for all other arrays."""

    @property
    def arrays(self) -> Mapping[str, ArrayInfo]:
        return {**self.operands, **self.results}

    def step(self, name: str, loops: Loops) -> Step:
        """How an array moves along the innermost of these loops."""
        stride = loops.strides[name][-1]
        size = ITEM_SIZES[self.arrays[name].dtype]
        return "same" if stride == 0 else "dense" if stride == size else "strided"


def lay_out(stage: Stage, schedule: Schedule, arrays: Mapping[str, ArrayInfo]) -> Sweep:
    """The loops for a stage whose operands lie in memory as `arrays` says."""
    slots = [slot for slot in stage.operands if slot.name in schedule.operands]
    slots.sort(key=lambda slot: -len(slot.axes))
    operands = {slot.name: arrays[slot.name] for slot in slots}
    rank = len(stage.space)
    own = {a: n for slot in slots for a, n in zip(slot.axes, slot.shape, strict=True) if a >= rank}
    space = stage.space + tuple(own.get(axis, 1) for axis in range(rank, max(own, default=0) + 1))
    strides = {slot.name: _strides_in_space(slot, arrays[slot.name], space) for slot in slots}

    # The prediction sets the order even if it is not read, so that its gradient gets the same
    # memory layout.
    model = max((*slots, *stage.operands), key=lambda slot: len(slot.axes))
    lead = _strides_in_space(model, arrays[model.name], space)
    order = sorted(range(len(stage.space)), key=lambda axis: -abs(lead[axis] or math.inf))
    results = {slot.name: _dense(slot, order) for slot in stage.results}
    for slot in stage.results:
        strides[slot.name] = _strides_in_space(slot, results[slot.name], space)

    unit_axes = stage.unit_axes
    units = _merge([axis for axis in order if axis in unit_axes], stage.space, strides, rank=2)
    if schedule.materialises_rows:
        axes = (*(stage.row_axes or ()), *own)
        along = {name: tuple(s[axis] for axis in axes) for name, s in strides.items()}
        row, count = Loops(tuple(space[axis] for axis in axes), along), len(axes) - len(own)
        loops = {x.name: tuple(axes.index(a) for a in x.axes if a in own) for x in slots}
        extents = (("", tuple(range(count))), *((name, x) for name, x in loops.items() if x))
        length = math.prod(row.sizes[:count])
        return Sweep(schedule, units, row, operands, results, row.sizes[-1], True, length, extents)
    row = _merge([axis for axis in order if axis not in unit_axes], stage.space, strides, rank=1)
    first = max((*slots, *stage.results), key=lambda slot: len(slot.axes)).name
    along_row, along_units = (abs(loops.strides[first][-1]) for loops in (row, units))
    across = (
        not schedule.passes or row.count == 1 or (units.count > 1 and 0 < along_units < along_row)
    )
    return Sweep(schedule, units, row, operands, results, row.sizes[-1], not across, row.count)


def _strides_in_space(slot: Slot, array: ArrayInfo, space: Shape) -> Shape:
    strides = [0] * len(space)
    for index, (axis, size) in enumerate(zip(slot.axes, slot.shape, strict=True)):
        if size > 1:
            strides[axis] = array.strides[index]
        elif space[axis] == 1:
            # An axis of size 1 is never stepped along. It gets the stride that it would have in C
            # order, so that a batch of one needs no new kernel.
            strides[axis] = ITEM_SIZES[array.dtype] * math.prod(slot.shape[index + 1 :])
    return tuple(strides)


def _dense(slot: Slot, order: list[int]) -> ArrayInfo:
    if slot.level == Level.FINAL:
        return ArrayInfo((), slot.dtype)
    strides = [0] * len(slot.axes)
    stride = ITEM_SIZES[slot.dtype]
    for axis in reversed(order):
        if axis in slot.axes:
            index = slot.axes.index(axis)
            strides[index] = stride
            stride *= slot.shape[index]
    return ArrayInfo(slot.shape, slot.dtype, tuple(strides))


def _merge(axes: list[int], space: Shape, strides: Mapping[str, Shape], rank: int) -> Loops:
    """Loops over `axes`, padded to `rank` so that most layouts share one kernel."""
    sizes: list[int] = []
    kept: list[int] = []
    for axis in [axis for axis in axes if space[axis] > 1] or axes[-1:]:
        if kept and all(s[kept[-1]] == s[axis] * space[axis] for s in strides.values()):
            sizes[-1] *= space[axis]
            kept[-1] = axis
        else:
            sizes.append(space[axis])
            kept.append(axis)
    padding = max(rank - len(kept), 0)
    return Loops(
        (1,) * padding + tuple(sizes),
        {name: (0,) * padding + tuple(s[axis] for axis in kept) for name, s in strides.items()},
    )
