"""The Lovász extension of the Jaccard loss, which sorts each class's errors."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from xploss._graph.ordered import map_over, previous, put, rank, running_sum, take
from xploss._loss import Domain, Input, option, param
from xploss.losses.segmentation import _FromLogits, _Pixels
from xploss.special import row_sum
from xploss.typing import Array, Namespace, Param


class LovaszSoftmaxLoss(_FromLogits):
    r"""A convex stand-in for 1 − IoU, from logits and labels, for each sample and class.

    Use it to fine-tune a segmentation for its mean intersection over union. With the errors
    e = |softmax(x) − one-hot target| of a class in falling order, and J(i) its Jaccard loss if the
    first i pixels were wrong:

    $$ \ell = \frac1C \sum_c w_c \sum_i e_{c,i} \left(J_c(i) - J_c(i-1)\right) $$

    Its inputs are those of `Segmentation`, except that a mask for each class holds only 0 and 1. A
    class that a sample lacks costs its largest probability there, unless `classes="present"`.

    Args:
        class_weight: The weight w of each class, the background included.
        classes: Whether the mean is over `"all"`, or those `"present"` in a sample's target. A
            sample with none of them has a loss of 0.
        axis: The axes of the pixels. By default all but the first and the classes'.
        sigmoid: Whether σ(x) takes the softmax's place, for classes that may overlap or just one.
        include_background: Whether class 0 is among the C classes. It is always in the softmax.
        batch: Whether the whole batch is one sample.
        ignore_index: A label that masks its pixel.
        class_axis: The axis of the classes.

    Examples:
        >>> float(xploss.LovaszSoftmaxLoss()([[[0.0, 0.0], [0.0, 0.0]]], [[0, 1]]))
        0.5

    References:
        Berman, Rannen Triki and Blaschko (2018), The Lovász-Softmax loss.
    """

    class_weight: Param | None = param(default=None, ge=0, per_class=True)
    classes: Literal["all", "present"] = option(
        default="all", choices=("all", "present"), kw_only=True
    )

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("target", Domain.FLAG, classes=True),
    )
    _former_names: ClassVar[Mapping[str, str]] = {"weight": "class_weight"}

    def formula(self, xp: Namespace, *inputs: Array) -> Array:
        pixels, error, slope = self._errors(xp, *inputs)
        value = pixels.of_pixel(self._shares(pixels) * pixels.of_class(error * slope))
        return xp.max(value, axis=-1, keepdims=True)  # each element has the sample's value

    def derivative(self, xp: Namespace, *inputs: Array) -> Array:
        pixels, _, slope = self._errors(xp, *inputs)
        return pixels.to_logits(self._shares(pixels) * xp.where(pixels.target > 0, -slope, slope))

    def second_derivative(self, xp: Namespace, *inputs: Array) -> Array:
        pixels = _Pixels(xp, self, *inputs)  # the loss is piecewise linear in p
        return (pixels.complement - pixels.p) * self.derivative(xp, *inputs)

    def _shares(self, pixels: _Pixels) -> Array:
        return pixels.class_shares(pixels.target if self.classes == "present" else 1)

    def _errors(self, xp: Namespace, *inputs: Array) -> tuple[_Pixels, Array, Array]:
        """The pixels, each element's error, and the slope of its class's loss for that error."""
        pixels = _Pixels(xp, self, *inputs)
        own = pixels.target > 0
        error = xp.where(own, pixels.complement, pixels.p)
        rows = error, xp.astype(own, error.dtype), pixels.counted
        return pixels, error, map_over(xp, _jaccard_steps, "axis", *rows)


def _jaccard_steps(xp: Namespace, error: Array, own: Array, weight: Array) -> Array:
    """J(i) − J(i − 1) for each pixel's rank i, in a form that does not cancel.

    `own` is 1 for the class's pixels, and each pixel counts with its `weight`.
    """
    ranks = rank(xp, -error)
    inside, outside = (put(xp, weight * x, ranks) for x in (own, 1 - own))
    size, wrong = row_sum(xp, inside), running_sum(xp, outside)
    union, before = size + wrong, size + previous(xp, wrong, 0.0)
    remaining = size - running_sum(xp, inside)
    left = xp.where(before == 0, 1.0, remaining / xp.where(before == 0, 1.0, before))
    return take(xp, (inside + outside * left) / xp.where(union == 0, 1.0, union), ranks)
