"""Losses for putting items in order."""

import math
from typing import ClassVar

from xploss._loss import Domain, Input, Pointwise, Rowwise, param
from xploss.special import Softmax, row_sum, times, times_exp
from xploss.typing import Array, Namespace, Param

__all__ = ["ListwiseSoftmaxLoss", "MarginRankingLoss"]


class MarginRankingLoss(Pointwise):
    r"""Asks one score of each pair to lead the other by a margin.

    Use it to learn from pairwise preferences. Its inputs are `pred`, `other` and a `target` y,
    which is 1 if `pred` should be the higher, and −1 or 0 if `other` should. A lead of exactly the
    margin still has a gradient, so a model that starts with equal scores can train.

    $$ \ell = \max(0, m - y\,(x_1 - x_2)) $$

    Args:
        margin: The lead m beyond which a pair costs nothing.

    Examples:
        >>> xploss.MarginRankingLoss(1.0, reduction="none")([3.0, 3.0], [2.5, 2.5], [1, -1])
        array([0.5, 1.5])

    References:
        Joachims (2002), Optimizing search engines using clickthrough data.
    """

    margin: Param = param(default=0.0)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("other", predicted=True),
        Input("target", Domain.BINARY_LABEL),
    )

    def formula(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        shortfall = self._shortfall(xp, pred, other, target)
        return xp.where(shortfall < 0, 0.0, shortfall)  # unlike `relu`, it slopes at 0

    def derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return xp.where(self._shortfall(xp, pred, other, target) < 0, 0.0, -self._label(xp, target))

    def derivative_other(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return -self.derivative(xp, pred, other, target)

    def derivative_target(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return xp.where(self._shortfall(xp, pred, other, target) < 0, 0.0, other - pred)

    def _shortfall(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return self.margin - self._label(xp, target) * (pred - other)

    def _label(self, xp: Namespace, target: Array) -> Array:
        return xp.where(target == 0, target - 1, target)


class ListwiseSoftmaxLoss(Rowwise):
    r"""The cross-entropy between the relevance of a list's items and the softmax of their scores.

    Use it to learn to rank whole lists. The target y is each item's relevance, which is at least 0
    and need not sum to 1. Pad a short list with scores of −∞ and a relevance of 0.

    $$ \ell = -\sum_i y_i \log \operatorname{softmax}(x)_i $$

    Args:
        axis: The axis along each list.

    Examples:
        >>> xploss.ListwiseSoftmaxLoss().value_and_grad([[1.0, 1.0, -float("inf")]], [[2, 0, 0]])
        (np.float64(1.3862943611198906), array([[-1.,  1.,  0.]]))

    References:
        Cao, Qin, Liu, Tsai and Li (2007), Learning to rank: from pairwise approach to listwise
        approach.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", padding=-math.inf),
        Input("target", Domain.NON_NEGATIVE, padding=0),
    )
    compares_items: ClassVar[bool] = True

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        softmax, total, share = self._allot(xp, pred, target)
        # log(1 + rest) is the share of the other items, which does not underflow with it.
        negligible = softmax.rest < float(xp.finfo(pred.dtype).eps)
        of_rest = row_sum(xp, xp.where(softmax.top, 0.0, share))
        at_top = xp.where(negligible, of_rest, total * xp.log1p(softmax.rest))
        return at_top + 2 * row_sum(xp, times(xp, target, self._half_gap(xp, softmax, pred)))

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        softmax, total, share = self._allot(xp, pred, target)
        # The slopes sum to 0, which gives that of an item whose own would cancel.
        dominant = softmax.top & (softmax.rest < 0.5)
        slope = xp.where(dominant, 0.0, share - target)
        slope = xp.where(dominant, -row_sum(xp, slope), slope)
        return xp.where(total == math.inf, xp.where(target == total, -total, total), slope)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        softmax, *_ = self._allot(xp, pred, target)
        return 2 * self._half_gap(xp, softmax, pred) + xp.log1p(softmax.rest)

    def _half_gap(self, xp: Namespace, softmax: Softmax, pred: Array) -> Array:
        """Half of each score's distance from the best, which whole could overflow."""
        return xp.where(softmax.top & xp.isinf(pred), 0.0, softmax.peak / 2 - pred / 2)

    def _allot(self, xp: Namespace, pred: Array, target: Array) -> tuple[Softmax, Array, Array]:
        """The softmax p, the total relevance, and their product, which outlasts p's range."""
        # A list of nothing but padding would have no softmax.
        softmax = Softmax(xp, xp.where(pred == -math.inf, -float(xp.finfo(pred.dtype).max), pred))
        total = row_sum(xp, target)
        return softmax, total, times_exp(xp, total, softmax.log_probability)
