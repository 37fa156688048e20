"""The shapes of loss: the base classes that a formula is written against."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, cast

from xploss._graph.nans import keep_nan
from xploss._graph.nodes import FormulaError
from xploss._loss.fields import as_axis, axes, option, optional_integer
from xploss._loss.loss import Loss
from xploss._plan import CLASSES, FRAMES, HESSIAN, VALUE, WEIGHT, Domain, Input, gradient_of
from xploss._plan.arguments import ClassTarget
from xploss.special import times
from xploss.typing import Array, Namespace


class Pointwise(Loss):
    """A loss with one value for each element.

    Its hooks take `(self, xp, pred, target)`, then any further input:

    - `formula`: the value;
    - `derivative`: the derivative for `pred`;
    - `derivative_<input>`: the derivative for another input;
    - `second_derivative`: the second derivative for `pred`.

    Only `formula` is required. A derivative without a hook is derived, and a subclass with a new
    `formula` inherits none.
    """

    sums_each_sample: ClassVar[bool] = False
    """If true, a unit is a sample, and its loss is the sum over every axis but the first."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._masks_elements = cls.sums_each_sample

    def _row_axes(self, ndim: int) -> tuple[int, ...] | None:
        return tuple(range(1, ndim)) if self.sums_each_sample else None

    def elementwise(self, xp: Namespace, *inputs: Array, order: int = 0) -> Array:
        """For another loss's hook: each element's value, or its first or second derivative.

        It takes no weights, and checks no input. The derivatives that this loss writes are used
        wherever the other loss's are derived.
        """
        if len(inputs) != len(names := self._spec.input_names):
            raise FormulaError(f"must call elementwise(xp, {', '.join(names)}).")
        given, factor, dtype = {}, 1, inputs[0].dtype
        for (name, declared), x in zip(self._spec.parameters.items(), self._effective, strict=True):
            if x is not None:
                given[name] = xp.asarray(x, dtype=dtype) if type(x) is float else x
                factor = factor * given[name] if declared.multiplies else factor
        given = {name: x for name, x in given.items() if name in self._spec.variables}
        output = (VALUE, *self._spec.first_gradient, HESSIAN)[order]
        return factor * self._spec.hooks.as_function(output, *given)(xp, *inputs, *given.values())


class _OneVariable(Pointwise):
    """A function of one variable that is linear in each input, so one chain rule serves both."""

    def _hook_name(self, output: str) -> str:
        by_target = output == gradient_of(self.inputs[1].name)
        return "derivative" if by_target else super()._hook_name(output)


class Residual(_OneVariable):
    """A loss of the residual `r = pred - target`.

    Its hooks `formula`, `derivative` and `second_derivative` take `(self, xp, r)`.
    """

    def _evaluate(self, output: str, xp: Namespace, *inputs: Array) -> Array:
        r = inputs[0] - inputs[1]  # which is NaN for equal infinities too
        result = keep_nan(xp, super()._evaluate(output, xp, r), r)
        return -result if output == gradient_of(self.inputs[1].name) else result


class Agreement(_OneVariable):
    """A loss of the agreement `a = pred * label`, where a target of 0 or −1 is the label −1.

    Its hooks `formula`, `derivative` and `second_derivative` take `(self, xp, a)`. Where the
    derivative underflows before its product with the score does, the optional hook
    `score_times_derivative(self, xp, score, a)` gives that product, which is the label's gradient.
    """

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", Domain.BINARY_LABEL))

    def _evaluate(self, output: str, xp: Namespace, *inputs: Array) -> Array:
        pred, target = inputs
        label = xp.where(target == 0, target - 1, target)
        by_label = output == gradient_of(self.inputs[1].name)
        if by_label and self._has_hook(hook := "score_times_derivative", "formula", "derivative"):
            return getattr(self, hook)(xp, pred, pred * label)
        result = super()._evaluate(output, xp, pred * label)
        if output in (VALUE, HESSIAN):  # the label's square is 1
            return result
        return times(xp, result, pred) if by_label else result * label


class Rowwise(Loss):
    """A loss with one value for each row along `axis`.

    The hooks are those of `Pointwise`. They see the row as the last axis, and a value that belongs
    to a whole row, such as the result of `formula`, has a last axis of length 1.
    `second_derivative` is the diagonal of the row's Hessian, and one more hook,
    `hessian_product(self, xp, pred, target, vector)`, is the Hessian's product with a vector.

    A `where` of the prediction's shape removes elements from their rows, if the inputs declare
    their `padding` or the loss sets `takes_weight`.
    """

    axis: int | str = option(default=-1, convert=as_axis, kw_only=True)

    takes_weight: ClassVar[bool] = False
    """If true, the hooks take `weight` after the inputs, as those of `Pooled` do."""

    _has_rows: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        is_padded = all(x.per_row or x.padding is not None for x in cls.inputs)
        cls._masks_elements = cls.takes_weight or is_padded
        cls._extra_arguments = (WEIGHT,) * cls.takes_weight

    def _row_axes(self, ndim: int) -> tuple[int, ...]:
        return _resolve_axes(self, (self.axis,), ndim)


