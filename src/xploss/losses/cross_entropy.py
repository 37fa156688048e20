"""The softmax cross-entropy."""

import math
from typing import ClassVar

from xploss._loss import ClassTarget, Multiclass, param
from xploss.losses._links import class_probabilities
from xploss.special import Softmax, log_softmax, logsumexp, row_sum, sum_of_others, times
from xploss.typing import Array, Namespace, Param

__all__ = ["CrossEntropyLoss"]


class CrossEntropyLoss(Multiclass):
    r"""The cross-entropy between a target distribution and the softmax of logits.

    Use it for classification into one of C classes. The target is integer labels, or a probability
    for each class. A logit of −∞ rules its class out.

    $$ \ell = -\sum_c w_c \left((1 - \varepsilon)\, t_c + \frac{\varepsilon}{C}\right)
       \log \operatorname{softmax}(x)_c $$

    Args:
        class_weight: The weight w of each class.
        label_smoothing: The share ε of each target that is spread evenly over the classes.
        z_loss: The weight of a further term, (log Σ exp x)², which keeps the logits from drifting
            together. It is multiplied by the row's Σ w t.
        softcap: With a number c, each logit is first replaced by c · tanh(x / c), so that even −∞
            rules nothing out.
        axis: The axis of the classes.
        ignore_index: A label that masks its row.

    Examples:
        >>> xploss.CrossEntropyLoss().value_and_grad([[2.0, 2.0]], [0])
        (np.float64(0.6931471805599453), array([[-0.5,  0.5]]))

    References:
        Bridle (1990), Probabilistic interpretation of feedforward classification network outputs.
        Szegedy et al. (2016), Rethinking the Inception architecture for computer vision.
        Chowdhery et al. (2022), PaLM: scaling language modeling with pathways.
    """

    class_weight: Param | None = param(default=None, ge=0, per_class=True)
    label_smoothing: Param = param(default=0.0, ge=0, le=1, neutral=0.0)
    z_loss: Param = param(default=0.0, ge=0, neutral=0.0, kw_only=True)
    softcap: Param | None = param(default=None, gt=0, kw_only=True)

    binary_form: ClassVar[str | None] = "BCEWithLogitsLoss"
    max_newton_step: ClassVar[float] = math.inf
    """Boosters get the exact curvature, as from their own objective."""

    def formula(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        pred = self._capped(xp, pred)
        value = self._cross_entropy(xp, pred, target)
        if self.z_loss is None:
            return value
        return value + times(xp, self.z_loss * self._target_mass(target), logsumexp(xp, pred) ** 2)

    def derivative(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        capped = self._capped(xp, pred)
        slope = self._slope(xp, capped, target)
        if self.z_loss is not None:
            pull = times(xp, 2 * self.z_loss * self._target_mass(target), logsumexp(xp, capped))
            slope = slope + times(xp, Softmax(xp, capped).probability, pull)
        if self.softcap is None:
            return slope
        return slope * (1 - xp.tanh(pred * (1 / self.softcap)) ** 2)

    def derivative_target(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        pred = self._capped(xp, pred)
        slope = self._surprisal(xp, pred)
        if self.label_smoothing is not None:
            slope = times(xp, 1 - self.label_smoothing, slope)
        if self.z_loss is None:
            return slope
        weight = self.z_loss if self.class_weight is None else self.z_loss * self.class_weight
        return slope + times(xp, weight, logsumexp(xp, pred) ** 2)

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of each class, with the class weights and smoothing undone."""
        logits = self._capped(xp, raw)
        return class_probabilities(xp, logits, self.class_weight, self.label_smoothing)

    def _capped(self, xp: Namespace, x: Array) -> Array:
        return x if self.softcap is None else self.softcap * xp.tanh(x * (1 / self.softcap))

    def _cross_entropy(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        if target.is_label is None:
            on_target = target.expect(self._surprisal(xp, pred))
        else:
            on_target = -target.expect(log_softmax(xp, pred))
            if self.class_weight is not None:
                on_target = times(xp, self._target_mass(target), on_target)
        if self.label_smoothing is None:
            return on_target
        share = self.label_smoothing / pred.shape[-1]
        spread = row_sum(xp, times(xp, share, self._surprisal(xp, pred)))
        return times(xp, 1 - self.label_smoothing, on_target) + spread

    def _slope(self, xp: Namespace, pred: Array, target: ClassTarget) -> Array:
        # mass · p − weight, rearranged so that nothing cancels where p is near 1.
        softmax = Softmax(xp, pred)
        weights = xp.ones_like(pred) if self.class_weight is None else self.class_weight
        if target.is_label is None:
            own = target.dense * weights
            others = sum_of_others(xp, own, softmax.top)
            on_target = others * softmax.probability - own * softmax.complement
        else:
            missing = target.expect(softmax.complement)
            on_target = xp.where(target.is_label, -missing, softmax.probability)
            on_target = self._target_mass(target) * on_target
        if self.label_smoothing is None:
            return on_target
        mass = pred.shape[-1] if self.class_weight is None else row_sum(xp, self.class_weight)
        spread = mass * softmax.probability - weights
        share = self.label_smoothing / pred.shape[-1]
        return (1 - self.label_smoothing) * on_target + share * spread

    def _surprisal(self, xp: Namespace, pred: Array) -> Array:
        surprisal = -log_softmax(xp, pred)
        return surprisal if self.class_weight is None else times(xp, self.class_weight, surprisal)

    def _target_mass(self, target: ClassTarget) -> Array:
        return target.total() if self.class_weight is None else target.expect(self.class_weight)
