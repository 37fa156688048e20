"""Losses for putting items in order."""

from typing import ClassVar

from xploss._loss.fields import param
from xploss._loss.shapes import Pointwise, Rowwise
from xploss._plan.declarations import Input
from xploss._plan.domains import BINARY_LABEL, NON_NEGATIVE
from xploss.special import row_sum, times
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
        Input("target", BINARY_LABEL),
    )

    def formula(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        shortfall = self._shortfall(xp, pred, other, target)
        return xp.where(shortfall < 0, 0.0, shortfall)  # unlike `relu`, it slopes at 0

    def derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return xp.where(self._shortfall(xp, pred, other, target) < 0, 0.0, -self._label(xp, target))

    def second_derivative(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return xp.zeros_like(pred)

    def derivative_other(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return -self.derivative(xp, pred, other, target)

    def derivative_target(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return xp.where(self._shortfall(xp, pred, other, target) < 0, 0.0, other - pred)

    def _shortfall(self, xp: Namespace, pred: Array, other: Array, target: Array) -> Array:
        return self.margin - self._label(xp, target) * (pred - other)

    def _label(self, xp: Namespace, target: Array) -> Array:
        return xp.where(target == 0, target - 1, target)


class _Allocation:
    """A list's total relevance, shared among its items by the softmax p of their scores.

    The total has no bound, so total · p may be a normal number where p is not. It is therefore
    multiplied in between two square roots of the exponential, which `Softmax` cannot do.
    """

    def __init__(self, xp: Namespace, scores: Array, relevance: Array) -> None:
        self._xp = xp
        peak = xp.max(scores, axis=-1, keepdims=True)
        self._top = scores == peak
        # An infinite peak, as in a list of nothing but padding, would give ∞ − ∞.
        self.half_gap = xp.where(self._top & xp.isinf(peak), 0.0, peak / 2 - scores / 2)
        root = xp.exp(-self.half_gap)
        exp = root * root
        peaks, tail = row_sum(xp, xp.where(self._top, exp, 0.0)), self.of_rest(exp)
        self.rivals = tail + (peaks - 1)
        """1 / p − 1 for a top item."""
        self.total = row_sum(xp, relevance)
        self._scale = 1 / (peaks + tail)
        self._unscaled = self.total * root * root
        self.probability = exp * self._scale
        self.share = self._unscaled * self._scale
        self.dominant = self._top & (self.rivals < 0.5)
        """The item, if there is one, for which 1 − p would cancel."""

    def of_rest(self, x: Array) -> Array:
        """The sum of `x` over the items below the top."""
        return row_sum(self._xp, self._xp.where(self._top, 0.0, x))

    @property
    def share_of_rest(self) -> Array:
        return self.of_rest(self._unscaled) * self._scale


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

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", NON_NEGATIVE))

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        items = _Allocation(xp, pred, target)
        negligible = items.rivals < float(xp.finfo(pred.dtype).eps)
        at_top = xp.where(negligible, items.share_of_rest, items.total * xp.log1p(items.rivals))
        return at_top + 2 * row_sum(xp, times(xp, target, items.half_gap))

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        items = _Allocation(xp, pred, target)
        by_the_rest = items.of_rest(target) - items.share_of_rest
        slope = xp.where(items.dominant, by_the_rest, items.share - target)
        return xp.where(xp.isnan(slope), xp.where(xp.isinf(target), -target, items.total), slope)

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        items = _Allocation(xp, pred, target)
        p = items.probability
        return xp.where(items.dominant, p * items.share_of_rest, items.share * (1 - p))

    def hessian_product(self, xp: Namespace, pred: Array, target: Array, vector: Array) -> Array:
        items = _Allocation(xp, pred, target)
        p = items.probability
        by_the_rest = items.share_of_rest * vector - items.of_rest(items.share * vector)
        centered = vector - row_sum(xp, p * vector)
        return xp.where(items.dominant, p * by_the_rest, items.share * centered)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        items = _Allocation(xp, pred, target)
        return 2 * items.half_gap + xp.log1p(items.rivals)
