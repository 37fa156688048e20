"""Runs a stage's program once on symbols, to get its graph."""

from collections.abc import Callable
from typing import NamedTuple

from xploss._graph.nodes import FormulaError, Level, Node, NotFusableError
from xploss._graph.symbolic import Symbol, SymbolicNamespace
from xploss._plan.stage import Program, Stage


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
        """Its results. If a framework is to differentiate them, they may hold `detach`."""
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
