"""The losses whose weights or labels `torch.nn` reads differently. No formula belongs here.

A class here stands behind the module of the same name, in place of the one in `xploss`. Its
docstring becomes a note in the module's.
"""

from xploss import losses
from xploss._loss.fields import param
from xploss._loss.loss import Loss
from xploss._plan.arguments import ClassTarget
from xploss.typing import Array, Namespace, Param


class _Rescaled(Loss):
    weight: Param | None = param(default=None, ge=0, multiplies=True, kw_only=True)


class BCELoss(_Rescaled, losses.BCELoss):
    """`weight` multiplies the terms, and does not change the mean's denominator."""


class BCEWithLogitsLoss(_Rescaled, losses.BCEWithLogitsLoss):
    """`weight` multiplies the terms, and does not change the mean's denominator."""


class CrossEntropyLoss(losses.CrossEntropyLoss):
    """With a dense target, the mean is over the number of rows, whatever `weight` is."""

    def denominator(self, xp: Namespace, target: ClassTarget, *others: Array) -> Array | None:
        return None if target.is_label is None else super().denominator(xp, target)


class MarginRankingLoss(losses.MarginRankingLoss):
    """Here a label of 0 is a tie, as in torch: the pair costs the margin and has no gradient."""

    def _label(self, xp: Namespace, target: Array) -> Array:
        return target


class MultiMarginLoss(losses.MultiMarginLoss):
    """The mean is over the number of rows, whatever `weight` is."""

    def denominator(self, xp: Namespace, target: ClassTarget, *others: Array) -> None:
        return None
