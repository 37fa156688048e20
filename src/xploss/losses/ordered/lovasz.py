"""The Lovász extension of the Jaccard loss, which sorts each class's errors."""

from collections.abc import Callable, Mapping
from typing import ClassVar

from xploss._graph.ordered import Rows, count, put, rank, running_sum, scan, take
from xploss._loss.fields import integer, option, optional_integer, param
from xploss._loss.shapes import Framed
from xploss._plan.declarations import Input
from xploss.special import row_sum
from xploss.typing import Array, Namespace, Param


class LovaszSoftmaxLoss(Framed):
    r"""A convex stand-in for 1 − IoU, from logits and labels, for each sample and class.

    Use it to fine-tune a segmentation for its mean intersection over union. With the errors
    e = |softmax(x) − one-hot target| of a class in falling order, and J(i) its Jaccard loss if the
    first i pixels were wrong:

    $$ \ell = \frac1C \sum_c w_c \sum_i e_{c,i} \left(J_c(i) - J_c(i-1)\right) $$

    The target holds integer labels, in the shape of `pred` without its class axis. A class that a
    sample lacks costs its largest probability there.

    Args:
        weight: A factor for each class. It does not change the mean's denominator.
        class_axis: The axis of the classes. Axis 0 has the samples, and the rest the pixels.
        ignore_index: A label that removes its pixel.

    Examples:
        >>> float(xploss.LovaszSoftmaxLoss()([[[0.0, 0.0], [0.0, 0.0]]], [[0, 1]]))
        0.5

    References:
        Berman, Rannen Triki and Blaschko (2018), The Lovász-Softmax loss.
    """

    weight: Param | None = param(default=None, ge=0, per_class=True)
    class_axis: int = option(default=1, convert=integer, kw_only=True)
    ignore_index: int | None = option(default=None, convert=optional_integer, kw_only=True)

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", integer=True))

    def formula(self, xp: Namespace, pred: Array, target: Array, classes: Array) -> Array:
        return row_sum(xp, self._by_class(xp, pred, target, classes)[1][0])

    def derivative(self, xp: Namespace, pred: Array, target: Array, classes: Array) -> Array:
        (total,), (_, *parts) = self._by_class(xp, pred, target, classes)

        def through_softmax(c: Array, _: Rows, p: Array, pull: Array) -> tuple[Rows, Rows]:
            return [], [pull - p * total]

        return scan(xp, through_softmax, [], like=target, over=classes, cut=parts)[1][0]

    def _by_class(
        self, xp: Namespace, pred: Array, target: Array, classes: Array
    ) -> tuple[Rows, Rows]:
        """For each class its loss, p, and p times the slope for p; before these, the last's sum."""
        kept = self._kept(target)
        zero = xp.zeros_like(target, dtype=pred.dtype)

        def over_classes(step: Callable[..., tuple[Rows, Rows]], start: Array) -> tuple[Rows, Rows]:
            def on_kept(c: Array, carried: Rows, x: Array) -> tuple[Rows, Rows]:
                return step(c, carried[0], xp.where(kept, x, 0.0))

            return scan(xp, on_kept, [start], like=target, over=classes, cut=[pred])

        (peak,), _ = over_classes(lambda c, top, x: ([xp.maximum(top, x)], []), zero - xp.inf)
        (total,), _ = over_classes(lambda c, total, x: ([total + xp.exp(x - peak)], []), zero)

        def one_class(c: Array, pulls: Array, x: Array) -> tuple[Rows, Rows]:
            p, own = xp.exp(x - peak) / total, kept & (target == c)
            error = xp.where(own, 1 - p, p)
            ranks = rank(xp, xp.where(kept, -error, 1.0))
            slope = take(xp, _jaccard_steps(xp, put(xp, xp.astype(own, p.dtype), ranks)), ranks)
            slope = xp.where(kept, slope, 0.0) / count(xp, classes)
            slope = slope if self.weight is None else slope * take(xp, self.weight, c)
            pull = p * xp.where(own, -slope, slope)
            return [pulls + pull], [row_sum(xp, error * slope), p, pull]

        return over_classes(one_class, zero)

    def _kept(self, target: Array) -> Array:
        return target == target if self.ignore_index is None else target != self.ignore_index

    def _row_axes(self, ndim: int) -> tuple[int, ...]:
        first = self.class_axis % ndim
        return first, *(axis for axis in range(1, ndim) if axis != first)

    def _misfit(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        shape, axis = shapes["pred"], self.class_axis
        if len(shape) < 3 or not 0 < abs(axis) < len(shape):
            return f"pred has shape {shape}, but needs samples, classes on axis {axis}, and pixels."
        classes, *pixels = (shape[axis] for axis in self._row_axes(len(shape)))
        for name, need in (("target", (shape[0], *pixels)), ("weight", (classes,))):
            if shapes.get(name, need) != need:
                return (
                    f"pred has shape {shape} but {name} has shape {shapes[name]}. With the classes "
                    f"on axis {axis}, it must have shape {need}."
                )
        if classes == 1:
            return f"pred has shape {shape}, with one class. Give a logit for the background too."
        return None

    def _faults(self, xp: Namespace, *inputs: Array) -> list[tuple[str, Array, str]]:
        target, classes = inputs[1], count(xp, inputs[2])
        outside = self._kept(target) & ((target < 0) | (target >= classes))
        return [("target", outside, f"{classes} classes have labels in [0, {classes})")]


def _jaccard_steps(xp: Namespace, own: Array) -> Array:
    """J(i) − J(i − 1), where `own` is 1 for the class's pixels. The difference would cancel."""
    size = row_sum(xp, own)
    union = size + running_sum(xp, 1 - own)
    left = size - running_sum(xp, own)
    first = (own == 1) | (union == 1)
    return xp.where(first, 1.0, left / xp.where(first, 1.0, union - 1)) / union
