"""Losses over all pairs of a batch of embeddings, in memory that is linear in the batch."""

import math
from typing import ClassVar

from xploss._loss import AllPairs, ClassTarget, Comparison, Input, Multiclass, Pairs, param
from xploss.losses.cross_entropy import CrossEntropyLoss
from xploss.special import Softmax, log_softmax, row_sum, sigmoid, softplus
from xploss.typing import Array, Namespace, Param

__all__ = ["CLIPLoss", "InfoNCELoss", "NTXentLoss", "SigLIPLoss", "SupConLoss"]


class _MatchingBothWays(Multiclass):
    """With each column's log-sum-exp c, the rows add up to the cross-entropies of both directions.

    That is because log Σ exp(s) is the least value of c − 1 + Σ exp(s − c), a sum over the rows.
    """

    column_totals: Param | None = param(default=None, per_class=True)

    inputs: ClassVar[tuple[Input, ...]] = (*Multiclass.inputs, Input("column_loss", per_row=True))

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget, loss: Array) -> Array:
        gap = target.expect(pred) - target.expect(self.column_totals)
        others = row_sum(xp, xp.where(target.is_label, 0.0, xp.exp(pred - self.column_totals)))
        return others + (xp.expm1(gap) - gap) - target.expect(log_softmax(xp, pred))

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget, loss: Array) -> Array:
        # The gap is also minus the column's loss, which has not lost its digits to a difference.
        softmax = Softmax(xp, pred)
        own = xp.expm1(-loss) - softmax.at(target.expect(pred)).complement
        others = softmax.probability + xp.exp(pred - self.column_totals)
        return xp.where(target.is_label, own, others)


class _EachPair(Multiclass):
    """The logistic losses of one row of scores."""

    bias: Param = param(default=0.0)

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        score = pred + self.bias
        return row_sum(xp, softplus(xp, xp.where(target.is_label, -score, score)))


class _InGroups(Multiclass):
    """A loss of an anchor's positives, which are the `count` other members of its `group`.

    The label is there only to be checked. `groups` has a number in its place for each sample.
    """

    groups: Param | None = param(default=None, per_class=True)

    inputs: ClassVar[tuple[Input, ...]] = (
        *Multiclass.inputs,
        Input("group", per_row=True),
        Input("count", per_row=True),
        Input("labels", per_row=True, integer=True),
    )

    def _positive(self, target: ClassTarget, group: Array) -> Array:
        return (self.groups == group) & ~target.is_label  # type: ignore[operator]

    def _without(self, xp: Namespace, pred: Array, left_out: Array) -> Array:
        """The scores, with some too low to count. With −∞, a row of no others would be NaN."""
        return xp.where(left_out, float(xp.finfo(pred.dtype).min) / 2, pred)


class _AgainstAll(_InGroups):
    """The mean over the positives, each of which competes with every other sample."""

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget, *inputs: Array) -> Array:
        (group, count, _), log_p = inputs, log_softmax(xp, self._without(xp, pred, target.is_label))
        total = row_sum(xp, xp.where(self._positive(target, group), -log_p, 0.0))
        return total / xp.clip(count, min=1.0)

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget, *inputs: Array) -> Array:
        (group, count, _), softmax = inputs, Softmax(xp, self._without(xp, pred, target.is_label))
        p, share = softmax.probability, 1 / xp.clip(count, min=1.0)
        shortfall = xp.where(count == 1, -softmax.complement, p - share)
        return xp.where(self._positive(target, group), shortfall, p * xp.clip(count, max=1.0))

    def denominator(self, xp: Namespace, target: ClassTarget, *inputs: Array) -> Array:
        return xp.clip(inputs[1], max=1.0)


class _AgainstNegatives(_InGroups):
    """The sum over the positives, each of which competes with the negatives alone."""

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget, *inputs: Array) -> Array:
        return row_sum(xp, softplus(xp, self._log_odds(xp, pred, target, inputs[0])))

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget, *inputs: Array) -> Array:
        wrong = sigmoid(xp, self._log_odds(xp, pred, target, inputs[0]))
        same = self.groups == inputs[0]
        pushed = Softmax(xp, self._without(xp, pred, same)).probability * row_sum(xp, wrong)
        return xp.where(same, -wrong, pushed)

    def denominator(self, xp: Namespace, target: ClassTarget, *inputs: Array) -> Array:
        return inputs[1]

    def _log_odds(self, xp: Namespace, pred: Array, target: ClassTarget, group: Array) -> Array:
        """Of the negatives against each positive, and −∞ elsewhere."""
        negatives = Softmax(xp, self._without(xp, pred, self.groups == group))
        log_odds = (negatives.peak - pred) + xp.log1p(negatives.rest)
        return xp.where(self._positive(target, group), log_odds, -math.inf)


