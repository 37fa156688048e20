"""Losses for yes-or-no targets."""

from typing import ClassVar

from xploss._core.domains import PROBABILITY
from xploss._core.fields import Input, param
from xploss._core.shapes import Pointwise
from xploss.special import Logistic, times
from xploss.typing import Array, Namespace, Param

__all__ = ["BCEWithLogitsLoss"]


class BCEWithLogitsLoss(Pointwise):
    r"""The cross-entropy between a target probability and the sigmoid of a logit.

    Use it for binary and multi-label classification. It is also called the logistic loss.

    $$ \ell = -w\,t \log \sigma(x) - (1 - t) \log(1 - \sigma(x)) $$

    Args:
        pos_weight: The weight w of the positive term: a number, or an array that broadcasts to the
            prediction, such as one weight per class.
        label_smoothing: The share of each target that is replaced by one half.

    Examples:
        >>> xploss.BCEWithLogitsLoss(reduction="none")([0.0, 40.0], [1, 1])
        array([6.93147181e-01, 4.24835426e-18])

    References:
        Cox (1958), The regression analysis of binary sequences.
    """

    pos_weight: Param | None = param(default=None, ge=0)
    label_smoothing: Param = param(default=0.0, ge=0, le=1)

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", PROBABILITY))

    def _term_weights(self, target: Array) -> tuple[Array, Array]:
        # Each from its own side, since 1 − (1 − ε/2) would lose a small ε.
        kept, spread = 1 - self.label_smoothing, self.label_smoothing / 2
        positive, negative = kept * target + spread, kept * (1 - target) + spread
        return positive if self.pos_weight is None else self.pos_weight * positive, negative

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        logistic = Logistic(xp, pred)
        positive, negative = self._term_weights(target)
        wrong_side = xp.where(logistic.positive, negative, positive)
        return times(xp, wrong_side, logistic.magnitude) + (positive + negative) * logistic.tail

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        logistic = Logistic(xp, pred)
        positive, negative = self._term_weights(target)
        return negative * logistic.probability - positive * logistic.complement

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        logistic = Logistic(xp, pred)
        positive, negative = self._term_weights(target)
        return (positive + negative) * logistic.probability * logistic.complement

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        slope = -pred
        if self.pos_weight is not None:
            logistic = Logistic(xp, pred)
            slope = xp.where(logistic.positive, slope, times(xp, self.pos_weight, slope))
            slope = slope + (self.pos_weight - 1) * logistic.tail
        return times(xp, 1 - self.label_smoothing, slope)
