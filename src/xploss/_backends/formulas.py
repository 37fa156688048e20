"""Runs a plan as plain array code, one operation at a time, in any array library."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from xploss._graph.nodes import Level
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec, named
from xploss._plan.stage import FAULT, SCALAR, ArrayInfo, Plan, Shape, Slot, Stage
from xploss.typing import Array, Namespace


@dataclass(frozen=True)
class Library:
    """What plain code needs to know of the library it runs in."""

    xp: Namespace
    dtype_named: Callable[[str], Any]
    name_of: Callable[[Any], str]
    default_float: str
    device: Any = None
    concrete: bool = False
    """Whether values can be read at no cost, so that a bad one can raise."""
    detach: Callable[[Array], Array] | None = None
    """Stops a gradient. None if the code will not be differentiated."""
    sums_in_memory_order: bool = False
    """Whether a sum is accurate only along the axis that is last in memory, as in NumPy."""


def plan_for(
    spec: Spec, request: Request, operands: Operands, library: Library, flag_faults: bool = False
) -> Plan:
    """Checks a call on this library's arrays, and plans it."""
    given = {
        name: ArrayInfo((), SCALAR)
        if type(x) is float
        else ArrayInfo(tuple(x.shape), library.name_of(x.dtype))
        for name, x in named(spec, operands).items()
    }
    return spec.plan(request, given, library.default_float, flag_faults)


def run_formulas(
    spec: Spec, request: Request, operands: Operands, library: Library, flag_faults: bool = False
) -> tuple[Array, ...]:
    """The outputs. With `flag_faults`, one more says whether an input was outside its domain."""
    plan = plan_for(spec, request, operands, library, flag_faults)
    arrays = run_stages(plan, named(spec, operands), library)
    outputs = tuple(arrays[name] for name in plan.outputs)
    return (*outputs, arrays.get(FAULT, False)) if flag_faults else outputs


def run_stages(plan: Plan, given: Mapping[str, Any], library: Library) -> dict[str, Any]:
    """The given arrays, and the results of every stage."""
    arrays = {**given, **plan.constants}
    for stage in plan.stages:
        scope = _PlainScope(library, stage)
        inputs = {
            slot.name: scope.positions(slot)
            if slot.name in plan.positions
            else scope.read(slot, arrays[slot.name])
            for slot in stage.operands
        }
        results = stage.program(scope, inputs)
        arrays |= {slot.name: scope.write(slot, results[slot.name]) for slot in stage.results}
    return arrays


class _PlainScope:
    """Moves a stage's row axes last for its program, and back again for its results."""

    def __init__(self, library: Library, stage: Stage) -> None:
        self.xp = library.xp
        self.concrete = library.concrete
        self.detach = library.detach
        self._library = library
        self._space = stage.space
        self._row_axes = stage.row_axes
        self._order = stage.unit_axes + (stage.row_axes or ())
        self._units = tuple(stage.space[axis] for axis in stage.unit_axes)
        self._row = tuple(stage.space[axis] for axis in stage.row_axes or ())

    def total(self, x: Array) -> Array:
        return self.xp.sum(self._in_c_order(self.xp.broadcast_to(x, self._seen_shape(Level.UNIT))))

    def anywhere(self, x: Array) -> Array:
        return self.xp.any(x)

    def positions(self, slot: Slot) -> Array:
        # In the library's own integer type, which is the one that it can index with.
        return self._align(slot, self.xp.arange(slot.shape[0], device=self._library.device))

    def read(self, slot: Slot, x: Any) -> Array:
        dtype = self._library.dtype_named(slot.dtype)
        if hasattr(x, "shape"):
            x = self.xp.astype(x, dtype, copy=False)
        else:
            x = self.xp.full((), x, dtype=dtype, device=self._library.device)
        return x if slot.level == Level.UNIFORM else self._align(slot, x)

    def write(self, slot: Slot, x: Array) -> Array:
        xp, dtype = self.xp, self._library.dtype_named(slot.dtype)
        if slot.level == Level.FINAL:
            return xp.astype(x, dtype, copy=False)
        if 0 in self._space:
            return xp.astype(xp.broadcast_to(x, slot.shape), dtype, copy=True)
        seen = self._seen_shape(slot.level)
        expanded = tuple(x.shape) != seen
        x = xp.astype(xp.broadcast_to(x, seen) if expanded else x, dtype, copy=expanded)
        if slot.level == Level.ELEMENT:
            x = self._reshape(x, self._units + self._row)
            x = self._permute(x, tuple(map(self._order.index, range(len(self._order)))))
        return self._reshape(x, slot.shape)

    def _seen_shape(self, level: Level) -> Shape:
        if self._row_axes is None:
            return self._units
        return (*self._units, math.prod(self._row) if level == Level.ELEMENT else 1)

    def _align(self, slot: Slot, x: Array) -> Array:
        sizes = dict(zip(slot.axes, slot.shape, strict=True))
        x = self._reshape(x, tuple(sizes.get(axis, 1) for axis in range(len(self._space))))
        if self._row_axes is None:
            return x
        x = self._permute(x, self._order)
        units = tuple(x.shape[: len(self._units)])
        if slot.level != Level.ELEMENT:
            return self._reshape(x, (*units, 1))
        if tuple(x.shape) != units + self._row:
            x = self.xp.broadcast_to(x, units + self._row)
        return self._in_c_order(self._reshape(x, (*units, math.prod(self._row))))

    def _in_c_order(self, x: Array) -> Array:
        if not self._library.sums_in_memory_order:
            return x
        return self.xp.reshape(self.xp.reshape(x, (-1,)), x.shape)

    def _reshape(self, x: Array, shape: Shape) -> Array:
        return x if tuple(x.shape) == shape else self.xp.reshape(x, shape)

    def _permute(self, x: Array, order: Shape) -> Array:
        return x if order == tuple(sorted(order)) else self.xp.permute_dims(x, order)
