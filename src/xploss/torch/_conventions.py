"""The losses whose weights or labels `torch.nn` reads differently. No formula belongs here.

A class here stands behind the module of the same name, in place of the one in `xploss`.
"""

from xploss import losses
from xploss._loss.fields import param
from xploss._loss.loss import Loss
from xploss.typing import Array, Namespace, Param


class _Rescaled(Loss):
    """With torch's `weight`, which multiplies each element but not the mean's denominator."""

    weight: Param | None = param(default=None, ge=0, multiplies=True, kw_only=True)


class BCELoss(_Rescaled, losses.BCELoss):
    pass


class BCEWithLogitsLoss(_Rescaled, losses.BCEWithLogitsLoss):
    pass


class CrossEntropyLoss(losses.CrossEntropyLoss):
    def _counts_class_weights(self, labels: bool) -> bool:
        return labels  # with a dense target, torch divides by the number of rows


class MarginRankingLoss(losses.MarginRankingLoss):
    """Here a label of 0 is a tie, as in torch: the pair costs the margin and has no gradient."""

    def _label(self, xp: Namespace, target: Array) -> Array:
        return target


class MultiMarginLoss(losses.MultiMarginLoss):
    def _counts_class_weights(self, labels: bool) -> bool:
        return False  # torch divides by the number of rows
