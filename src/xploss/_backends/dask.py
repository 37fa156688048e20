"""Dask arrays: each stage of the plan runs on each chunk, lazily, as a fused CPU kernel."""

import math
import operator
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import array_api_compat.dask.array
import dask.array as da
import numpy as np
from dask.base import is_dask_collection

from xploss._backends.formulas import run_stages
from xploss._backends.fused import SWITCHED_OFF, Call, describe
from xploss._backends.host import as_numpy
from xploss._backends.labelled import converted, has_dims
from xploss._backends.library import Library
from xploss._backends.numpy import ON_ONE_THREAD
from xploss._graph.nodes import NotFusableError
from xploss._kernels import switch
from xploss._kernels.executable import Unfused
from xploss._kernels.row_parts import LENGTH, passes_of, within
from xploss._plan import CLASSES, TOTAL_WEIGHT, VALUE, Operands, Request, Spec, gradient_of
from xploss._plan.programs import as_divisor
from xploss._plan.stage import SCALAR, ArrayInfo, Plan, Shape, Slot, Stage
from xploss.typing import Array

Chunks = tuple[Shape, ...]

xp = array_api_compat.dask.array


def run(loss: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    arrays, call = _prepare(loss._spec, request, operands)
    plan, pred = call.plan(), arrays[loss.inputs[0].name]
    if pred.size == 0:
        return tuple(da.zeros(slot.shape, dtype=slot.dtype) for slot in plan.stages[0].results)

    owners = {gradient_of(name): x for name, x in arrays.items()}
    divisor = None
    for step, chunks in _steps(call, pred):
        if request == (VALUE,) and TOTAL_WEIGHT in arrays and divisor is None:
            # Dividing last lets a chunk be released before the total weight is known.
            divisor, arrays[TOTAL_WEIGHT] = arrays[TOTAL_WEIGHT], 1.0
        arrays |= _map_step(step, chunks, arrays)
    if divisor is not None:
        return (arrays[VALUE] / as_divisor(np, divisor).astype(plan.dtype),)
    return tuple(
        arrays[name]
        if name in (VALUE, TOTAL_WEIGHT)
        else arrays[name].rechunk(da.asarray(owners.get(name, pred)).chunks)
        for name in request
    )


def explain(loss: Any, request: Request, operands: Operands) -> str:
    arrays, call = _prepare(loss._spec, request, operands)
    plan, pred = call.plan(), arrays[loss.inputs[0].name]
    compiled = _compile(plan, dict(call.given)) if call.fused else SWITCHED_OFF
    text = f"a lazy Dask graph, in which each chunk runs {describe(compiled, 'NumPy')}"
    steps = _steps(call, pred) if pred.size else []
    if any(step.piece is not None for step, _ in steps):
        return f"{text}. A row is larger than a chunk, so it is reduced in several passes"
    if steps and steps[-1][1] != _chunks_in(plan.stages[-1], pred):
        return f"{text}. The inputs are rechunked so that each row is whole"
    return text


def to_numpy(x: Array, label: str) -> None:
    """None, since a lazy parameter is not computed just to check its values.

    A bad value gives NaN when the loss runs.
    """
    _convert(x, label)


# Building the graph


class _Call(NamedTuple):
    """What a worker needs to make the same plan, since a plan does not pickle."""

    spec: Spec
    request: Request
    given: tuple[tuple[str, ArrayInfo], ...]
    fused: bool

    def plan(self) -> Plan:
        return self.spec.plan(self.request, dict(self.given), "float64", flag_faults=False)


def _prepare(spec: Spec, request: Request, operands: Operands) -> tuple[dict[str, Any], _Call]:
    if not spec.has_plan:
        raise TypeError(
            f"{spec.name} does not take a Dask array. Call its sum_and_weight on each chunk of "
            "rows, and add up the results."
        )
    # The lazy ones go first, so that a dataframe among them is refused and not computed.
    lazy = {
        k: x for k, x in spec.named(operands).items() if is_dask_collection(x) and not has_dims(x)
    }
    lazy = {name: _convert(x, f"{spec.name}: {name}") for name, x in lazy.items()}
    arrays = spec.named(converted(spec, spec.replacing(operands, lazy), _convert))
    given = tuple((name, _describe(x)) for name, x in arrays.items())
    return arrays, _Call(spec, request, given, switch.enabled)


def _convert(x: Any, label: str) -> Any:
    if not is_dask_collection(x):
        return as_numpy(x, label)
    if not isinstance(x, da.Array):
        raise TypeError(
            f"{label} is a lazy {type(x).__name__}, but must be an array. "
            "Convert a Dask Series or DataFrame with .to_dask_array(lengths=True)."
        )
    if math.isnan(x.size):
        raise ValueError(
            f"{label} has unknown chunk sizes, so its shape cannot be checked. Call its "
            ".compute_chunk_sizes(), or convert a dataframe with .to_dask_array(lengths=True)."
        )
    if not isinstance(x._meta, np.ndarray):
        kind = f"{type(x._meta).__module__}.{type(x._meta).__name__}"
        raise TypeError(f"{label} has chunks of type {kind}, but they must be NumPy arrays.")
    return x.astype(as_numpy(x._meta, label).dtype)


def _describe(x: Any) -> ArrayInfo:
    if type(x) is float:
        return ArrayInfo((), SCALAR)
    return ArrayInfo.contiguous(x.shape, str(x.dtype), x.dtype.itemsize)


def _chunks_in(stage: Stage, pred: Any) -> Chunks:
    """The prediction's chunks in a stage's space, less the empty ones."""
    return tuple(
        (1,) if size == 1 else tuple(filter(None, chunks))
        for size, chunks in zip(stage.space, pred.chunks, strict=True)
    )


def _steps(call: _Call, pred: Any) -> list[tuple["_Step", Chunks]]:
    """Each step that is mapped over the chunks, with the chunks of its space."""
    plan, steps = call.plan(), []
    largest = math.prod(pred.chunksize)
    for index, stage in enumerate(plan.stages):
        chunks, rows = _chunks_in(stage, pred), stage.row_axes or ()
        classes = [slot.axes[0] for slot in stage.operands if slot.name == CLASSES]
        whole = {*rows, *classes}
        if all(len(chunks[axis]) == 1 for axis in whole):
            steps.append((_Step(call, index), chunks))
            continue
        long_rows = math.prod(stage.space[axis] for axis in rows) > largest
        if call.fused and long_rows and not classes and (passes := passes_of(stage, plan.dtype)):
            steps += [
                (_Step(call, index, piece), _chunks_in(part, pred))
                for piece, (part, _) in enumerate(passes)
            ]
            continue
        wanted = tuple(-1 if axis in whole else "auto" for axis in range(pred.ndim))
        chunks = da.core.normalize_chunks(wanted, stage.space, limit=largest, dtype=np.dtype("u1"))
        steps.append((_Step(call, index), chunks))
    return steps


def _map_step(step: "_Step", chunks: Chunks, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The results of one step, by name."""
    _, stage, reductions = step.resolve()
    every_axis, token = tuple(range(len(chunks))), uuid.uuid4().hex
    slots = [slot for slot in stage.operands if slot.name in arrays]
    numbers = {slot.name: x for slot in slots if type(x := arrays[slot.name]) is float}
    slots = [slot for slot in slots if slot.name not in numbers]

    # The frame takes no memory. It tells each task the shape of its chunk, even where every operand
    # is broadcast.
    frame = da.empty(stage.space, chunks=chunks, dtype=bool, name=f"xploss_frame-{token}")
    arguments = [frame, every_axis]
    for slot in slots:
        x, sizes = arrays[slot.name], zip(slot.axes, slot.shape, strict=True)
        own = tuple((n,) if n == 1 or axis >= len(chunks) else chunks[axis] for axis, n in sizes)
        x = x.rechunk(own) if isinstance(x, da.Array) else da.from_array(x, own, name=False)
        arguments += [x, slot.axes]
    blocks = da.blockwise(
        partial(_run_chunk, step, numbers, [slot.name for slot in slots]),
        every_axis,
        *arguments,
        name=f"{step.call.spec.name}-{token}",
        meta=np.empty((0,) * len(chunks), object),
        align_arrays=False,
        concatenate=True,  # along the axes of an operand's own row
    )

    results = {}
    for index, slot in enumerate(stage.results):
        # Along the other axes, each chunk has given one partial result.
        others = tuple(axis for axis in every_axis if axis not in _spanned(slot))
        parts = blocks.map_blocks(
            operator.itemgetter(index),
            chunks=[(1,) * len(c) if axis in others else c for axis, c in enumerate(chunks)],
            meta=np.empty((0,) * len(chunks), slot.dtype),
            name=f"{slot.name.strip('_')}-{token}",
        )
        results[slot.name] = _combine(parts, others, reductions.get(slot.name, "sum"), slot)
    return results


def _spanned(slot: Slot) -> Shape:
    return tuple(axis for axis, size in zip(slot.axes, slot.shape, strict=True) if size != 1)


def _combine(parts: Any, axes: Shape, reduction: str, slot: Slot) -> Any:
    if any(parts.shape[axis] > 1 for axis in axes):
        wide = parts.astype(np.promote_types(parts.dtype, float)) if reduction == "sum" else parts
        parts = getattr(wide, reduction)(axis=axes, keepdims=True).astype(parts.dtype)
    return parts[tuple(slice(None) if axis in slot.axes else 0 for axis in range(parts.ndim))]


# On a worker


class _Step(NamedTuple):
    """One stage of a call's plan, or one of the passes that it was cut into."""

    call: _Call
    stage: int
    piece: int | None = None

    def resolve(self) -> tuple[Plan, Stage, dict[str, str]]:
        plan = self.call.plan()
        stage = plan.stages[self.stage]
        if self.piece is None:
            return plan, stage, {}
        length = float(math.prod(stage.space[axis] for axis in stage.row_axes or ()))
        plan = plan._replace(constants={**plan.constants, LENGTH: length})
        return plan, *passes_of(stage, plan.dtype)[self.piece]


def _run_chunk(
    step: _Step, numbers: Mapping[str, float], names: list[str], frame: np.ndarray, *chunks: Any
) -> list[np.ndarray]:
    """A step's results for one chunk, each with all the axes of the space."""
    plan, stage, _ = step.resolve()

    stage = within(stage, frame.shape)
    results, constants = stage.results, {**plan.constants, **numbers}
    plan = plan._replace(
        stages=(stage,), constants=constants, outputs=tuple(x.name for x in results)
    )
    arrays = {name: as_numpy(x, name) for name, x in zip(names, chunks, strict=True)}
    given = {name: ArrayInfo(x.shape, str(x.dtype), x.strides) for name, x in arrays.items()}
    compiled = _compile(plan, given) if step.call.fused else SWITCHED_OFF
    if isinstance(compiled, Unfused):
        with np.errstate(all="ignore"):  # from the unused branch of a `where`, or a masked unit
            outputs = list(map(run_stages(plan, arrays, Library()).__getitem__, plan.outputs))
    else:
        outputs = list(compiled.run([x.ctypes.data for x in arrays.values()]) or ())
    return [
        np.expand_dims(x, [axis for axis in range(frame.ndim) if axis not in slot.axes])
        for slot, x in zip(results, outputs, strict=True)
    ]


def _compile(plan: Plan, given: Mapping[str, ArrayInfo]) -> Call | Unfused:
    memory = ON_ONE_THREAD  # Dask already runs the chunks on its own threads
    try:
        return Call(memory.device.arrange(plan, given)(), memory)
    except NotFusableError as error:
        return Unfused(str(error))
