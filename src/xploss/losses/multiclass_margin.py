"""Losses of the lead that the target's score has over the other classes'."""

import math
from typing import ClassVar

from xploss._loss import ClassTarget, Multiclass, option, param
from xploss.special import count_at_peak, relu, row_sum, sum_of_others, times
from xploss.typing import Array, Namespace, Param

__all__ = ["MultiMarginLoss", "MulticlassHingeLoss", "MulticlassPerceptronLoss"]


def _shortfall(xp: Namespace, margin: Array, own: Array, rival: Array) -> Array:
    """By how much a score misses a lead of `margin` over a rival's. Equal infinities tie."""
    return margin + xp.where((rival == own) & xp.isinf(own), 0.0, rival - own)


def _violation(xp: Namespace, margin: Array, own: Array, rival: Array) -> Array:
    return relu(xp, _shortfall(xp, margin, own, rival))


def _settled(xp: Namespace, x: Array, trend: Array) -> Array:
    """`x`, where ∞ − ∞ is the infinity that has the sign of `trend`."""
    return xp.where(xp.isnan(x), xp.where(trend < 0, -math.inf, xp.full_like(x, math.inf)), x)


def _count(xp: Namespace, marked: Array, like: Array) -> Array:
    return row_sum(xp, xp.astype(marked, like.dtype))


def _best_except(xp: Namespace, x: Array, excluded: Array) -> Array:
    return xp.max(xp.where(excluded, -math.inf, x), axis=-1, keepdims=True)


class _Leaders:
    """The best scores of each row, and the weight that a dense target gives to their classes.

    Attributes:
        best: The best score.
        top: The classes that have it.
        count: How many they are.
        second: The second score in order, which equals the best if several classes have that.
        leading: The target's sum over the top classes.
        trailing: Its sum over the others, each of which pushes the top classes down.
    """

    def __init__(self, xp: Namespace, x: Array, target: Array) -> None:
        self.best = xp.max(x, axis=-1, keepdims=True)
        self.top = x == self.best
        self.count = count_at_peak(xp, x)
        self.second = xp.where(self.count > 1, self.best, _best_except(xp, x, self.top))
        self.leading = row_sum(xp, xp.where(self.top, target, 0.0))
        self.trailing = row_sum(xp, xp.where(self.top, 0.0, target))


def _share(xp: Namespace, x: Array, total: Array) -> Array:
    return x * (1 / xp.where(total == 0, 1.0, total))


