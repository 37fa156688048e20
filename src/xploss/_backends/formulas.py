"""Runs a plan as plain array code, one operation at a time, in any array library.

Each stage is traced, and its graph replayed, so that shared work is done once and unused work not
at all. A stage that cannot be traced runs its Python, as does every stage in a library that
`_STEPPED` names.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from xploss._cache import cached
from xploss._graph.nodes import Level, Node, NotFusableError, sorts_or_scans
from xploss._graph.primitives import STANDARD
from xploss._graph.replay import Replay
from xploss._plan import FAULT, Outline, Plan, Shape, Slot, Stage
from xploss.typing import Array

if TYPE_CHECKING:
    from xploss._backends.library import Library

GraphRewrite = Callable[[Mapping[str, Node]], Mapping[str, Node]]

_STEPPED = ("numpy", "array_api_strict")
"""The libraries in which people step through a formula, or check it against the standard."""


def run_stages(plan: Plan, given: Mapping[str, Any], library: "Library") -> dict[str, Any]:
    """The given arrays, and the results of every stage."""
    arrays = {**given, **plan.constants}
    for stage in plan.stages:
        scope = _PlainScope(library, stage, plan.positions, arrays)
        # Positions, and so labels, are in the library's own integer type.
        slots = [
            x._replace(dtype="int64") if x.name in plan.positions else x for x in stage.operands
        ]
        results = scope.run(Outline.of(stage._replace(operands=tuple(slots)), plan.dtype))
        arrays |= {slot.name: scope.write(slot, results[slot.name]) for slot in stage.results}
    return arrays


@cached(lambda replay: 2**10 + 500 * len(replay.nodes if replay else ()))
def _replay(
    outline: Outline, differentiable: bool, natives: tuple[str, ...], rewrite: GraphRewrite | None
) -> Replay | None:
    try:
        results: Mapping[str, Node] = outline.trace(fused=False, differentiable=differentiable)
        if rewrite and not sorts_or_scans(results.values()):
            results = rewrite(results)
        return Replay(results, natives)
    except NotFusableError:
        return None


class _PlainScope:
    """Moves a stage's row axes last for its program, and back again for its results."""

    fused = False

    def __init__(
        self,
        library: "Library",
        stage: Stage,
        positions: tuple[str, ...],
        arrays: Mapping[str, Any],
    ) -> None:
        self.xp = xp = library.xp
        self.concrete = library.concrete
        self.detach = library.detach
        self.device = library.device
        self.dtype_named = library.dtype_named
        standard = {name: getattr(xp, name) for name in STANDARD}
        self.natives: Mapping[str, Callable[..., Array]] = standard | getattr(xp, "natives", {})
        self._library = library
        self._slots = {slot.name: slot for slot in stage.operands}
        self._positions = positions
        self._arrays = arrays
        self._space = stage.space
        self._row_axes = stage.row_axes
        self._order = stage.unit_axes + (stage.row_axes or ())
        self._units = tuple(stage.space[axis] for axis in stage.unit_axes)
        self._row = tuple(stage.space[axis] for axis in stage.row_axes or ())
        self.length = math.prod(self._row)
        overwrites = self.concrete and getattr(xp, "takes_out", False)
        self.reusable = self._seen_shape(Level.ELEMENT) if overwrites else None

    def run(self, outline: Outline) -> Mapping[str, Array]:
        if getattr(self.xp, "__name__", None) not in _STEPPED:
            rewrite = self._library.rewrite and self._library.rewrite(self._row)
            replay = _replay(outline, self.detach is not None, tuple(self.natives), rewrite)
            results = replay and replay(self, self._read_lazily)
            # If a value was outside its domain, the program runs again as Python, to name it.
            if results and not (self.concrete and results.get(FAULT, False)):
                return results
        program = partial(outline.program, self)
        inputs = {name: self._read(slot) for name, slot in self._slots.items()}
        watch = getattr(self.xp, "without_trained_tensors", None)
        return watch(program, inputs) if watch else program(inputs)

    def total(self, x: Array) -> Array:
        return self.xp.sum(self._in_c_order(self.xp.broadcast_to(x, self._seen_shape(Level.UNIT))))

    def anywhere(self, x: Array) -> Array:
        return self.xp.any(x)

    def _read_lazily(self, name: str) -> Array:
        """As `_read`, but a Python number stays a Python number, rounded to its slot's dtype."""
        slot, x = self._slots[name], self._arrays.get(name)
        if type(x) not in (int, float):
            return self._read(slot)
        with np.errstate(over="ignore"):
            return np.array(x, slot.dtype).item()

    def _read(self, slot: Slot) -> Array:
        if slot.name in self._positions:
            return self._align(slot, self.xp.arange(slot.shape[0], device=self.device))
        x, dtype = self._arrays[slot.name], self.dtype_named(slot.dtype)
        if hasattr(x, "shape"):
            x = self.xp.astype(x, dtype, copy=False)
        else:
            x = self.xp.full((), x, dtype=dtype, device=self.device)
        return x if slot.level == Level.UNIFORM else self._align(slot, x)

    def write(self, slot: Slot, x: Array) -> Array:
        xp, dtype = self.xp, self.dtype_named(slot.dtype)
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
        if own := [size for axis, size in sizes.items() if axis >= len(self._space)]:
            leading = (sizes.get(axis, 1) for axis in self._order[: len(self._units)])
            return self._reshape(x, (*leading, math.prod(own)))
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
