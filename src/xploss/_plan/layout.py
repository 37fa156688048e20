"""Checks the shapes and dtypes of a call, and places each array along the prediction's axes."""

import math
from collections.abc import Mapping
from typing import Any

from xploss._plan.declarations import Input, Parameter
from xploss._plan.request import UPSTREAM
from xploss._plan.stage import SCALAR, ArrayInfo, Shape

WEIGHT = "sample_weight"
MASK = "where"
VECTOR = "vector"
FRAMES = "_frames"


def is_floating(dtype: str) -> bool:
    return "float" in dtype or dtype == SCALAR


def frame_of(loss: Any, name: str, rank: int, *, whole: bool) -> Shape:
    """The axes of the prediction that an operand spans, unless it is to span the `whole` of it."""
    every_axis, rows = tuple(range(rank)), loss._row_axes(rank) or ()
    units = tuple(axis for axis in every_axis if axis not in rows)
    classes = loss._axes_by_name(rank).get("class_axis", ()) if loss.named_axes else ()
    if whole or name == VECTOR:
        return every_axis
    if name in (WEIGHT, MASK):
        return every_axis if loss.weights_inside else units
    if name in loss._spec.parameters:
        if loss._spec.parameters[name].per_class:
            return classes or rows or every_axis[-1:]
        return units if loss._has_rows else every_axis
    (declared,) = (item for item in loss.inputs if item.name == name)
    axes = units if declared.per_row else every_axis
    if not declared.classes:
        return axes
    if classes:
        return tuple(axis for axis in axes if axis not in classes)
    return units if loss._takes_class_target or declared.ordered else axes[:-1]


