"""The figures of a row of logits that `LinearHead.statistics` gives, each written as a loss."""

import math

from xploss._loss import ClassTarget, Multiclass, param
from xploss.losses.cross_entropy import CrossEntropyLoss
from xploss.special import Softmax, row_sum, times
from xploss.typing import Array, Namespace, Param


class Entropy(CrossEntropyLoss):
    """The entropy of the softmax of the capped logits. The target only masks."""

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        return row_sum(xp, self._of_classes(xp, Softmax(xp, self._capped(xp, pred))))

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        softmax = Softmax(xp, capped := self._capped(xp, pred))
        grad = self._of_classes(xp, softmax) - softmax.probability * self.formula(xp, pred, target)
        return grad if self.softcap is None else grad * (1 - (capped / self.softcap) ** 2)

    def _of_classes(self, xp: Namespace, softmax: Softmax) -> Array:
        return times(xp, softmax.probability, -softmax.log_probability)


class Prediction(Multiclass):
    """The least of `numbers` among the classes with the largest logit. The target only masks."""

    numbers: Param | None = param(default=None, per_class=True)

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        top = pred >= xp.max(pred, axis=-1, keepdims=True)
        return xp.min(xp.where(top, self.numbers, math.inf), axis=-1, keepdims=True)