class Multiclass(Rowwise):
    """A `Rowwise` loss over classes, whose target is dense or integer labels.

    Its hooks receive the target as a `ClassTarget`. A row whose label is `ignore_index` is masked.
    """

    ignore_index: int | None = option(default=None, convert=optional_integer, kw_only=True)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("target", Domain.PROBABILITY, classes=True),
    )
    binary_form: ClassVar[str | None] = None
    """For a loss that compares the classes: what to use in its place for one score per sample."""

    # This has no annotation, because one would fix its place in the order of a subclass's fields.
    class_weight = cast(Any, None)

    def _declared_inputs(self) -> tuple[Input, ...]:
        return tuple(
            dataclasses.replace(x, as_class_target=x.classes) for x in super()._declared_inputs()
        )

    def denominator(self, xp: Namespace, target: ClassTarget, *others: Array) -> Array | None:
        """A row counts with its target's `class_weight`, if the loss has that parameter."""
        return None if self.class_weight is None else target.expect(self.class_weight)


class Pooled(Loss):
    """A loss that pools the elements along `axis`, by default all but the first, into one value.

    A lone vector is one sample.

    The hooks are those of `Rowwise`, with the pooled axes merged into the row, and with one more
    argument after the inputs: `weight`, which is 1 for each element or 0 where a mask removes it.
    A removed element is given a number within its domain, which the formula's sums must leave out.
    """

    axis: int | str | tuple[int | str, ...] | None = option(
        default=None, convert=axes, kw_only=True
    )

    weights_inside: ClassVar[bool] = False
    """If true, a `sample_weight` or `where` that reaches a pooled axis goes into `weight`."""
    pools_samples: ClassVar[bool] = False
    """If true, `axis=None` pools the first axis too. With several `named_axes`, any `axis` does."""
    named_axes: ClassVar[tuple[str, ...]] = ("axis",)
    """The options that name the pooled axes. With several, a hook may reduce over each alone."""
    takes_class_index: ClassVar[bool] = False
    """If true, the hooks take one more argument: each element's index along `class_axis`."""

    _has_rows: ClassVar[bool] = True
    _masks_elements: ClassVar[bool] = True

    @property
    def _extra_arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return (WEIGHT, CLASSES) if self.takes_class_index else (WEIGHT,)

    @property
    def _pools_the_batch(self) -> bool:
        return self.pools_samples and (self.axis is None or len(self.named_axes) > 1)

    def sum_over(self, xp: Namespace, x: Array, name: str) -> Array:
        """For each element, the sum of `x` along the axes of one of `named_axes`."""
        return self._reduce_over("sum_over", xp, x, name)

    def max_over(self, xp: Namespace, x: Array, name: str) -> Array:
        """For each element, the largest `x` along the axes of one of `named_axes`."""
        return self._reduce_over("max_over", xp, x, name)

    def _reduce_over(self, op: str, xp: Namespace, x: Array, name: str) -> Array:
        if name not in self.named_axes or len(self.named_axes) < 2:
            raise FormulaError(f"reduces over {name!r}, which is not one of several named_axes.")
        return xp.reduce_over(op, x, name)

    def _axes_by_name(self, ndim: int) -> dict[str, tuple[int, ...]]:
        given = {name: axes(getattr(self, name)) for name in self.named_axes}
        tuples = {name: (x,) if isinstance(x, int | str) else x or () for name, x in given.items()}
        taken = _resolve_axes(self, sum(tuples.values(), ()), ndim)
        found = {name: _resolve_axes(self, x, ndim) for name, x in tuples.items()}
        if self.axis is None:
            first = 0 if self.pools_samples or ndim == 1 else 1
            found["axis"] = tuple(x for x in range(first, ndim) if x not in taken)
        elif self._pools_the_batch and 0 not in taken:
            found["axis"] = (0, *found["axis"])
        return found

    def _row_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(sorted(sum(self._axes_by_name(ndim).values(), ())))


class Framed(Loss):
    """A loss of samples that are each a run of equal frames, such as time steps.

    The hooks see a sample's prediction as one row, frame after frame. Each other input has one
    number for each sample, or names its `axes` and has a row of its own length. The last argument,
    `frames`, is a row with an element for each frame. Since the padding may hold anything, the loss
    checks its own values and passes on NaNs itself.
    """

    _has_rows: ClassVar[bool] = True
    _extra_arguments: ClassVar[tuple[str, ...]] = (FRAMES,)

    def _shape_error(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """What is wrong with the shapes of the given arrays, if anything."""
        raise NotImplementedError

    def _faults(self, xp: Namespace, *inputs: Array) -> list[tuple[str, Array, str]]:
        """For each rule on the values: an input's name, where it breaks the rule, and the rule."""
        raise NotImplementedError


def _resolve_axes(loss: Loss, given: tuple[Any, ...], ndim: int) -> tuple[int, ...]:
    name, first = type(loss).__name__, loss.inputs[0].name
    for each in given:
        if isinstance(each, str):
            raise ValueError(
                f"{name}: the axis {each!r} is a name, but {first} has no dimension of that name. "
                "Give an xarray DataArray that has it, or give the axis's number."
            )
        if not -ndim <= each < ndim:
            raise ValueError(f"{name}: {first} has {ndim} axes, so it has no axis {each}.")
    resolved = sorted({each % ndim for each in given})
    if len(resolved) < len(given):
        raise ValueError(f"{name}: the axes {given} name one of {first} twice.")
    return tuple(resolved)
