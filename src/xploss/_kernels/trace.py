"""Runs a stage's program once on symbols, to get its graph."""

from xploss._cache import cached
from xploss._graph.nodes import FormulaError, Level, NotFusableError
from xploss._graph.symbolic import Symbol, SymbolicNamespace
from xploss._kernels.schedule import Schedule
from xploss._plan.stage import ITEM_SIZES, Program, Stage

_Signature = tuple[tuple[str, str, Level], ...]


class _TracingScope:
    concrete = False
    detach = None

    def __init__(self, xp: SymbolicNamespace) -> None:
        self.xp = xp

    def total(self, x: Symbol) -> Symbol:
        return self._over_units("total", x)

    def anywhere(self, x: Symbol) -> Symbol:
        return self._over_units("anywhere", x)

    def _over_units(self, op: str, x: Symbol) -> Symbol:
        _check_level(x, Level.UNIT)
        return self.xp.symbol(op, (x,), x.dtype, Level.FINAL)


def trace(stage: Stage, dtype: str) -> Schedule:
    """The schedule of a stage with this working dtype. Stages that differ in size share one."""
    if dtype not in ITEM_SIZES:
        raise NotFusableError(f"kernels do not compute in {dtype}")
    operands = tuple((slot.name, slot.dtype, slot.level) for slot in stage.operands)
    results = tuple((slot.name, slot.dtype, slot.level) for slot in stage.results)
    row_rank = 0 if stage.row_axes is None else max(len(stage.row_axes), 1)
    return _trace(stage.program, operands, results, row_rank, dtype)


@cached(lambda schedule: schedule.size)
def _trace(
    program: Program, operands: _Signature, results: _Signature, row_rank: int, dtype: str
) -> Schedule:
    xp = SymbolicNamespace(dtype, row_rank)
    symbols = {name: xp.symbol("operand", (), kind, level, name) for name, kind, level in operands}
    try:
        values = program(_TracingScope(xp), symbols)  # type: ignore[arg-type]
    except (NotFusableError, FormulaError):
        raise
    except Exception as error:
        # If the formula is wrong rather than unusual, it raises again on real arrays.
        raise NotFusableError(f"tracing the formula raised {error!r}") from error
    levels = {name: level for name, _, level in results}
    for name, level in levels.items():
        _check_level(values[name], level)
    return Schedule({name: values[name].node for name in levels}, levels, dtype)


def _check_level(x: Symbol, level: Level) -> None:
    if x.node.level > level:
        raise NotFusableError("the formula gives a value per element where one per row is needed")
