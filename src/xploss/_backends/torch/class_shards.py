"""Losses of rows whose classes are shared among ranks, which exchange a few numbers for each row.

An operand with the shape of this rank's prediction holds this rank's classes. Any other is whole.
As under a trace, a value outside its domain gives NaN.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from xploss._backends.formulas import run_stages
from xploss._backends.fused import Call, Memory
from xploss._backends.library import Arrays, Library, dtype_name
from xploss._backends.torch import execution
from xploss._backends.torch.collectives import padded, shared, summed
from xploss._backends.torch.memory import holds_data
from xploss._cache import cached
from xploss._graph.nodes import NotFusableError
from xploss._kernels import switch
from xploss._kernels.executable import Unfused
from xploss._kernels.row_parts import LENGTH, passes_of, within
from xploss._plan import (
    CLASSES,
    SCALAR,
    ArrayInfo,
    Operands,
    Plan,
    Request,
    Spec,
    Stage,
    described,
    operand_of,
)
from xploss.typing import Array

_IDENTITIES = {"sum": 0.0, "max": -math.inf, "any": 0.0}


class ClassShard(NamedTuple):
    """The classes of one rank: those from `start`, of `total`, along an axis of the prediction."""

    group: Any
    axis: int
    start: int
    total: int

    @staticmethod
    def of(x: Any, dimension: int, axis: int) -> "ClassShard":
        """That of a DTensor which this dimension of its mesh cuts, as `torch.chunk` would."""
        mesh, total = x.device_mesh, x.shape[x.placements[dimension].dim]
        start = mesh.get_local_rank(dimension) * -(-total // mesh.size(dimension))
        return ClassShard(mesh.get_group(dimension), axis, min(start, total), total)


@cached(3000)
def over_ranks(spec: Spec, shard: ClassShard) -> Spec:
    """The spec that gives the outputs for all classes, from this rank's."""
    name = f"{shard.group.group_name}_{shard.axis}_{shard.start}_{shard.total}"
    found = spec.variant(_OfRows if spec.has_plan else _OfProducts, name)
    found.whole, found.shard = spec, shard
    return found


class _OfProducts(Spec):
    """For a loop over blocks. The gradient for a factor without classes is this rank's part."""

    whole: Spec
    shard: ClassShard

    def run(
        self, library: Library, request: Request, operands: Operands, flag_faults: bool = False
    ) -> tuple[Array, ...]:
        wrap = partial(over_ranks, shard=self.shard)
        library = replace(library, class_range=self.shard[2:], over_classes=wrap)
        return self.whole.run(library, request, operands, flag_faults)


class _OfRows(Spec):
    has_plan = False
    whole: Spec
    shard: ClassShard

    def plan(self, *_: Any, **__: Any) -> NoReturn:
        raise NotFusableError("its classes are shared among ranks")

    def run(
        self, library: Library, request: Request, operands: Operands, flag_faults: bool = False
    ) -> tuple[Array, ...]:
        (_, axis, _, total), arrays, pred = self.shard, self.named(operands), operands[0]
        local = {name for name, x in arrays.items() if getattr(x, "shape", None) == pred.shape}
        space = (*pred.shape[:axis], total, *pred.shape[axis + 1 :])
        given = {name: described(x, dtype_name) for name, x in arrays.items()}
        given |= {name: given[name]._replace(shape=space) for name in local}
        steps = _steps(self.whole, request, tuple(given.items()), axis, library.default_float)
        tensors = [x for x in operands if isinstance(x, Tensor)]
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if steps is None or is_recorded or not all(map(holds_data, tensors)):
            return self._on_whole_rows(library, request, arrays, local)

        plan = steps[0].plan
        if CLASSES in plan.positions:
            arrays[CLASSES] = torch.arange(total, dtype=torch.int32, device=pred.device)
        for step in steps:
            arrays |= _run_step(step, self.shard, arrays, local, pred)
        return tuple(self._as_given(name, arrays[name], plan, local) for name in request)

    def _as_given(self, output: str, x: Tensor, plan: Plan, local: set[str]) -> Tensor:
        """A gradient has this rank's classes only if its operand has."""
        group, axis, start, total = self.shard
        slots = {slot.name: slot for stage in plan.stages for slot in stage.results}
        index = _index_of(slots[output], axis)
        owner = operand_of(output)
        if index is None or owner in local or owner not in self.operand_names:
            return x
        return summed(padded(x, index, start, total), group)

    def _on_whole_rows(
        self, library: Library, request: Request, arrays: Arrays, local: set[str]
    ) -> tuple[Array, ...]:
        """For a loss that sorts, and for derivatives that autograd takes of the formulas."""
        (group, axis, start, total), pred = self.shard, arrays[self.input_names[0]]
        joined = {name: summed(padded(arrays[name], axis, start, total), group) for name in local}
        found = library.evaluate(self.whole, request, self.ordered(arrays | joined))
        whole = {*self.operand_names} - local
        return tuple(
            shared(x, group).narrow(axis, start, pred.shape[axis])
            if x.ndim == pred.ndim and operand_of(output) not in whole
            else x
            for output, x in zip(request, found, strict=True)
        )


