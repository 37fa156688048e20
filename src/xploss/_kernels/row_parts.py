"""Cuts a stage into passes over parts of its rows, for rows that span Dask's chunks or ranks.

Each pass reduces its part, and the caller merges those few numbers for each row before the next.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xploss._graph.nodes import Level, Node, NotFusableError, ancestry
from xploss._kernels.long_rows import COMBINED, PARTIAL, pieces, without_look_ups
from xploss._kernels.schedule import Schedule, trace
from xploss._plan import Scope, Shape, Slot, Stage
from xploss.typing import Array

LENGTH = "_row_length"
"""The operand that holds the length of the whole row."""


@dataclass(frozen=True)
class _Replay:
    """The program that traces to a given schedule, with the whole row's length as an operand."""

    schedule: Schedule

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        symbols: dict[Node, Array] = {}
        for node in ancestry(self.schedule.results.values()):
            if node.op == "length":
                symbols[node] = operands[LENGTH]
            elif node.op == "operand":
                symbols[node] = operands[_as_written(node.detail)]
            elif node.op == "fma" and not scope.fused:
                x, y, z = (symbols[arg] for arg in node.args)
                symbols[node] = x * y + z
            else:
                args = tuple(symbols[arg] for arg in node.args)
                symbols[node] = scope.xp.symbol(node.op, args, node.dtype, node.level, node.detail)
        return {name: symbols[node] for name, node in self.schedule.results.items()}


def _as_written(name: str) -> str:
    """The name under which an operand was written.

    A pass writes a partial result under one name, and later passes read it, once combined, under
    another.
    """
    return PARTIAL + name.removeprefix(COMBINED) if name.startswith(COMBINED) else name


def passes_of(stage: Stage, dtype: str) -> list[tuple[Stage, dict[str, str]]]:
    """Stages that do this one's work on parts of rows, or none if its program cannot be cut.

    Beside each is the reduction that combines each of its partial results.
    """
    try:
        schedule = without_look_ups(trace(stage, dtype))
    except NotFusableError:
        return []
    if schedule.picks or schedule.materialises_rows:
        return []
    slots = {slot.name: slot for slot in (*stage.operands, *stage.results)}
    length = Slot(LENGTH, (), (), dtype, Level.UNIFORM)
    units = tuple(stage.space[axis] for axis in stage.unit_axes)
    no_rows = tuple(size if axis in stage.unit_axes else 1 for axis, size in enumerate(stage.space))

    passes = []
    for on_parts, piece in pieces(schedule):
        if not on_parts and not piece.results.keys() <= slots.keys():
            continue  # this piece only combines partial results, which the caller does
        reductions = {}
        for name, node in piece.results.items():
            if name not in slots:
                reductions[name] = node.op
                slots[name] = Slot(name, units, stage.unit_axes, node.dtype, Level.UNIT)
        operands = [slots[_as_written(name)] for name in piece.operands]
        part = Stage(
            _Replay(piece),
            stage.space if on_parts else no_rows,
            stage.row_axes,
            (*operands, length),
            tuple(slots[name] for name in piece.results),
        )
        passes.append((part, reductions))
    return passes


def within(stage: Stage, space: Shape) -> Stage:
    """The stage for a part of its space that has this shape."""

    def local(slot: Slot) -> Slot:
        sizes = zip(slot.axes, slot.shape, strict=True)
        shape = (n if n == 1 or axis >= len(space) else space[axis] for axis, n in sizes)
        return slot._replace(shape=tuple(shape))

    operands, results = tuple(map(local, stage.operands)), tuple(map(local, stage.results))
    return Stage(stage.program, space, stage.row_axes, operands, results)