class Layout:
    """Where each given array lies in the space of the prediction.

    Attributes:
        axes: For each array, the axis of the prediction that each of its own runs along.
            An axis that the prediction lacks has a higher number than any of those.
        named_axes: The axes within a unit, by the option that names them.
        labels: The input that was given as integer labels, if any.
        class_axis: The axis that those labels index.
    """

    def __init__(self, loss: Any, given: Mapping[str, ArrayInfo]) -> None:
        self._loss = loss
        self._given = given
        self._first = loss.inputs[0].name
        for declared in loss.inputs:
            if declared.name not in given:
                raise self._error(f"{declared.name} is None, but must be an array.", TypeError)
        for name, array in given.items():
            if array.dtype.startswith("complex"):
                raise self._error(
                    f"{name} is complex ({array.dtype}), but must be real.", TypeError
                )

        self.space = given[self._first].shape
        self._rank = len(self.space)
        if problem := loss._misfit({name: array.shape for name, array in given.items()}):
            raise self._error(problem)
        self._all_axes = tuple(range(len(self.space)))
        self.row_axes: Shape | None = loss._row_axes(len(self.space))
        self.unit_axes = tuple(a for a in self._all_axes if a not in (self.row_axes or ()))
        self.named_axes: Mapping[str, Shape] = (
            loss._axes_by_name(len(self.space)) if loss.named_axes else {}
        )
        self.labels: str | None = None
        self.class_axis = 0
        if 0 in self.shape_of(self.row_axes or ()) and not loss._masks_elements:
            raise self._error(f"{self._first} has shape {self.space}, so its rows are empty.")

        self.axes = {declared.name: self._place_input(declared) for declared in loss.inputs}
        for name, parameter in loss._spec.parameters.items():
            if name in given:
                self.axes[name] = self._place_parameter(name, parameter)
        for name in (WEIGHT, MASK):
            if name in given:
                self.axes[name] = self._place_weight(name)
        if VECTOR in given:
            self.axes[VECTOR] = self._place_input(Input(VECTOR))
        if UPSTREAM in given:
            self.axes[UPSTREAM] = self.unit_axes if given[UPSTREAM].shape else ()

    def own_axes(self, count: int) -> Shape:
        """New axes, for a row that is not the prediction's."""
        self._rank += count
        return tuple(range(self._rank - count, self._rank))

    def shape_of(self, axes: Shape) -> Shape:
        return tuple(self.space[axis] for axis in axes)

    def varying_axes(self, name: str) -> Shape:
        """The axes of an array, less those along which a weight or a mask is broadcast."""
        pairs = zip(self.axes[name], self._given[name].shape, strict=True)
        return tuple(a for a, size in pairs if name not in (WEIGHT, MASK) or size == self.space[a])

    def within_units(self, name: str) -> bool:
        """Whether an array varies inside a unit."""
        return any(axis not in self.unit_axes for axis in self.varying_axes(name))

    def is_per_sample(self, name: str) -> bool:
        """Whether an array has one number for each sample, which may be the same for all."""
        pairs = zip(self.axes[name], self._given[name].shape, strict=True)
        return all(size == 1 for axis, size in pairs if axis != self.unit_axes[0])

    def _error(self, problem: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"{type(self._loss).__name__}: {problem}")

    def _fits(self, shape: Shape, axes: Shape) -> bool:
        return len(shape) == len(axes) and all(
            size == self.space[axis] or size == 1 for size, axis in zip(shape, axes, strict=True)
        )

    def _place_input(self, declared: Input) -> Shape:
        name = declared.name
        shape = self._given[name].shape
        axes = self.unit_axes if declared.per_row else self._all_axes
        if declared.integer and is_floating(self._given[name].dtype) and 0 not in shape:
            raise self._error(
                f"{name} holds floats, but must hold integers (of 32 bits, in JAX without x64).",
                TypeError,
            )
        if self._loss._has_frames and name not in (self._first, VECTOR):
            return self.unit_axes + self.own_axes(len(shape) - len(self.unit_axes))
        if declared.components and self.shape_of(self.row_axes or ()) != (
            len(declared.components),
        ):
            raise self._error(
                f"{self._first} has shape {self.space}, but each of its rows must hold "
                f"{len(declared.components)} numbers: {', '.join(declared.components)}."
            )
        if shape == self.shape_of(axes):
            ignored = self._loss.ignore_index
            if declared.classes and ignored is not None and ignored >= 0:
                raise self._error(
                    f"ignore_index={ignored} needs integer labels, but {name} is dense."
                )
            if self._loss.binary_form and name not in (self._first, VECTOR):
                self._refuse_one_class()
            return axes
        if declared.classes and axes:
            return self._place_labels(name, axes)
        broadcasts = declared.broadcasts
        if isinstance(broadcasts, str):
            broadcasts = bool(self._given[broadcasts].shape)
        if broadcasts and self._fits(shape, axes[: len(shape)]):
            return axes[: len(shape)]

        first, space = self._first, self.space
        if declared.per_row:
            need = f"It needs one value per row, in shape {self.shape_of(axes)}."
        elif broadcasts:
            need = f"Its axes must match the leading axes of {first}, or have length 1."
        elif (*shape, 1) == space:
            need = f"They must match; use {_with_axis(name, space)} or {_less_axis(first, space)}."
        elif (*space, 1) == shape:
            need = f"They must match; use {_less_axis(name, shape)} or {_with_axis(first, shape)}."
        else:
            need = "They must match; reshape or broadcast one of them."
        raise self._error(f"{first} has shape {space} but {name} has shape {shape}. {need}")

    @property
    def _class_option(self) -> str:
        return "class_axis" if "class_axis" in self.named_axes else "axis"

    def _refuse_one_class(self) -> None:
        axes = self.named_axes.get("class_axis") or self.row_axes or ()
        if self.shape_of(axes) == (1,) and math.prod(self.space) > 1:
            axis = getattr(self._loss, self._class_option)
            raise self._error(
                f"{self._first} has shape {self.space}, with one class on axis {axis}, "
                f"so the loss would not depend on it. For one score per sample, use "
                f"{self._loss.binary_form}."
            )

    def _place_labels(self, name: str, dense_axes: Shape) -> Shape:
        array = self._given[name]
        ordered = any(item.ordered for item in self._loss.inputs)
        rows = self.row_axes if self._loss._takes_class_target or ordered else None
        self.class_axis = (rows or self.named_axes.get("class_axis") or dense_axes)[-1]
        axes = tuple(axis for axis in dense_axes if axis != self.class_axis)
        by_name = "class_axis" in self.named_axes
        if by_name and self.space[self.class_axis] == 1 and array.shape == self.shape_of(axes):
            if self._loss.binary_form:
                self._refuse_one_class()
            # As labels, its zeros would all be of that class.
            raise self._error(
                f"{self._first} has shape {self.space}, with one class, so {name} must be a mask "
                f"of that shape, and not {array.shape}. Give it the class axis too."
            )
        # Labels for each pixel often keep their class axis, as the one channel of an image.
        kept = tuple(1 if axis == self.class_axis else self.space[axis] for axis in dense_axes)
        if by_name and array.shape == kept:
            axes = dense_axes
        elif array.shape != self.shape_of(axes):
            fix = ""
            for axis in dense_axes if rows or by_name else ():
                before, after = self.space[:axis], self.space[axis + 1 :]
                if array.shape == before + after or (
                    by_name and array.shape == (*before, 1, *after)
                ):
                    setting = f"{self._class_option}={axis if after else -1}"
                    fix = f"; if the classes are on another axis, set {setting}"
            if array.shape == (*self.shape_of(axes), 1):
                fix = f"; use {_less_axis(name, array.shape)}"
            raise self._error(
                f"{self._first} has shape {self.space} but {name} has shape {array.shape}. "
                f"With the classes on axis {self.class_axis}, it must be dense with shape "
                f"{self.shape_of(dense_axes)} or integer labels with shape "
                f"{self.shape_of(axes)}{fix}."
            )
        if is_floating(array.dtype) and array.dtype not in ("float32", "float64", SCALAR):
            raise self._error(
                f"{name} has the shape of class labels, {array.shape}, but is {array.dtype}. Cast "
                f"it to integers, or give a dense target of shape {self.shape_of(dense_axes)}."
            )
        self.labels = name
        return axes

    def _place_parameter(self, name: str, parameter: Parameter) -> Shape:
        shape = self._given[name].shape
        frame = frame_of(self._loss, name, len(self.space), whole=False)
        if parameter.per_class and self._loss._has_frames:
            return self.own_axes(1)
        if parameter.per_class:
            if shape != self.shape_of(frame):
                raise self._error(
                    f"{name} has shape {shape}, but {self._first} has shape {self.space}. "
                    f"It needs one number per class, in shape {self.shape_of(frame)}."
                )
            return frame
        axes = frame[max(len(frame) - len(shape), 0) :]
        if not self._fits(shape, axes):
            raise self._error(
                f"{name} has shape {shape}, which does not broadcast to "
                f"{self.shape_of(frame)}. Give a number, or match the trailing axes."
            )
        return axes

    def _place_weight(self, name: str) -> Shape:
        shape = self._given[name].shape
        whole = name == MASK and self._loss._masks_elements and len(shape) == len(self.space)
        frame = frame_of(self._loss, name, len(self.space), whole=whole)
        inside = name == MASK or self._loss.weights_inside
        if inside and "class_axis" in self.named_axes and len(shape) == len(self.space) - 1 > 1:
            frame = tuple(a for a in self._all_axes if a not in self.named_axes["class_axis"])
        axes = frame[: len(shape)]
        if not self._fits(shape, axes):
            raise self._error(
                f"{name} has shape {shape}, but {self._first} of shape {self.space} has units of "
                f"shape {self.shape_of(frame)}. It must match their leading axes, or have "
                "length 1 along those that it does not match."
            )
        return axes


def _with_axis(name: str, longer: Shape) -> str:
    return f"{name}[{':' if len(longer) == 2 else '...'}, None]"


def _less_axis(name: str, longer: Shape) -> str:
    return f"{name}[{':' if len(longer) == 2 else '...'}, 0]"
