"""Turns a request and the shapes of its arrays into the stages that compute it."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from xploss._graph.nodes import Level
from xploss._plan.batch import CLASS_COUNT, Traits
from xploss._plan.declarations import Span
from xploss._plan.layout import Layout, is_floating
from xploss._plan.parts import ComputeParts, Parts, cut
from xploss._plan.programs import (
    IN_FULL,
    REPEATS,
    Evaluate,
    SumRows,
    TotalSampleWeight,
    TotalWeight,
    Zeros,
)
from xploss._plan.request import (
    CLASSES,
    FRAMES,
    HESSIAN,
    HVP,
    MASK,
    TOTAL_WEIGHT,
    UPSTREAM,
    VALUE,
    VECTOR,
    WEIGHT,
    Request,
    gradient_of,
    operand_of,
)
from xploss._plan.stage import FAULT, SCALAR, ArrayInfo, Plan, Program, Shape, Slot, Stage

# How far above 1 rounding can leave a probability. Wider types are often converted from float32.
_ROUNDING = {"float16": 2.0**-9, "bfloat16": 2.0**-6}
_FLOAT32_ROUNDING = 2.0**-20
_INT32_LIMIT = 2**31


def working_dtype(dtype: str, default_float: str) -> str:
    if dtype == SCALAR or not is_floating(dtype):
        return default_float
    return dtype if dtype in ("float64", "float96", "float128") else "float32"


class Planner:
    """Checks the arrays of one call, and then plans its stages."""

    def __init__(
        self, loss: Any, given: Mapping[str, ArrayInfo], default_float: str, flag_faults: bool
    ) -> None:
        self.loss = loss
        self.given = given
        self.flag_faults = flag_faults
        self.layout = layout = Layout(loss, given)
        self.first = loss.inputs[0].name
        self.dtype = working_dtype(given[self.first].dtype, default_float)
        self.integers = [item.name for item in loss.inputs if item.integer]
        self.constants: dict[str, float] = {}
        self.stages: list[Stage] = []
        # Where a sample is one unit, the batchmean is the mean.
        self.counts_samples = loss.reduction == "batchmean" and len(layout.unit_axes) > 1

        # The shape, axes and dtype of whatever a stage may read.
        self.arrays = {
            name: (given[name].shape, axes, self._read_as(name))
            for name, axes in layout.axes.items()
        }
        if layout.labels:
            count = layout.space[layout.class_axis]
            labels = count + 1 if any(item.ordered for item in loss.inputs) else count
            self.add_constant(CLASS_COUNT, labels, self._read_as(layout.labels))
            narrow = isinstance(count, Integral) and count < _INT32_LIMIT
            self.arrays[CLASSES] = ((count,), (layout.class_axis,), "int32" if narrow else "int64")
        elif CLASSES in loss._extra_arguments:
            axes = layout.named_axes["class_axis"]
            self.arrays[CLASSES] = (layout.shape_of(axes), axes, "int32")
        elif layout.row_axes and any(item.components for item in loss.inputs):
            self.arrays[CLASSES] = (layout.shape_of(layout.row_axes), layout.row_axes, "int32")
        elif layout.row_axes and FRAMES in loss._extra_arguments:
            self.arrays[FRAMES] = layout.shape_of(layout.row_axes[:1]), layout.own_axes(1), "int32"

        parameters = tuple(name for name in loss._spec.parameters if name in given)
        counted = loss._spec.hooks.counted(layout.labels is not None, parameters)
        self.traits = Traits(
            spec=loss._spec,
            labels=layout.labels,
            ignoring=layout.ignoring,
            within_units=frozenset(name for name in layout.axes if layout.within_units(name)),
            unchecked=tuple(name for name in parameters if given[name].dtype != SCALAR),
            rounding=tuple(
                (item.name, _ROUNDING.get(given[item.name].dtype, _FLOAT32_ROUNDING))
                for item in loss.inputs
                if item.name in given
            ),
            counted=None if self.counts_samples else counted,
        )

    def plan(self, request: Request) -> Plan:
        for output in request:
            self._check_available(output)
        layout = self.layout
        results = {output: self._result(output) for output in request}
        if 0 in layout.space:
            self.add_stage(Zeros(request, self.first), layout.row_axes, [self.first], results)
        elif request == (TOTAL_WEIGHT,):
            self._plan_total_weight(always=True)
        else:
            if self.loss.reduction in ("mean", "batchmean"):
                self._plan_total_weight(always=False)
            self._plan_evaluation(results)
        positions = tuple(name for name in (CLASSES, FRAMES) if name in self.arrays)
        return Plan(tuple(self.stages), self.constants, positions, request, self.dtype)

    def add_constant(self, name: str, value: float, dtype: str) -> None:
        self.constants[name] = value
        self.arrays[name] = ((), (), dtype)

    def add_stage(
        self,
        program: Program,
        row_axes: Shape | None,
        operands: Iterable[str],
        results: Mapping[str, tuple[Shape, Shape, str]],
        space: Shape | None = None,
    ) -> None:
        def slot(name: str, shape: Shape, axes: Shape, dtype: str, scalar: Level) -> Slot:
            varying = self.layout.varying_axes(name) if name in self.layout.axes else axes
            in_row = any(a in (row_axes or ()) or a >= len(self.layout.space) for a in varying)
            level = Level.ELEMENT if in_row else Level.UNIT if axes else scalar
            return Slot(name, shape, axes, dtype, level)

        def read(name: str) -> Slot:
            # A label or a weight without a batch axis still belongs to a row.
            of_units = name in (*self.loss._spec.input_names, WEIGHT, MASK)
            return slot(name, *self.arrays[name], Level.UNIT if of_units else Level.UNIFORM)

        def write(name: str) -> Slot:
            reduced = name == VALUE and self.loss.reduction != "none"
            scalar = Level.FINAL if reduced or name in (TOTAL_WEIGHT, FAULT) else Level.UNIT
            return slot(name, *results[name], scalar)

        space = self.layout.space if space is None else space
        slots = tuple(map(read, operands)), tuple(map(write, results))
        self.stages.append(Stage(program, space, row_axes, *slots))
        self.arrays.update(results)

    def _read_as(self, name: str) -> str:
        stored = self.given[name].dtype
        # Labels and integers may come as floats, as they do when NaN marks the missing ones.
        if name == self.layout.labels or name in self.integers:
            return self.dtype if stored == SCALAR else stored if is_floating(stored) else "int64"
        if any(item.ordinal and item.name == name for item in self.loss.inputs):
            return "int64" if "int" in stored else working_dtype(stored, self.dtype)
        return "bool" if name == MASK and stored == "bool" else self.dtype

    def _input_of(self, output: str) -> str | None:
        """The input or parameter whose shape a derivative has."""
        owners = {gradient_of(name): name for name in self.loss._spec.variables}
        return {HESSIAN: self.first, HVP: self.first, **owners}.get(output)

    def _check_available(self, output: str) -> None:
        if output == TOTAL_WEIGHT:
            return
        name, owner = type(self.loss).__name__, self._input_of(output)
        if output != VALUE and owner is None:
            raise ValueError(
                f"{name}: wrt is {operand_of(output)!r}, but must be among "
                f"the inputs and parameters {self.loss._spec.variables}."
            )
        if owner is not None and owner not in self.given:
            raise ValueError(f"{name}: {owner} is switched off, so it has no gradient.")
        if owner is not None and owner == self.layout.labels:
            raise ValueError(f"{name}: {owner} holds class labels, which have no gradient.")
        if owner in self.integers:
            raise ValueError(f"{name}: {owner} holds integers, which have no gradient.")
        if output == HVP and VECTOR not in self.given:
            raise TypeError(f"{name}: vector is None, but must be an array.")

    def _result(self, output: str) -> tuple[Shape, Shape, str]:
        if (owner := self._input_of(output)) is not None:
            shape, stored, _ = self.given[owner]
            return shape, self.layout.axes[owner], stored if "float" in stored else self.dtype
        axes = self.layout.unit_axes if output == VALUE and self.loss.reduction == "none" else ()
        return self.layout.shape_of(axes), axes, self.dtype

    def _plan_total_weight(self, *, always: bool) -> None:
        """Plans the mean's denominator, as a stage over only the axes along which it varies.

        If it depends on no array it is a constant instead, unless `always` asks for a stage.
        """
        layout = self.layout
        names = [name for name in (WEIGHT, MASK) if name in self.given]
        if (counted := self.traits.counted) is not None:
            names += [
                x.name for x in self.loss.inputs[1:] if not x.predicted and x.name in self.given
            ]
            names += [name for name in self.loss._spec.parameters if name in counted]
            names += [CLASSES] * (CLASSES in self.arrays)
        elif layout.ignoring:
            names.append(layout.ignoring)
        if layout.labels in names:
            names.append(CLASS_COUNT)

        program: Program = TotalWeight(self.traits)
        summed, row_axes = layout.unit_axes, layout.row_axes
        if self.counts_samples:
            summed = layout.unit_axes[:1]
            row_axes = tuple(axis for axis in range(len(layout.space)) if axis not in summed)
            weighs = WEIGHT in self.given and layout.is_per_sample(WEIGHT)
            program = TotalSampleWeight(self.traits, weighs)

        varying = {axis for name in names for axis in self.arrays[name][1]}
        space = tuple(size if axis in varying else 1 for axis, size in enumerate(layout.space))
        repeats = math.prod(layout.space[axis] for axis in summed if axis not in varying)
        if names or always or counted is not None:
            self.add_constant(REPEATS, repeats, self.dtype)
            results = {TOTAL_WEIGHT: self._result(TOTAL_WEIGHT)}
            self.add_stage(program, row_axes, [*names, REPEATS], results, space)
            # A float64 weight is read as float64, since it may underflow in the working dtype.
            if WEIGHT in names and self.given[WEIGHT].dtype == "float64":
                stage = self.stages.pop()
                weight, *others = stage.operands
                wide = weight._replace(dtype="float64")
                self.stages.append(stage._replace(operands=(wide, *others)))
        else:
            self.add_constant(TOTAL_WEIGHT, repeats, self.dtype)

    def _plan_parts(self, request: Request) -> Parts:
        """The stages for the reductions over named axes."""
        layout, spec = self.layout, self.loss._spec
        parameters = tuple(name for name in spec.parameters if name in self.given)
        parts = cut(spec, tuple({VALUE: None, **dict.fromkeys(request)}), parameters, self.dtype)
        whole = [name for name in self.arrays if name not in (REPEATS, TOTAL_WEIGHT, UPSTREAM)]
        of_units = [name for name in whole if name in layout.axes and not layout.within_units(name)]
        # Labels are left out, since they stand for a target that spans the classes.
        of_units = [name for name in of_units if name != layout.labels]

        def axes_of(names: Iterable[str], others: Shape = ()) -> Shape:
            return tuple(sorted(sum((layout.named_axes[name] for name in names), others)))

        for name, names in parts.sizes.items():
            self.add_constant(name, math.prod(layout.shape_of(axes_of(names))), self.dtype)
        for step, nodes in parts.steps.items():
            spanned = axes_of(step.spans, layout.unit_axes)
            space = tuple(n if axis in spanned else 1 for axis, n in enumerate(layout.space))
            axes = spanned if step.sorts else axes_of(step.spans - step.reduces, layout.unit_axes)
            results = {x: (layout.shape_of(axes), axes, nodes[x].dtype) for x in parts.writes(step)}
            given = whole if len(step.spans) == len(layout.named_axes) else of_units
            program, operands = ComputeParts(self.traits, parts, step), [*given, *parts.reads(step)]
            self.add_stage(program, axes_of(step.reduces), operands, results, space)
        written = {name for step in parts.steps for name in parts.writes(step)}
        for name in written.difference(parts.reads()):
            del self.arrays[name]
        return parts

    def _plan_evaluation(self, results: dict[str, tuple[Shape, Shape, str]]) -> None:
        layout, loss = self.layout, self.loss
        # A pointwise formula needs rows only to report a sum for each sample.
        sums_rows = (
            VALUE in results
            and loss.reduction == "none"
            and bool(layout.row_axes)
            and not loss._has_rows
        )
        row_axes = layout.row_axes if loss._has_rows or sums_rows else None
        parts = self._plan_parts(tuple(results)) if len(layout.named_axes) > 1 else None

        def evaluate(results: Mapping[str, tuple[Shape, Shape, str]]) -> None:
            program = Evaluate(self.traits, tuple(results), self.flag_faults, sums_rows, parts)
            operands = [name for name in self.arrays if name != REPEATS and name != FAULT]
            fault = {FAULT: ((), (), "bool")} if self.flag_faults else {}
            self.add_stage(program, row_axes, operands, {**results, **fault})

        # The gradient for an operand of the mean's denominator needs the value first.
        counted = map(gradient_of, self.traits.counted or ())
        if TOTAL_WEIGHT in self.arrays and not results.keys().isdisjoint(counted):
            evaluate({VALUE: results.pop(VALUE, self._result(VALUE))})

        # The gradient of an operand that was broadcast is computed in full, and then summed.
        broadcast, spec = {}, loss._spec
        for name in spec.variables:
            axes = layout.unit_axes if spec.spans[name] == Span.UNITS else layout.axes[self.first]
            output = gradient_of(name)
            if output in results and self.given[name].shape != layout.shape_of(axes):
                broadcast[output] = results.pop(output)
                results[output + IN_FULL] = layout.shape_of(axes), axes, self.dtype
        evaluate(results)
        for output, (shape, axes, dtype) in broadcast.items():
            self._plan_sum(Slot(output, shape, axes, dtype, Level.UNIT))

    def _plan_sum(self, result: Slot) -> None:
        name = result.name + IN_FULL
        full = Slot(name, *self.arrays[name], Level.ELEMENT)
        kept = {axis for axis, size in zip(result.axes, result.shape, strict=True) if size != 1}
        space = tuple(n if axis in full.axes else 1 for axis, n in enumerate(self.layout.space))
        row_axes = tuple(axis for axis in range(len(space)) if axis not in kept)
        self.stages.append(Stage(SumRows(result.name), space, row_axes, (full,), (result,)))
