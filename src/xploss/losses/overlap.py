"""Losses of the overlap between two regions, as in segmentation."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from xploss._loss import Domain, Input, Pooled, as_axis, option, param
from xploss.special import row_sum
from xploss.typing import Array, Namespace, Param

__all__ = ["DiceLoss", "GeneralizedDiceLoss", "JaccardLoss", "TverskyLoss"]


class _Overlap:
    """misses / (misses + hits + smooth). Unlike one minus the index, it keeps a small loss."""

    def __init__(
        self,
        xp: Namespace,
        loss: "TverskyLoss",
        pred: Array,
        target: Array,
        weight: Array,
        sum_of: Callable[[Array], Array] | None = None,
    ) -> None:
        sum_of = sum_of or partial(row_sum, xp)
        self.weight = weight = loss._weights(xp, target, weight)
        hit, miss = loss._hit_and_miss(pred, target)
        hits, misses = sum_of(weight * hit) + loss.smooth, sum_of(weight * miss)
        total = hits + misses
        self.total = xp.where(total == 0, 1.0, total)  # two empty regions agree
        self.index, self.value = hits / self.total, misses / self.total

    def change(self, hit: Array, miss: Array) -> Array:
        """The change in the value when each element's hit and miss change by this much."""
        return self.weight * (miss * self.index - hit * self.value) / self.total

    def rate(self, hit: Array, miss: Array) -> Array:
        """The same for an element of weight 1."""
        return (miss * self.index - hit * self.value) / self.total

    def growth(self, hit: Array, miss: Array) -> Array:
        """The relative change in the denominator."""
        return self.weight * (hit + miss) / self.total


