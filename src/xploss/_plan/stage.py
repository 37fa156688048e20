"""What a call asks to have computed, described without arrays.

A call is a short sequence of stages. Each is one traversal of a *space*, the shape of the
prediction, whose axes index either the *units* or the *row* that belongs to a unit. A stage's
program is array API code, so it can run as it stands or be traced into a kernel.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from xploss._graph.nodes import FormulaError, Level, Node, NotFusableError
from xploss._graph.symbolic import Symbol, SymbolicNamespace
from xploss.typing import Array, Namespace

Shape = tuple[int, ...]

SCALAR = "scalar"
"""The storage of a Python float, which is passed by value."""

POSITION = "position"
"""The storage of an operand that holds its own index along one axis, and so needs no memory."""

FAULT = "_fault"
"""The result that says whether an input was outside its domain."""

ITEM_SIZES = {
    "bool": 1,
    "bfloat16": 2,
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    POSITION: 1,
    SCALAR: 8,
}
"""The storage types that kernels read, with their sizes in bytes."""


class ArrayInfo(NamedTuple):
    """An array without its data. Strides are in bytes, and only kernels need them."""

    shape: Shape
    dtype: str
    strides: Shape = ()

    @classmethod
    def contiguous(cls, shape: Shape, dtype: str, item_size: int) -> "ArrayInfo":
        """The description of an array in C order."""
        strides = [item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(shape, dtype, tuple(strides))


def described(x: Array, name_of: Callable[[Any], str] = str) -> ArrayInfo:
    """The shape and dtype of an operand, without strides."""
    if type(x) is float:
        return ArrayInfo((), SCALAR)
    return ArrayInfo(tuple(x.shape), name_of(x.dtype))


class Slot(NamedTuple):
    """An array that a stage reads or writes."""

    name: str
    shape: Shape
    axes: Shape
    """The axis of the space that each of its own axes runs along, or is broadcast along."""
    dtype: str
    """What an operand is converted to as it is read, or a result as it is written."""
    level: Level


class Scope(Protocol):
    """What a program may use beside its operands."""

    xp: Namespace
    fused: bool
    """Whether the program becomes one loop, which stores none of its intermediates."""
    concrete: bool
    """Whether values can be read at no cost, so that a bad one can raise."""
    detach: Callable[[Array], Array] | None
    """Stops a gradient. None if no framework will differentiate the program."""

    def dtype_named(self, name: str) -> Any:
        """The library's own dtype, or the nearest that it has."""

    def total(self, x: Array) -> Array:
        """The sum of a per-unit value over all units."""

    def anywhere(self, x: Array) -> Array:
        """Whether a per-unit condition holds for any unit."""


Program = Callable[[Scope, Mapping[str, Array]], Mapping[str, Array]]
"""Maps operands to results by name. It is hashable and knows no sizes, so kernels cache on it."""


class Stage(NamedTuple):
    """One traversal of the data. The program sees any `row_axes` merged into one last axis."""

    program: Program
    space: Shape
    row_axes: Shape | None
    operands: tuple[Slot, ...]
    results: tuple[Slot, ...]

    @property
    def unit_axes(self) -> Shape:
        return tuple(axis for axis in range(len(self.space)) if axis not in (self.row_axes or ()))


class Plan(NamedTuple):
    """A whole call. An operand is a given array, a constant, a position or an earlier result."""

    stages: tuple[Stage, ...]
    constants: Mapping[str, float]
    positions: tuple[str, ...]
    outputs: tuple[str, ...]
    dtype: str
    """The working dtype."""


class Outline(NamedTuple):
    """A stage without its sizes, which is all that its graph depends on."""

    program: Program
    operands: tuple[tuple[str, str, Level], ...]
    results: tuple[tuple[str, Level], ...]
    row_rank: int
    dtype: str
    """The working dtype."""

    @staticmethod
    def of(stage: Stage, dtype: str) -> "Outline":
        operands = tuple((slot.name, slot.dtype, slot.level) for slot in stage.operands)
        results = tuple((slot.name, slot.level) for slot in stage.results)
        row_rank = 0 if stage.row_axes is None else max(len(stage.row_axes), 1)
        return Outline(stage.program, operands, results, row_rank, dtype)

    def trace(self, *, fused: bool = True, differentiable: bool = False) -> dict[str, Node]:
        """The graph of each result. It may hold `detach` if a framework is to differentiate it."""
        xp = SymbolicNamespace(self.dtype, self.row_rank)
        symbols = {name: xp.operand(name, dtype, level) for name, dtype, level in self.operands}
        try:
            values = self.program(_TracingScope(xp, fused, differentiable), symbols)
        except (NotFusableError, FormulaError):
            raise
        except Exception as error:
            raise NotFusableError(f"tracing the formula raised {error!r}") from error
        return {name: _at_most(values[name], level).node for name, level in self.results}


class _TracingScope:
    concrete = False
    dtype_named = str

    def __init__(self, xp: SymbolicNamespace, fused: bool, differentiable: bool) -> None:
        self.xp = xp
        self.fused = fused
        self.detach: Callable[[Symbol], Symbol] | None = self._detach if differentiable else None

    def total(self, x: Symbol) -> Symbol:
        return self.xp.symbol("total", (_at_most(x, Level.UNIT),), x.dtype, Level.FINAL)

    def anywhere(self, x: Symbol) -> Symbol:
        return self.xp.symbol("anywhere", (_at_most(x, Level.UNIT),), x.dtype, Level.FINAL)

    def _detach(self, x: Symbol) -> Symbol:
        return self.xp.symbol("detach", (x,), x.dtype, x.node.level)


def _at_most(x: Symbol, level: Level) -> Symbol:
    if x.node.level > level:
        raise NotFusableError("the formula gives a value per element where one per row is needed")
    return x