class MulticlassHingeLoss(Multiclass):
    r"""Asks the label's score to lead that of its strongest rival by 1.

    Use it on raw scores for a multiclass support vector machine. A dense target t takes the
    expectation over the labels.

    $$ \ell = \sum_c t_c \max\left(0,\ 1 + \max_{j \ne c} x_j - x_c\right) $$

    On a kink the gradient is the subgradient of least norm, so it is 0 at every minimum. It can be
    a longer one only if three or more classes with unequal targets tie for second place.

    Args:
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.MulticlassHingeLoss().value_and_grad([[2.0, 1.5, 1.25]], [0])
        (np.float64(0.5), array([[-1.,  1.,  0.]]))

    References:
        Crammer and Singer (2001), On the algorithmic implementation of multiclass kernel-based
        vector machines.
    """

    binary_form: ClassVar[str | None] = "HingeLoss"
    _margin: ClassVar[float] = 1.0

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        if target.is_label is None:
            # The loss is linear between kinks, so in this form autodiff finds the same slopes.
            leaders = _Leaders(xp, pred, target.dense)
            slopes, spent = self._dense_slopes(xp, pred, target.dense, leaders)
            below = _shortfall(xp, 0.0, leaders.best, pred)
            return self._margin * (leaders.trailing + spent) + row_sum(xp, times(xp, slopes, below))
        own, rival = target.expect(pred), _best_except(xp, pred, target.is_label)
        return xp.where(self._slopes(xp, own, rival), _shortfall(xp, self._margin, own, rival), 0.0)

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        if target.is_label is None:
            return self._dense_slopes(xp, pred, target.dense, _Leaders(xp, pred, target.dense))[0]
        rival = _best_except(xp, pred, target.is_label)
        strongest = (pred == rival) & ~target.is_label
        pull = xp.astype(self._slopes(xp, target.expect(pred), rival), pred.dtype)
        # The label stands as −∞, and so is counted too if no rival is above that.
        count = count_at_peak(xp, xp.where(target.is_label, -math.inf, pred))
        push = xp.where(strongest, pull / xp.where(rival == -math.inf, count - 1, count), 0.0)
        return xp.where(target.is_label, -pull, push)

    def derivative_target(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        leaders = _Leaders(xp, pred, target.dense)
        rival = xp.where(leaders.top, leaders.second, leaders.best)
        return _violation(xp, self._margin, pred, rival)

    def _slopes(self, xp: Namespace, own: Array, rival: Array) -> Array:
        """Whether a class with this score and this strongest rival has a gradient."""
        return _shortfall(xp, self._margin, own, rival) > 0

    def _dense_slopes(
        self, xp: Namespace, pred: Array, t: Array, leaders: _Leaders
    ) -> tuple[Array, Array]:
        """The gradient, and how much of the leaders' target pushes their rivals down."""
        top, count, trailing = leaders.top, leaders.count, leaders.trailing
        # A lone leader pushes on those who come second, so as to level their slopes. At a lead of
        # exactly 1 it may push with any part of its target.
        second = pred == leaders.second
        rivals, theirs = _count(xp, second, pred), row_sum(xp, xp.where(second, t, 0.0))
        shortfall = _shortfall(xp, 1.0, leaders.best, leaders.second)
        levelling = xp.where(shortfall == 0, (rivals * trailing + theirs) / (rivals + 1), 0.0)
        full = (shortfall > 0) | (levelling > leaders.leading)
        spent = xp.where(full, leaders.leading, levelling)
        claim = xp.where(second, relu(xp, t + _share(xp, spent - theirs, rivals)), 0.0)
        claim = xp.where(rivals == 1, xp.astype(second, t.dtype), claim)
        push = xp.where(count > 1, 0.0, spent) * _share(xp, claim, row_sum(xp, claim))
        # Several leaders level their own slopes, as far as the largest target among them allows.
        most = _best_except(xp, t, ~top)
        uneven = trailing + (leaders.leading - 2 * most)
        own = xp.where(count > 1, xp.minimum(trailing / count, uneven), trailing - spent)
        at_top = xp.where(t == most, own, _share(xp, trailing - own, count - 1))
        return xp.where(top, at_top, push - t), spent


class MulticlassPerceptronLoss(MulticlassHingeLoss):
    r"""`MulticlassHingeLoss` without a margin: how far the label's score is from the best.

    Use it on raw scores, where a gradient step of 1 is the perceptron's update. A dense target t
    takes the expectation over the labels, of the gradient as of the value.

    $$ \ell = \sum_c t_c \left(\max_j x_j - x_c\right) $$

    A tie with the label counts as a mistake, so that a model that starts at zero can train. Rivals
    that tie share a label's gradient evenly.

    Args:
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.MulticlassPerceptronLoss().value_and_grad([[0.0, 0.0, 0.0]], [0])
        (np.float64(0.0), array([[-1. ,  0.5,  0.5]]))

    References:
        Collins (2002), Discriminative training methods for hidden Markov models: theory and
        experiments with perceptron algorithms.
    """

    binary_form: ClassVar[str | None] = "PerceptronLoss"
    _margin: ClassVar[float] = 0.0

    def _slopes(self, xp: Namespace, own: Array, rival: Array) -> Array:
        return rival >= own

    def _dense_slopes(
        self, xp: Namespace, pred: Array, t: Array, leaders: _Leaders
    ) -> tuple[Array, Array]:
        among = xp.where(
            leaders.count > 1, _share(xp, leaders.leading - t, leaders.count - 1) - t, 0.0
        )
        return xp.where(leaders.top, leaders.trailing / leaders.count + among, -t), leaders.leading


class MultiMarginLoss(Multiclass):
    r"""Asks the label's score to lead that of every other class by a margin.

    Use it on raw scores for a multiclass support vector machine in which every rival that comes too
    close is pushed back, not only the strongest. For the label y:

    $$ \ell = \frac{w_y}{C} \sum_{j \ne y} \max(0,\ m + x_j - x_y)^p $$

    With a dense target t, the label's score and weight are their expectations Σ t·x and Σ t·w, and
    class j is a rival to the degree 1 − tⱼ. A rival exactly at the margin adds no gradient.

    Args:
        p: The power, 1 or 2.
        margin: The lead m that the label should have.
        class_weight: The weight w of each class.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.MultiMarginLoss().value_and_grad([[2.0, 1.5, 1.25, 0.0]], [0])
        (np.float64(0.1875), array([[-0.5 ,  0.25,  0.25,  0.  ]]))

    References:
        Weston and Watkins (1999), Support vector machines for multi-class pattern recognition.
    """

    p: int = option(default=1, choices=(1, 2))
    margin: Param = param(default=1.0)
    class_weight: Param | None = param(default=None, ge=0, per_class=True)

    binary_form: ClassVar[str | None] = "HingeLoss"

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        return self._penalty(xp, pred, target, self._weight(target))

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        pushes = self._pushes(xp, pred, target)
        slope = self._against_target(xp, target, pushes)
        if self.p == 1 or target.is_label is not None:
            return slope
        rates = xp.where(pushes == math.inf, 1 - target.dense, 0.0)
        return _settled(xp, slope, rates - target.dense * row_sum(xp, rates))

    def derivative_target(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        large = xp.where(xp.isinf(pred), xp.sign(pred), 0.0) * 2**20
        return _settled(xp, *(self._target_slope(xp, x, target) for x in (pred, large)))

    def _target_slope(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        # A class's target enters the row's weight, its own rivalry, and the score to beat.
        by_weight = self._penalty(xp, pred, target, xp.ones_like(target.total()))
        if self.class_weight is not None:
            by_weight = times(xp, self.class_weight, by_weight)
        violation = self._own_violations(xp, pred, target)
        by_rivalry = times(xp, self._weight(target), violation * (1 / pred.shape[-1]))
        if self.p == 2:
            by_rivalry = times(xp, by_rivalry, violation)
        by_score = times(xp, row_sum(xp, self._pushes(xp, pred, target)), pred)
        return by_weight - by_rivalry - by_score

    def _weight(self, target: ClassTarget) -> Array:
        return target.total() if self.class_weight is None else target.expect(self.class_weight)

    def _violations(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        own = target.expect(pred)
        if target.is_label is None:  # a part of an infinite score is less infinite than the whole
            t = target.dense
            own = xp.where(xp.isinf(pred) & (pred == own) & (t > 0) & (t < 1), 0.0, own)
        return _violation(xp, self.margin, own, pred)

    def _own_violations(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        """`_violations`, accurate even where t = 1, so that the class's score cancels itself."""
        terms, finite = times(xp, target.dense, pred), xp.isfinite(pred)
        largest = xp.abs(terms) == xp.max(xp.abs(terms), axis=-1, keepdims=True)
        own = xp.where(finite, sum_of_others(xp, terms, largest), target.expect(pred))
        rest = xp.where(finite, 1 - target.dense, 1.0) * pred
        return _violation(xp, self.margin, own, rest)

    def _shares(self, xp: Namespace, target: ClassTarget, weight: Array, x: Array) -> Array:
        """weight · (1 − t) · x / C, with the weight last, since it may be near underflow."""
        if target.is_label is None:
            x = times(xp, 1 - target.dense, x)
        else:
            x = xp.where(target.is_label, 0.0, x)
        return times(xp, weight, x * (1 / x.shape[-1]))

    def _penalty(self, xp: Namespace, pred: Array, target: ClassTarget, weight: Array) -> Array:
        violation = self._violations(xp, pred, target)
        shares = self._shares(xp, target, weight, violation)
        return row_sum(xp, shares if self.p == 1 else times(xp, shares, violation))

    def _active_shares(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        active = xp.astype(self._violations(xp, pred, target) > 0, pred.dtype)
        return self._shares(xp, target, self._weight(target), active)

    def _pushes(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        """The derivative for each rival's violation."""
        if self.p == 1:
            return self._active_shares(xp, pred, target)
        violation = self._violations(xp, pred, target)
        return 2 * self._shares(xp, target, self._weight(target), violation)

    def _against_target(self, xp: Namespace, target: ClassTarget, pushes: Array) -> Array:
        """The chain rule from the violations to the scores."""
        total = row_sum(xp, pushes)
        if target.is_label is None:
            return pushes - times(xp, target.dense, total)
        return xp.where(target.is_label, -total, pushes)
