"""Cuts a call for a value and its gradients in two, for autodiff's forward and backward passes.

The forward half gives the value, and saves what the gradients would have to find again: a mean's
denominator, and each row's reductions. The backward half then reads each row once.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from xploss._graph.nodes import (
    ROW_REDUCTIONS,
    SORTS_OR_SCANS,
    Level,
    Node,
    NotFusableError,
    ancestry,
)
from xploss._graph.primitives import copy_into
from xploss._graph.symbolic import Symbol
from xploss._kernels.schedule import trace
from xploss._kernels.sweeps import as_given
from xploss._plan import UPSTREAM, VALUE, Request, Spec
from xploss._plan.stage import FAULT, ArrayInfo, Plan, Program, Scope, Slot, Stage
from xploss.typing import Array

FORWARD, BACKWARD = "_forward", "_backward"
"""Put one of these first in a request for the value and gradients, to ask for that half of it.

The outputs of the forward half are the value and the saved arrays. The backward half takes those
arrays after its other operands, and its outputs are the gradients.
"""

_SHORTEST_ROW_WORTH_SAVING = 32
"""The reductions of a shorter row would take about as much memory as the row."""


def cut(
    half: str, plan: Plan, given: Mapping[str, ArrayInfo], saved: Iterable[ArrayInfo]
) -> tuple[Plan, Mapping[str, ArrayInfo]]:
    """The plan of one half, and its operands. Those of the backward half include `saved`."""
    at = next(i for i, stage in enumerate(plan.stages) if VALUE in _names(stage.results))
    before, shared, after = plan.stages[:at], plan.stages[at], plan.stages[at + 1 :]
    if any(VALUE in _names(stage.operands) for stage in after):
        raise NotFusableError("the gradient depends on the value")
    if trace(as_given(shared, given), plan.dtype).materialises_rows:
        raise NotFusableError(SORTS_OR_SCANS)
    early = tuple(slot for slot in shared.results if slot.name in (VALUE, FAULT))
    gradients = tuple(slot for slot in shared.results if slot.name not in (VALUE, FAULT))
    rows = _row_slots(as_given(shared, given), _names(gradients), plan.dtype)
    earlier = [name for stage in before for name in _names(stage.results) if name != FAULT]
    kept = [*earlier, *_names(rows)]

    reductions = _Reductions(shared.program, _names(gradients), _names(rows))
    if half == FORWARD:
        stage = shared._replace(program=_Saving(reductions), results=early + rows)
        return plan._replace(stages=(*before, stage), outputs=(VALUE, *kept)), given
    stage = shared._replace(
        program=_Restoring(reductions), operands=shared.operands + rows, results=gradients
    )
    outputs = tuple(name for name in plan.outputs if name != VALUE)
    given = {**given, **dict(zip(kept, saved, strict=True))}
    return plan._replace(stages=(stage, *after), outputs=outputs), given


def saved_slots(
    spec: Spec, request: Request, given: Mapping[str, ArrayInfo], default_float: str
) -> list[Slot]:
    """The arrays that the forward half of a request saves. Empty if the call cannot be cut."""
    try:
        half, _ = cut(FORWARD, spec.plan(request, given, default_float, False), given, ())
    except NotFusableError:
        return []
    slots = {slot.name: slot for stage in half.stages for slot in stage.results}
    return [slots[name] for name in half.outputs[1:]]


def _names(slots: Iterable[Slot]) -> tuple[str, ...]:
    return tuple(slot.name for slot in slots)


def _row_slots(stage: Stage, gradients: Request, dtype: str) -> tuple[Slot, ...]:
    """An array for each reduction that the gradients need."""
    if math.prod(stage.space[axis] for axis in stage.row_axes or ()) < _SHORTEST_ROW_WORTH_SAVING:
        return ()
    operands = tuple(slot for slot in stage.operands if slot.name != UPSTREAM)
    traced = trace(stage._replace(operands=operands), dtype).traced
    shape = tuple(stage.space[axis] for axis in stage.unit_axes)
    return tuple(
        Slot(f"_saved_{number}", shape, stage.unit_axes, node.dtype, Level.UNIT)
        for number, node in enumerate(_last_reductions(traced[name] for name in gradients))
    )


def _last_reductions(roots: Iterable[Node]) -> list[Node]:
    """The row reductions that the roots reach without going through another row reduction."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if not _reduces(node):
                pending += [node.detail.body] if node.op == "primitive" else node.args
    return sorted(filter(_reduces, seen), key=lambda node: node.order)


def _reduces(node: Node) -> bool:
    if node.op == "primitive":
        within = ancestry([node.detail.body], node.args)
        return node.level == Level.UNIT and any(x.op in ROW_REDUCTIONS for x in within)
    return node.op in ROW_REDUCTIONS


@dataclass(frozen=True)
class _Reductions:
    """The program that both halves come from, its gradients, and the names of what is saved."""

    program: Program
    gradients: Request
    names: tuple[str, ...]

    def among(self, results: Mapping[str, Symbol]) -> dict[Node, str]:
        nodes = _last_reductions(results[name].node for name in self.gradients)
        return dict(zip(nodes, self.names, strict=True)) if self.names else {}


@dataclass(frozen=True)
class _Saving:
    reductions: _Reductions

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        results = self.reductions.program(scope, operands)
        saved = self.reductions.among(results)
        return {**results, **{name: Symbol(scope.xp, node) for node, name in saved.items()}}


@dataclass(frozen=True)
class _Restoring:
    reductions: _Reductions

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        program, names = self.reductions.program, self.reductions.names
        if not names:
            return program(scope, operands)
        own = {name: x for name, x in operands.items() if name not in names}
        # The program first runs as in the forward half, with no upstream gradient, to find the
        # saved nodes. A graph merges equal nodes, so the second run uses those same nodes.
        saved = self.reductions.among(program(scope, {k: own[k] for k in own if k != UPSTREAM}))
        results = program(scope, own)
        copies = {node: operands[name].node for node, name in saved.items()}
        return {
            name: Symbol(scope.xp, copy_into(scope.xp.graph, results[name].node, copies, kept=()))
            for name in self.reductions.gradients
        }