_CROSS_ENTROPY, _BOTH_WAYS, _EACH_PAIR = CrossEntropyLoss(), _MatchingBothWays(), _EachPair()
_AGAINST_ALL, _AGAINST_NEGATIVES = _AgainstAll(), _AgainstNegatives()


class InfoNCELoss(AllPairs):
    r"""The cross-entropy of finding each query's own key among all the keys.

    Use it to train embeddings for retrieval. `queries` has shape `(N, D)` and `keys` `(M, D)`. Key
    i matches query i, and any keys after the first N are further negatives. A masked pair is no
    negative either, whereas `sample_weight` weighs only its query. The optional `key_ids` has an
    integer for each key, and a key with the id of a query's own key is no negative of that query.

    $$ \ell_i = -\log \frac{\exp s_{ii}}{\sum_j \exp s_{ij}}, \quad
       s_{ij} = \frac{\cos(q_i, k_j)}{\tau} $$

    Args:
        temperature: τ, which can be trained.
        block_size: The most rows of scores that exist at once. By default some hundreds.

    Examples:
        >>> loss = xploss.InfoNCELoss(temperature=1.0)
        >>> round(float(loss([[2.0, 0.0]], [[1.0, 0.0], [0.0, 3.0]])), 4)
        0.3133

    References:
        van den Oord, Li and Vinyals (2018), Representation learning with contrastive predictive
        coding.
    """

    def comparisons(self, xp: Namespace, pairs: Pairs) -> list[Comparison]:
        return [Comparison(_CROSS_ENTROPY, "queries", "keys")]


class CLIPLoss(AllPairs):
    r"""The mean of `InfoNCELoss` in both directions.

    Use it to align two kinds of embedding, such as of images and their captions. Its inputs are
    those of `InfoNCELoss`. A key after the first N is a negative, but looks for no query.

    $$ \ell_i = -\frac12 \log \frac{\exp s_{ii}}{\sum_j \exp s_{ij}}
       - \frac12 \log \frac{\exp s_{ii}}{\sum_j \exp s_{ji}}, \quad
       s_{ij} = \frac{\cos(q_i, k_j)}{\tau} $$

    Args:
        temperature: τ, which can be trained.
        block_size: The most rows of scores that exist at once. By default some hundreds.

    Examples:
        >>> images = captions = [[1.0, 0.0], [0.0, 1.0]]
        >>> round(float(xploss.CLIPLoss(temperature=1.0)(images, captions)), 4)
        0.3133

    References:
        Radford et al. (2021), Learning transferable visual models from natural language
        supervision.
    """

    def comparisons(self, xp: Namespace, pairs: Pairs) -> list[Comparison]:
        backward = Comparison(_CROSS_ENTROPY, "keys", "queries")
        if not pairs.count_alike:
            forward = Comparison(_CROSS_ENTROPY, "queries", "keys")
            return [x._replace(share=0.5) for x in (forward, backward)]
        # Both directions can then share the products of their gradients.
        queries, keys, loss = pairs.scaled["queries"], pairs.scaled["keys"], pairs.losses(backward)
        totals = loss + xp.sum(queries * keys[: pairs.count, :], axis=-1)
        columns = {
            "column_loss": loss,
            "column_totals": pairs.padded(totals, keys.shape[0], math.inf),
        }
        return [Comparison(_BOTH_WAYS, "queries", "keys", 0.5, columns)]


