"""Checks the shapes and dtypes of a call, and places each array along the prediction's axes."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from xploss._plan.declarations import Input, Span
from xploss._plan.request import FRAMES, MASK, UPSTREAM, VECTOR, WEIGHT
from xploss._plan.stage import SCALAR, ArrayInfo, Shape


def is_floating(dtype: str) -> bool:
    return "float" in dtype or dtype == SCALAR


def spanned_axes(loss: Any, span: Span, rank: int) -> Shape:
    """The axes that a span stands for, in a prediction with `rank` axes."""
    if span == Span.CLASSES:
        named = loss._axes_by_name(rank).get("class_axis") if loss.named_axes else None
        return named or loss._row_axes(rank) or tuple(range(rank))[-1:]
    return loss._spec.unit_axes(rank) if span == Span.UNITS else tuple(range(rank))


def label_axes(loss: Any, declared: Input, rank: int) -> tuple[Shape, int]:
    """The axes of an input that is given as class labels, and the axis that those labels index."""
    dense = spanned_axes(loss, declared.span, rank)
    along_row = declared.as_class_target or declared.ordered or "class_axis" in loss.named_axes
    indexed = (spanned_axes(loss, Span.CLASSES, rank) if along_row else dense)[-1]
    return tuple(axis for axis in dense if axis != indexed), indexed


class Layout:
    """Where each given array lies in the space of the prediction.

    Attributes:
        axes: For each array, the axis of the prediction that each of its own runs along.
            An axis that the prediction lacks has a higher number than any of those.
        named_axes: The axes within a unit, by the option that names them.
        labels: The input that was given as integer labels, if any.
        class_axis: The axis that those labels index.
        ignoring: The input whose values are compared with `ignore_index`, if any.
    """

    def __init__(self, loss: Any, given: Mapping[str, ArrayInfo]) -> None:
        self._loss = loss
        self._given = given
        self._first = loss.inputs[0].name
        for declared in loss.inputs:
            if declared.name not in given and not declared.optional:
                raise self._error(f"{declared.name} is None, but must be an array.", TypeError)
        for name, array in given.items():
            if array.dtype.startswith("complex"):
                raise self._error(
                    f"{name} is complex ({array.dtype}), but must be real.", TypeError
                )

        self.space = given[self._first].shape
        self._rank = rank = len(self.space)
        shapes = {name: array.shape for name, array in given.items()}
        if FRAMES in loss._extra_arguments and (problem := loss._shape_error(shapes)):
            raise self._error(problem)
        self.row_axes: Shape | None = loss._row_axes(rank)
        self.unit_axes: Shape = loss._spec.unit_axes(rank)
        self.named_axes: Mapping[str, Shape] = loss._axes_by_name(rank) if loss.named_axes else {}
        self.labels: str | None = None
        self.ignoring: str | None = None
        self.class_axis = 0
        self._check_rows()

        self.axes = {x.name: self._place_input(x) for x in loss.inputs if x.name in given}
        self.axes |= {x: self._place_parameter(x) for x in loss._spec.parameters if x in given}
        self.axes |= {x: self._place_weight(x) for x in (WEIGHT, MASK) if x in given}
        if VECTOR in given:
            self.axes[VECTOR] = self._place_input(Input(VECTOR))
        if UPSTREAM in given:
            self.axes[UPSTREAM] = self.unit_axes if given[UPSTREAM].shape else ()

    def own_axes(self, count: int) -> Shape:
        """Numbers `count` new axes, for an input whose row is not the prediction's."""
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

    def _spanned(self, name: str) -> Shape:
        return spanned_axes(self._loss, self._loss._spec.spans[name], len(self.space))

    def _check_rows(self) -> None:
        loss, length = self._loss, math.prod(self.shape_of(self.row_axes or ()))
        problem = None
        if length == 0 and not loss._masks_elements:
            problem = "its rows are empty."
        elif loss.compares_items and length == 1 and math.prod(self.space) not in (0, 1):
            problem = (
                "each list has one item, and the loss would not depend on it. For scores of shape "
                "(lists, items, 1), drop the last axis of each input."
            )
        elif loss.longest_row and isinstance(length, Integral) and length > loss.longest_row:
            problem = (
                f"each row has {length} items, but the limit is {loss.longest_row}, since the time "
                "grows with the square of that number. Give each query a row of its own, or keep "
                "only the best candidates of each."
            )
        if problem:
            raise self._error(f"{self._first} has shape {self.space}, so {problem}")

    def _place_input(self, declared: Input) -> Shape:
        name = declared.name
        (shape, dtype, _), axes = self._given[name], self._spanned(name)
        if declared.integer and "float16" in dtype:
            raise self._error(f"{name} is {dtype}, but must hold integers.", TypeError)
        if declared.axes:
            return self.unit_axes + self.own_axes(len(shape) - len(self.unit_axes))
        row = self.shape_of(self.row_axes or ())
        if declared.components and row != (len(declared.components),):
            raise self._error(
                f"{self._first} has shape {self.space}, but each of its rows must hold "
                f"{len(declared.components)} numbers: {', '.join(declared.components)}."
            )
        if shape == self.shape_of(axes):
            if declared.classes and self._loss.ignore_index is not None:
                self._ignore_within_dense(name)
            if self._loss.binary_form and name not in (self._first, VECTOR):
                self._refuse_one_class()
            return axes
        if declared.classes and axes:
            return self._place_labels(declared, axes)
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

    def _ignore_within_dense(self, name: str) -> None:
        """Applies `ignore_index` to a dense target, or raises if it cannot apply.

        A target that is a mask for each class may mark pixels to ignore, but a row of probabilities
        cannot.
        """
        ignored = self._loss.ignore_index
        if self._loss._masks_elements and ignored not in (0, 1):
            self.ignoring = name
        elif ignored >= 0:
            raise self._error(f"ignore_index={ignored} needs integer labels, but {name} is dense.")

    @property
    def _class_option(self) -> str:
        return "class_axis" if "class_axis" in self.named_axes else "axis"

    def _refuse_one_class(self) -> None:
        classes = self.shape_of(spanned_axes(self._loss, Span.CLASSES, len(self.space)))
        if classes == (1,) and math.prod(self.space) not in (0, 1):
            axis = getattr(self._loss, self._class_option)
            raise self._error(
                f"{self._first} has shape {self.space}, with one class on axis {axis}, "
                f"so the loss would not depend on it. For one score per sample, use "
                f"{self._loss.binary_form}."
            )

    def _place_labels(self, declared: Input, dense_axes: Shape) -> Shape:
        name, array = declared.name, self._given[declared.name]
        axes, self.class_axis = label_axes(self._loss, declared, len(self.space))
        by_name = "class_axis" in self.named_axes
        if by_name and self.space[self.class_axis] == 1 and array.shape == self.shape_of(axes):
            if self._loss.binary_form:
                self._refuse_one_class()
            # If the target were read as labels, each 0 in it would mean that one class.
            raise self._error(
                f"{self._first} has shape {self.space}, with one class, so {name} must be a mask "
                f"of that shape, and not {array.shape}. Give it the class axis too."
            )
        # Labels for each pixel often keep their class axis, as the one channel of an image.
        kept = tuple(1 if axis == self.class_axis else self.space[axis] for axis in dense_axes)
        if by_name and array.shape == kept:
            axes = dense_axes
        elif array.shape != self.shape_of(axes):
            fix, has_option = "", declared.as_class_target or declared.ordered or by_name
            for axis in dense_axes if has_option else ():
                before, after = self.space[:axis], self.space[axis + 1 :]
                keeps_axis = by_name and array.shape == (*before, 1, *after)
                if keeps_axis or array.shape == before + after:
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
        self.ignoring = None if self._loss.ignore_index is None else name
        return axes

    def _place_parameter(self, name: str) -> Shape:
        shape, spanned = self._given[name].shape, self._spanned(name)
        if self._loss._spec.spans[name] == Span.CLASSES:
            if shape != self.shape_of(spanned):
                raise self._error(
                    f"{name} has shape {shape}, but {self._first} has shape {self.space}. "
                    f"It needs one number per class, in shape {self.shape_of(spanned)}."
                )
            return spanned
        axes = spanned[max(len(spanned) - len(shape), 0) :]
        if not self._fits(shape, axes):
            raise self._error(
                f"{name} has shape {shape}, which does not broadcast to "
                f"{self.shape_of(spanned)}. Give a number, or match the trailing axes."
            )
        return axes

    def _place_weight(self, name: str) -> Shape:
        shape, spanned, rank = self._given[name].shape, self._spanned(name), len(self.space)
        if name == MASK and self._loss._masks_elements and len(shape) == rank:
            spanned = tuple(range(rank))
        inside = name == MASK or self._loss.weights_inside
        if inside and "class_axis" in self.named_axes and len(shape) == rank - 1 > 1:
            spanned = tuple(a for a in range(rank) if a not in self.named_axes["class_axis"])
        axes = spanned[: len(shape)]
        if not self._fits(shape, axes):
            raise self._error(
                f"{name} has shape {shape}, but {self._first} of shape {self.space} has units of "
                f"shape {self.shape_of(spanned)}. It must match their leading axes, or have "
                "length 1 along those that it does not match."
            )
        return axes


def _with_axis(name: str, longer: Shape) -> str:
    return f"{name}[{':' if len(longer) == 2 else '...'}, None]"


def _less_axis(name: str, longer: Shape) -> str:
    return f"{name}[{':' if len(longer) == 2 else '...'}, 0]"
