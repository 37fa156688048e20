"""The loss of the sparsemax, which sorts each row."""

import math
from typing import ClassVar

from xploss._graph.ordered import places, previous, running_sum, sort
from xploss._loss import ClassTarget, Multiclass
from xploss.special import row_sum, sum_of_others
from xploss.typing import Array, Namespace


class _Sparsemax:
    """The point of the probability simplex that is nearest to each row of `x`: max(0, x − τ).

    Attributes:
        support: The classes whose probability is not 0.
        size: How many they are.
        probability: The point itself.
        shortfall: max(0, τ − x).
        top: The class that holds most of the probability, if one does.
    """

    def __init__(self, xp: Namespace, x: Array) -> None:
        lowest = self._lowest_of_support(xp, x)
        self.support = x >= lowest
        self.size = row_sum(xp, xp.astype(self.support, x.dtype))
        # Measured from the lowest score, not the highest, a small probability keeps its digits.
        height = xp.where(self.support & (lowest == math.inf), 0.0, x - lowest)
        excess = height + (1 - row_sum(xp, xp.where(self.support, height, 0.0))) / self.size
        self.probability = xp.where(self.support, excess, 0.0)
        self.shortfall = xp.where(self.support, 0.0, -excess)
        self.top = self.probability > 0.5

    @staticmethod
    def _lowest_of_support(xp: Namespace, x: Array) -> Array:
        """The lowest score that the higher ones exceed by less than 1 in all."""
        scores = -sort(xp, -x)
        higher = xp.astype(places(xp, scores), x.dtype)
        before = previous(xp, scores, 0.0)
        # Steps between neighbours are never negative, so their running sum cannot cancel.
        steps = xp.where((before == scores) | (higher == 0), 0.0, before - scores)
        inside = running_sum(xp, higher * steps) < 1
        return xp.min(xp.where(inside, scores, math.inf), axis=-1, keepdims=True)


class SparsemaxLoss(Multiclass):
    r"""The loss whose gradient is sparsemax(x) − t, as the cross-entropy's is softmax(x) − t.

    Use it on logits when predicted probabilities should be exactly 0 for unlikely classes. It is 0
    once the label leads by 1. With p = sparsemax(x), the nearest point of the probability simplex:

    $$ \ell = \sum_c t_c \left(p \cdot x - \tfrac12 \|p\|^2 - x_c + \tfrac12 t_c\right) $$

    For a target that sums to 1 this is the paper's loss, which is 0 where p = t. A logit of −∞
    rules its class out.

    Args:
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.SparsemaxLoss().value_and_grad([[1.0, 0.5, -2.0]], [0])
        (np.float64(0.0625), array([[-0.25,  0.25,  0.  ]]))

    References:
        Martins and Astudillo (2016), From softmax to sparsemax: a sparse model of attention and
        multi-label classification.
    """

    binary_form: ClassVar[str | None] = "ModifiedHuberLoss"

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        sparsemax, t = _Sparsemax(xp, pred), target.dense
        p = sparsemax.probability
        # The second form would cancel where p and t are both near 1.
        twice = xp.where(
            sparsemax.top,
            (1 - p) ** 2 + row_sum(xp, xp.where(sparsemax.top, 0.0, p * p)) - (1 - t),
            row_sum(xp, p * p) - 2 * p + t,
        )
        return target.expect(twice / 2 + sparsemax.shortfall)

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        sparsemax, t = _Sparsemax(xp, pred), target.dense
        p = sparsemax.probability
        if target.is_label is not None:
            return p - t
        return sum_of_others(xp, t, sparsemax.top) * p - t * (1 - p)

    def second_derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        sparsemax = _Sparsemax(xp, pred)
        return xp.where(sparsemax.support, target.total() * (1 - 1 / sparsemax.size), 0.0)

    def hessian_product(
        self, xp: Namespace, pred: Array, target: ClassTarget, vector: Array
    ) -> Array:
        sparsemax = _Sparsemax(xp, pred)
        mean = row_sum(xp, xp.where(sparsemax.support, vector, 0.0)) / sparsemax.size
        return xp.where(sparsemax.support, target.total() * (vector - mean), 0.0)

    def derivative_target(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        sparsemax = _Sparsemax(xp, pred)
        p = sparsemax.probability
        return row_sum(xp, p * p) / 2 + sparsemax.shortfall + (target.dense - p)

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of each class."""
        return _Sparsemax(xp, raw).probability