class _Step:
    """A stage, or one of its passes, and how the ranks merge each result that lacks the classes."""

    def __init__(self, plan: Plan, stage: Stage, reductions: Mapping[str, str]) -> None:
        self.plan, self.stage, self.reductions = plan, stage, reductions


@cached(20_000)
def _steps(
    spec: Spec, request: Request, given: Any, axis: int, default_float: str
) -> list[_Step] | None:
    """None if a row cannot be cut."""
    plan, steps = spec.plan(request, dict(given), default_float, False), []
    for stage in plan.stages:
        if stage.space[axis] == 1 or axis not in (stage.row_axes or ()):
            steps.append(_Step(plan, stage, {}))
        elif 0 not in stage.space and (passes := passes_of(stage, plan.dtype)):
            length = float(math.prod(stage.space[axis] for axis in stage.row_axes or ()))
            own = plan._replace(constants={**plan.constants, LENGTH: length})
            steps += [_Step(own, *each) for each in passes]
        else:
            return None
    return steps


def _index_of(slot: Any, axis: int) -> int | None:
    """The position of the classes among an array's axes, if it varies along them."""
    is_spanned = axis in slot.axes and slot.shape[slot.axes.index(axis)] != 1
    return slot.axes.index(axis) if is_spanned else None


def _run_step(
    step: _Step, shard: ClassShard, arrays: Arrays, local: set[str], pred: Tensor
) -> Arrays:
    """The step's results. The names of those that hold this rank's classes join `local`."""
    count, is_cut = pred.shape[shard.axis], step.stage.space[shard.axis] != 1
    given = {}
    for slot in step.stage.operands:
        if slot.name not in step.plan.constants:
            x, index = arrays[slot.name], _index_of(slot, shard.axis)
            is_whole = index is not None and slot.name not in local
            given[slot.name] = x.narrow(index, shard.start, count) if is_whole else x
    results = dict(_compute(step, shard.axis, count if is_cut else 1, given, pred))
    local |= {x.name for x in step.stage.results if _index_of(x, shard.axis) is not None}

    merged: dict[tuple[bool, torch.dtype], list[str]] = {}
    for name in (name for name in results if is_cut and name not in local):
        is_sum = step.reductions.get(name, "sum") == "sum"
        merged.setdefault((is_sum, results[name].dtype), []).append(name)
    for (is_sum, dtype), names in merged.items():
        flat = torch.cat([results[name].flatten() for name in names])
        flat = flat.view(torch.uint8) if dtype == torch.bool else flat
        dist.all_reduce(flat, dist.ReduceOp.SUM if is_sum else dist.ReduceOp.MAX, shard.group)
        parts = flat.view(dtype).split([results[name].numel() for name in names])
        results |= {name: x.view(results[name].shape) for name, x in zip(names, parts, strict=True)}
    return results


def _compute(
    step: _Step, axis: int, count: int, given: Arrays, pred: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """The results of a step for this rank's `count` classes."""
    plan = _local_plan(step, axis, count)
    if not count:
        for slot in plan.stages[0].results:
            fill = _IDENTITIES[step.reductions.get(slot.name, "sum")]
            yield slot.name, pred.new_full(slot.shape, fill, dtype=getattr(torch, slot.dtype))
        return
    memory, results = execution.memory_for(pred), None
    if switch.enabled and not isinstance(memory, Unfused):
        found = [(SCALAR, x) if type(x) is float else memory.locate(x) for x in given.values()]
        located = [x for x in found if x is not None]
        layouts = tuple((name, x[0]) for name, x in zip(given, located, strict=False))
        if len(located) == len(found) and (call := _compile(step, axis, count, memory, layouts)):
            results = call.run([x[1] for x in located], checked=False)
    if results is None:
        library = execution.library_for((pred,), raises=False)
        results = tuple(map(run_stages(plan, given, library).__getitem__, plan.outputs))
    yield from zip(plan.outputs, results, strict=True)


@cached(2000)
def _local_plan(step: _Step, axis: int, count: int) -> Plan:
    stage = within(step.stage, (*step.stage.space[:axis], count, *step.stage.space[axis + 1 :]))
    outputs = tuple(slot.name for slot in stage.results)
    return step.plan._replace(stages=(stage,), positions=(), outputs=outputs)


@cached(4000)
def _compile(step: _Step, axis: int, count: int, memory: Memory, layouts: Any) -> Call | None:
    given = {name: ArrayInfo((), x) if x is SCALAR else memory.describe(x) for name, x in layouts}
    try:
        return Call(memory.device.arrange(_local_plan(step, axis, count), given)(), memory)
    except NotFusableError:
        return None
