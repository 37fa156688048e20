"""Losses of classes that have an order."""

import math
from typing import ClassVar

from xploss._loss import Domain, Input, Rowwise
from xploss.special import Logistic, row_sum, softplus
from xploss.typing import Array, Namespace

__all__ = ["OrdinalLoss"]


class OrdinalLoss(Rowwise):
    r"""The negative log-likelihood of one of K ordered classes, from K − 1 logits.

    Use it for grades and ratings. The labels run from 0 to K − 1, and logit k is that of the label
    being above k, given that it is at least k. So the predicted ranks never contradict each other.
    The mean is over these conditional answers, of which a label t has min(t + 1, K − 1).

    $$ \ell = -\sum_{k < t} \log \sigma(x_k) - [t < K - 1] \log \sigma(-x_t) $$

    A dense target holds the answers: 1 for yes, 0 for no, and −1 for one that is not asked.

    Args:
        axis: The axis of the logits.

    Examples:
        >>> xploss.OrdinalLoss(reduction="none").grad([[0.0, 0.0, 0.0]], [1])
        array([[-0.5,  0.5,  0. ]])

    References:
        Shi, Cao and Raschka (2023), Deep neural networks for rank-consistent ordinal regression
        based on conditional probabilities.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("target", Domain.BINARY_LABEL, classes=True, ordered=True),
    )
    max_newton_step: ClassVar[float] = math.inf
    """Boosters get the exact curvature, as for the logistic loss."""

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        each = softplus(xp, xp.where(target > 0, -pred, pred))
        return row_sum(xp, xp.where(target < 0, 0.0, each))

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        wrong = Logistic(xp, xp.where(target > 0, -pred, pred)).probability
        return xp.where(target < 0, 0.0, xp.where(target > 0, -wrong, wrong))

    def denominator(self, xp: Namespace, target: Array) -> Array:
        return row_sum(xp, xp.astype(target >= 0, target.dtype))

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of each of the K classes."""
        answers, ones = Logistic(xp, raw), xp.ones_like(raw[..., :1])
        reached = xp.cumulative_prod(answers.probability, axis=-1, include_initial=True)
        return reached * xp.concat([answers.complement, ones], axis=-1)

    def link(self, xp: Namespace, probabilities: Array) -> Array:
        """The logits that give these probabilities."""
        above = xp.flip(xp.cumulative_sum(xp.flip(probabilities, axis=-1), axis=-1), axis=-1)
        return xp.log(above[..., 1:] / probabilities[..., :-1])
