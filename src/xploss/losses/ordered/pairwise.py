"""A loss over the pairs within each list, by a scan that holds one item's pairs at a time."""

import math
from collections.abc import Callable
from typing import ClassVar

from xploss._graph.ordered import Rows, places, previous, put, rank, running_max, scan, take
from xploss._loss import Pooled
from xploss._loss.fields import at_least_one, option
from xploss.special import row_sum, sigmoid, softplus
from xploss.typing import Array, Namespace

_LARGEST_UNSCALED = 32
"""Up to this relevance, no list's total gain is near overflow."""


def _add(xp: Namespace, total: Array, excess: Array, x: Array) -> Rows:
    """A step of Kahan's sum, whose error does not grow with the length of the list."""
    term = x - excess
    grown = total + term
    return grown, xp.where(xp.isinf(grown), 0.0, (grown - total) - term)


class PairwiseLogisticLoss(Pooled):
    r"""The logistic loss of each pair of a list's items that differ in relevance, as in RankNet.

    Use it to learn to rank. The target y is each item's relevance. The mean is over the pairs, and
    `"none"` gives each list's sum. Mask the padding of a short list with `where`. The time grows
    with the number of pairs, so a list may have at most 100,000 items, padding included.

    $$ \ell = \sum_{i,j:\ y_i > y_j} \lambda_{ij} \log\left(1 + e^{x_j - x_i}\right) $$

    Args:
        lambdaweight: None for λ = 1. `"dcg"` and `"ndcg"` give LambdaRank, where λ is the change in
            that metric if the two swapped ranks, with gain 2ʸ − 1 and discount 1 / log₂(1 + rank).
        topn: The last rank that counts in that metric, or None for all.
        axis: The axis along each list.

    Examples:
        >>> xploss.PairwiseLogisticLoss().value_and_grad([[0.0, 0.0]], [[1, 3]])
        (np.float64(0.6931471805599453), array([[ 0.5, -0.5]]))

    References:
        Burges (2010), From RankNet to LambdaRank to LambdaMART: an overview.
    """

    lambdaweight: str | None = option(default=None, choices=(None, "dcg", "ndcg"))
    topn: int | None = option(default=None, convert=at_least_one)
    axis = -1

    compares_items: ClassVar[bool] = True
    longest_row: ClassVar[int | None] = 100_000
    """Such a list has 10¹⁰ pairs, which take some seconds. A kernel cannot be interrupted."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.topn and not self.lambdaweight:
            raise ValueError(f'{type(self).__name__}: topn needs lambdaweight="ndcg" or "dcg".')

    def formula(self, xp: Namespace, *inputs: Array) -> Array:
        return row_sum(xp, self._loss_and_slope(xp, *inputs)[0])

    def derivative(self, xp: Namespace, *inputs: Array) -> Array:
        return self._loss_and_slope(xp, *inputs)[1]

    def second_derivative(self, xp: Namespace, *inputs: Array) -> Array:
        return self._over_pairs(xp, 1, lambda i, _, z: [sigmoid(xp, z) * sigmoid(xp, -z)], *inputs)[
            0
        ]

    def hessian_product(self, xp: Namespace, *inputs: Array) -> Array:
        def terms(i: Array, _: Array, z: Array) -> Rows:
            return [sigmoid(xp, z) * sigmoid(xp, -z) * (inputs[-1] - take(xp, inputs[-1], i))]

        return self._over_pairs(xp, 1, terms, *inputs[:-1])[0]

    def denominator(self, xp: Namespace, target: Array, weight: Array) -> Array:
        """In order of relevance, an item pairs with all those before the first of its equals."""
        relevance = xp.where(weight > 0, target, math.inf)
        ranks = rank(xp, relevance)
        relevance = put(xp, relevance, ranks)
        starts = relevance != previous(xp, relevance, math.nan)
        lower = running_max(xp, xp.where(starts, places(xp, relevance), 0))
        return row_sum(xp, weight * xp.astype(take(xp, lower, ranks), weight.dtype))

    def _loss_and_slope(self, xp: Namespace, *inputs: Array) -> Rows:
        def terms(_: Array, wins: Array, z: Array) -> Rows:
            slope = sigmoid(xp, z)
            return [xp.where(wins, softplus(xp, z), 0.0), xp.where(wins, -slope, slope)]

        return self._over_pairs(xp, 2, terms, *inputs)

    def _over_pairs(
        self, xp: Namespace, count: int, terms: Callable[..., Rows], *inputs: Array
    ) -> Rows:
        """For each item, the weighted sums of `terms(i, wins, z)` over the other items i.

        `wins` says whether it is the more relevant, and `z` by how much the other of the two leads.
        """
        pred, target, weight = inputs
        relevance = xp.where(weight > 0, target, math.nan)  # which pairs with nothing
        factors = self._gains_and_discounts(xp, *inputs) if self.lambdaweight else []

        def step(i: Array, totals: Rows) -> tuple[Rows, Rows]:
            other = take(xp, relevance, i)
            wins = relevance > other
            paired = wins | (relevance < other)
            lead = xp.where(paired, pred - take(xp, pred, i), 0.0)
            scale = math.prod(xp.abs(x - take(xp, x, i)) for x in factors)
            # torch.jit cannot trace the `&` of a tensor and a Python bool.
            counts = paired & (scale != 0) if factors else paired
            following: list[Array] = []
            for k, x in enumerate(terms(i, wins, xp.where(wins, -lead, lead))):
                term = xp.where(counts, scale * x, 0.0)
                following += _add(xp, totals[2 * k], totals[2 * k + 1], term)
            return following, []

        start, real = [xp.zeros_like(pred)] * 2 * count, ~xp.isnan(relevance)
        return scan(xp, step, start, like=pred, over=pred, needed=real)[0][::2]

    def _gains_and_discounts(
        self, xp: Namespace, pred: Array, target: Array, weight: Array
    ) -> Rows:
        def discounts(scores: Array) -> Array:
            ranks = rank(xp, xp.where(weight > 0, -scores, math.inf))
            discount = math.log(2) / xp.log(xp.astype(ranks, pred.dtype) + 2)
            return discount if self.topn is None else xp.where(ranks < self.topn, discount, 0.0)

        gains = weight * xp.expm1(target * math.log(2))
        if self.lambdaweight == "ndcg":
            # Only their ratios matter here, so large gains are measured by the largest.
            peak = xp.max(xp.where(weight > 0, target, 0.0), axis=-1, keepdims=True)
            scaled = xp.exp((target - peak) * math.log(2)) - xp.exp(-peak * math.log(2))
            gains = xp.where(peak > _LARGEST_UNSCALED, weight * scaled, gains)
            ideal = row_sum(xp, gains * discounts(target))
            gains = gains / xp.where(ideal == 0, math.inf, ideal)
        return gains, discounts(pred)