class TverskyLoss(Pooled):
    r"""One minus the overlap of two regions, with separate prices for the two kinds of mistake.

    Use it for segmentation when missing a pixel and adding one are not equally bad. Both inputs are
    probabilities.

    $$ \ell = 1 - \frac{\sum p\,t + s}
       {\sum p\,t + \alpha \sum p\,(1 - t) + \beta \sum (1 - p)\,t + s} $$

    Args:
        alpha: The price of a false positive.
        beta: The price of a false negative.
        smooth: The count s that is added above and below. At 0, two empty regions have loss 0.
        axis: The axes to sum over. By default all but the first, or the only one. Give the spatial
            axes for one loss per class.

    Examples:
        >>> xploss.TverskyLoss(alpha=0.25, beta=0.75, smooth=0)([1, 1, 0, 0], [1, 0, 1, 0])
        np.float64(0.5)

    References:
        Salehi, Erdogmus and Gholipour (2017), Tversky loss function for image segmentation using 3D
        fully convolutional deep networks.
    """

    alpha: Param = param(default=0.5, ge=0)
    beta: Param = param(default=0.5, ge=0)
    smooth: Param = param(default=1.0, ge=0)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", Domain.PROBABILITY),
        Input("target", Domain.PROBABILITY),
    )

    def _weights(self, xp: Namespace, target: Array, weight: Array) -> Array:
        return weight

    def _hit_and_miss(self, pred: Array, target: Array) -> tuple[Array, Array]:
        return pred * target, self.alpha * pred * (1 - target) + self.beta * (1 - pred) * target

    def _slopes(self, target: Array) -> tuple[Array, Array]:
        return target, self.alpha * (1 - target) - self.beta * target

    def formula(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return _Overlap(xp, self, pred, target, weight).value

    def derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        return _Overlap(xp, self, pred, target, weight).change(*self._slopes(target))

    def second_derivative(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        overlap, slopes = _Overlap(xp, self, pred, target, weight), self._slopes(target)
        return -2 * overlap.change(*slopes) * overlap.growth(*slopes)

    def hessian_product(
        self, xp: Namespace, pred: Array, target: Array, weight: Array, vector: Array
    ) -> Array:
        overlap, (hit, miss) = _Overlap(xp, self, pred, target, weight), self._slopes(target)
        # Regrouped, because the terms of the quotient rule cancel for a near-perfect fit.
        growth, gain = overlap.growth(hit, miss), overlap.weight * hit / overlap.total
        bend = overlap.change(hit, hit + 2 * miss)
        return growth * row_sum(xp, gain * vector) - bend * row_sum(xp, growth * vector)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        miss = self.beta * (1 - pred) - self.alpha * pred
        return _Overlap(xp, self, pred, target, weight).change(pred, miss)


class DiceLoss(TverskyLoss):
    r"""One minus the Dice coefficient: `TverskyLoss` with both prices at one half.

    Use it for segmentation when the region is small beside the background. Both inputs are
    probabilities. It pools all classes into one region; `Segmentation` takes each on its own.

    $$ \ell = 1 - \frac{2 \sum p\,t + 2s}{\sum p + \sum t + 2s} $$

    Args:
        smooth: The count s that is added to the overlap. At 0, two empty regions have loss 0.
        axis: The axes to sum over. By default all but the first, or the only one. Give the spatial
            axes for one loss per class.

    Examples:
        >>> xploss.DiceLoss(smooth=0)([1, 1, 1, 0], [1, 0, 0, 0])
        np.float64(0.5)

    References:
        Dice (1945), Measures of the amount of ecologic association between species.
    """

    alpha: ClassVar[float] = 0.5  # type: ignore[misc]
    beta: ClassVar[float] = 0.5  # type: ignore[misc]


class JaccardLoss(TverskyLoss):
    r"""One minus the intersection over the union: `TverskyLoss` with both prices at 1.

    Use it when the model is judged by IoU. Both inputs are probabilities.

    $$ \ell = 1 - \frac{\sum p\,t + s}{\sum p + \sum t - \sum p\,t + s} $$

    Args:
        smooth: The count s that is added above and below. At 0, two empty regions have loss 0.
        axis: The axes to sum over. By default all but the first, or the only one. Give the spatial
            axes for one loss per class.

    Examples:
        >>> xploss.JaccardLoss(smooth=0)([1, 1, 1, 1], [1, 0, 0, 0])
        np.float64(0.75)

    References:
        Jaccard (1912), The distribution of the flora in the alpine zone.
    """

    alpha: ClassVar[float] = 1.0  # type: ignore[misc]
    beta: ClassVar[float] = 1.0  # type: ignore[misc]


class GeneralizedDiceLoss(DiceLoss):
    r"""`DiceLoss` over all classes at once, each weighted by the inverse square of its volume.

    Use it for segmentation into classes of very different sizes. Both inputs are probabilities.

    $$ \ell = 1 - \frac{2 \sum_c w_c \sum p\,t + 2s}{\sum_c w_c \sum (p + t) + 2s},
       \qquad w_c = \left(\frac{V_{\min}}{V_c}\right)^2, \quad V_c = \sum t $$

    The rarest class that is present has weight 1, and so has a class that is absent.

    Args:
        smooth: The count s, in elements of the rarest class. At 0 this is the paper's loss.
        axis: The axes to sum over within a class. By default all but the first and the classes'.
        class_axis: The axis of the classes.

    Examples:
        >>> target = [[[1, 0], [1, 0], [0, 1]]]
        >>> xploss.GeneralizedDiceLoss(smooth=0)([[[1, 0], [0, 1], [0, 1]]], target)
        np.float64(0.3333333333333333)

    References:
        Sudre et al. (2017), Generalised Dice overlap as a deep learning loss function for highly
        unbalanced segmentations.
    """

    class_axis: int | str = option(default=-1, convert=as_axis, kw_only=True)

    named_axes: ClassVar[tuple[str, ...]] = ("axis", "class_axis")

    def _weights(self, xp: Namespace, target: Array, weight: Array) -> Array:
        return weight * self._volumes(xp, weight * target)[2] ** 2

    def derivative_target(self, xp: Namespace, pred: Array, target: Array, weight: Array) -> Array:
        # Beside its direct effect, the target sets the weights. A class's volume lowers its own,
        # but the rarest class's raises all the others.
        overlap, terms = _Overlap(xp, self, pred, target, weight), self._hit_and_miss(pred, target)
        volume, least, ratio = self._volumes(xp, weight * target)
        hits, misses = (self.sum_over(xp, weight * term, "axis") for term in terms)
        scaled = volume > least
        pull = (hits * overlap.value - misses * overlap.index) / xp.where(scaled, volume, 1.0)
        own = 2 * pull / overlap.total * ratio * ratio  # in turn, since the weight may underflow
        rarest_volumes = self.sum_over(xp, xp.where(volume == least, volume, 0.0), "class_axis")
        others = row_sum(xp, xp.where(scaled, 2 * overlap.change(*terms), 0.0))
        rarest = others / xp.where(rarest_volumes == 0, 1.0, rarest_volumes)
        through_weights = xp.where(scaled, own, xp.where(volume == least, rarest, 0.0))
        return super().derivative_target(xp, pred, target, weight) + through_weights

    def _volumes(self, xp: Namespace, present: Array) -> tuple[Array, Array, Array]:
        """Each class's volume, the rarest one's or else 1, and the root of each class's weight."""
        volume = self.sum_over(xp, present, "axis")
        least = -self.max_over(xp, xp.where(volume > 0, -volume, -math.inf), "class_axis")
        least = xp.where(least == math.inf, 1.0, least)
        scaled = volume > least
        return volume, least, xp.where(scaled, least / xp.where(scaled, volume, 1.0), 1.0)