class SigLIPLoss(AllPairs):
    r"""The logistic loss of telling, for every query and key, whether they match.

    Use it like `CLIPLoss`, above all with small batches. Its inputs are those of `InfoNCELoss`.

    $$ \ell_i = -\log \sigma(s_{ii}) - \sum_{j \ne i} \log \sigma(-s_{ij}), \quad
       s_{ij} = \frac{\cos(q_i, k_j)}{\tau} + b $$

    Args:
        temperature: τ, which can be trained.
        bias: b, which can be trained. It starts low, because most pairs do not match.
        block_size: The most rows of scores that exist at once. By default some hundreds.

    Examples:
        >>> images = captions = [[1.0, 0.0], [0.0, 1.0]]
        >>> round(float(xploss.SigLIPLoss()(images, captions)), 4)
        0.6932

    References:
        Zhai, Mustafa, Kolesnikov and Beyer (2023), Sigmoid loss for language image pre-training.
    """

    temperature: Param = param(default=0.1, gt=0)
    bias: Param = param(default=-10.0)

    def comparisons(self, xp: Namespace, pairs: Pairs) -> list[Comparison]:
        return [Comparison(_EACH_PAIR, "queries", "keys")]


class _Labelled(AllPairs):
    inputs: ClassVar[tuple[Input, ...]] = (
        Input("embeddings", axes=("samples", "features")),
        Input("labels", integer=True, axes=("samples",)),
    )

    def _in_groups(self, xp: Namespace, pairs: Pairs, loss: _InGroups) -> Comparison:
        labels = pairs.inputs["labels"]
        # The search takes neither NaN nor, in torch, every kind of integer. The row loss checks
        # the labels, so what a bad one turns into does not matter.
        keys = xp.astype(labels, xp.arange(0).dtype)
        # A label's rank is small enough to be exact as a float.
        groups = pairs.masked(xp.astype(xp.searchsorted(xp.sort(keys), keys), pairs.dtype), -1.0)
        first, last = (xp.searchsorted(xp.sort(groups), groups, side=x) for x in ("left", "right"))
        count = xp.astype(last - first - 1, pairs.dtype)
        operands = {"groups": groups, "group": groups, "count": count, "labels": labels}
        return Comparison(loss, "embeddings", "embeddings", operands=operands)


class SupConLoss(_Labelled):
    r"""Draws each embedding towards all others of its label, and away from the rest.

    Use it to learn embeddings from class labels. `embeddings` has shape `(N, D)`, and `labels` has
    an integer for each. An anchor's positives P are the other samples with its label, and one that
    has none is left out. A masked sample is no positive or negative either, whereas
    `sample_weight` weighs only its anchor.

    $$ \ell_i = -\frac{1}{|P_i|} \sum_{p \in P_i} \log
       \frac{\exp s_{ip}}{\sum_{j \ne i} \exp s_{ij}}, \quad
       s_{ij} = \frac{\cos(x_i, x_j)}{\tau} $$

    Args:
        temperature: τ, which can be trained.
        block_size: The most rows of scores that exist at once. By default some hundreds.

    Examples:
        >>> loss = xploss.SupConLoss(temperature=1.0, reduction="none")
        >>> loss([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]], [7, 7, 9]).round(4)
        array([0.3133, 0.3133, 0.    ])

    References:
        Khosla et al. (2020), Supervised contrastive learning.
    """

    temperature: Param = param(default=0.1, gt=0)

    def comparisons(self, xp: Namespace, pairs: Pairs) -> list[Comparison]:
        return [self._in_groups(xp, pairs, _AGAINST_ALL)]


class NTXentLoss(_Labelled):
    r"""The cross-entropy of each positive pair against its anchor's negatives.

    Use it for self-supervised learning, with one label for all the views of a sample. Its inputs
    are those of `SupConLoss`, and with two views the losses are equal. The negatives N are the
    samples with another label. The mean is over the positive pairs.

    $$ \ell_i = -\sum_{p \in P_i} \log
       \frac{\exp s_{ip}}{\exp s_{ip} + \sum_{n \in N_i} \exp s_{in}}, \quad
       s_{ij} = \frac{\cos(x_i, x_j)}{\tau} $$

    Args:
        temperature: τ, which can be trained.
        block_size: The most rows of scores that exist at once. By default some hundreds.

    Examples:
        >>> views = [[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]
        >>> round(float(xploss.NTXentLoss(temperature=1.0)(views, [0, 1, 0, 1])), 4)
        0.5514

    References:
        Chen, Kornblith, Norouzi and Hinton (2020), A simple framework for contrastive learning of
        visual representations.
    """

    def comparisons(self, xp: Namespace, pairs: Pairs) -> list[Comparison]:
        return [self._in_groups(xp, pairs, _AGAINST_NEGATIVES)]
