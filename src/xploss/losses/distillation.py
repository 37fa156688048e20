"""Losses between a student's logits and a teacher's."""

import math
from typing import Any, ClassVar, cast

from xploss._loss import Rowwise, option, param
from xploss.special import Softmax, row_sum, times
from xploss.typing import Array, Namespace, Param

__all__ = ["DistillationLoss", "JensenShannonLoss"]


def _minus(xp: Namespace, x: Array, y: Array) -> Array:
    """x − y, which is 0 for equal infinities."""
    return xp.where((x == y) & xp.isinf(x), 0.0, x - y)


def _expectation(xp: Namespace, softmax: Softmax, x: Array) -> Array:
    return row_sum(xp, times(xp, softmax.probability, x))


def _slope(xp: Namespace, softmax: Softmax, log_ratio: Array) -> Array:
    """The derivative of Σ p · log(p / other) for the logits of p."""
    excess = _minus(xp, log_ratio, _expectation(xp, softmax, log_ratio))
    return times(xp, softmax.probability, excess)


class _Taught(Rowwise):
    """A subclass has a `temperature`, and gives its derivatives for the capped logits."""

    softcap: Param | None = param(default=None, gt=0, kw_only=True)
    teacher_softcap: Param | None = param(default=None, gt=0, kw_only=True)

    binary_form: ClassVar[str | None] = "BCEWithLogitsLoss"

    def _softmaxes(self, xp: Namespace, pred: Array, target: Array) -> list[Softmax]:
        temperature, taught = cast(Any, self).temperature, _capped(xp, target, self.teacher_softcap)
        if self.teacher_softcap is not None:
            taught = xp.where(target == -math.inf, -math.inf, taught)
        logits = _capped(xp, pred, self.softcap), taught
        return [Softmax(xp, x if temperature is None else x * (1 / temperature)) for x in logits]


def _capped(xp: Namespace, x: Array, cap: Array | None) -> Array:
    return x if cap is None else cap * xp.tanh(x * (1 / cap))


def _uncapped(xp: Namespace, slope: Array, x: Array, cap: Array | None) -> Array:
    """A derivative for the capped `x`, as one for `x`."""
    return slope if cap is None else slope * (1 - xp.tanh(x * (1 / cap)) ** 2)


class DistillationLoss(_Taught):
    r"""The Kullback–Leibler divergence between the softmax of a teacher's logits and a student's.

    Use it to train a small model on the outputs of a large one. `pred` holds the student's logits
    and `target` the teacher's. Each row has one loss, so the mean is per token. A logit of −∞ rules
    its class out.

    $$ \ell = T^2 \sum_c q_c \log \frac{q_c}{p_c}, \qquad
       p = \operatorname{softmax}(x / T), \quad q = \operatorname{softmax}(t / T) $$

    Args:
        temperature: T, which flattens both distributions. The factor T² keeps the gradient's size.
        reverse: Whether p and q change places, so that the student seeks the teacher's modes.
        axis: The axis of the classes.
        softcap: If given as c, the student's logits x are first replaced by c · tanh(x / c).
        teacher_softcap: The same for the teacher's, except that −∞ still rules its class out.

    Examples:
        >>> xploss.DistillationLoss().value_and_grad([[0.0, 0.0]], [[0.0, -float("inf")]])
        (np.float64(0.6931471805599453), array([[-0.5,  0.5]]))

    References:
        Hinton, Vinyals and Dean (2015), Distilling the knowledge in a neural network.
    """

    temperature: Param = param(default=1.0, gt=0, neutral=1.0)
    reverse: bool = option(default=False)

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        p, q = self._softmaxes(xp, pred, target)
        p, q = (q, p) if self.reverse else (p, q)
        gap = _minus(xp, q.log_probability, p.log_probability)
        return self._heated(self._heated(_expectation(xp, q, gap)))

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        slope = self._pull(xp, *self._softmaxes(xp, pred, target), weighs=self.reverse)
        return _uncapped(xp, slope, pred, self.softcap)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        slope = self._pull(xp, *self._softmaxes(xp, pred, target)[::-1], weighs=not self.reverse)
        return _uncapped(xp, slope, target, self.teacher_softcap)

    def _pull(self, xp: Namespace, own: Softmax, other: Softmax, *, weighs: bool) -> Array:
        """The derivative for the logits of `own`, which may be the one that `weighs` the sum."""
        if not weighs:
            return self._heated(own.probability - other.probability)
        return self._heated(_slope(xp, own, _minus(xp, own.log_probability, other.log_probability)))

    def _heated(self, x: Array) -> Array:
        return x if self.temperature is None else self.temperature * x


class JensenShannonLoss(_Taught):
    r"""How far the softmaxes of a student's logits and a teacher's are from their mixture.

    Use it for distillation where the loss should stay bounded. `pred` holds the student's logits
    and `target` the teacher's. Each row has one loss, so the mean is per token.

    $$ \ell = \beta \sum_c q_c \log \frac{q_c}{m_c} + (1 - \beta) \sum_c p_c \log \frac{p_c}{m_c},
       \qquad m = \beta q + (1 - \beta) p $$

    Here p = softmax(x / T) and q = softmax(t / T). There is no factor T².

    Args:
        beta: The teacher's share β of the mixture. The loss vanishes at 0 and at 1, which are
            refused. TRL means `DistillationLoss` by 0, and its `reverse` by 1.
        temperature: T, which flattens both distributions.
        axis: The axis of the classes.
        softcap: If given as c, the student's logits x are first replaced by c · tanh(x / c).
        teacher_softcap: The same for the teacher's, except that −∞ still rules its class out.

    Examples:
        >>> xploss.JensenShannonLoss()([[0.0, -float("inf")]], [[-float("inf"), 0.0]])
        np.float64(0.6931471805599453)

    References:
        Lin (1991), Divergence measures based on the Shannon entropy.
        Agarwal et al. (2024), On-policy distillation of language models.
    """

    beta: Param = param(default=0.5, gt=0, lt=1)
    temperature: Param = param(default=1.0, gt=0, neutral=1.0)

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        student, teacher = (_expectation(xp, *side) for side in self._sides(xp, pred, target))
        return (1 - self.beta) * student + self.beta * teacher

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        slope = self._cooled(1 - self.beta) * _slope(xp, *self._sides(xp, pred, target)[0])
        return _uncapped(xp, slope, pred, self.softcap)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        slope = self._cooled(self.beta) * _slope(xp, *self._sides(xp, pred, target)[1])
        return _uncapped(xp, slope, target, self.teacher_softcap)

    def _sides(self, xp: Namespace, pred: Array, target: Array) -> list[tuple[Softmax, Array]]:
        """The student and the teacher, each with the logarithm of its ratio to the mixture."""
        p, q = self._softmaxes(xp, pred, target)
        gap = _minus(xp, q.log_probability, p.log_probability)
        under = gap > 0
        fall = xp.where(under, -gap, gap)  # from the larger probability to the smaller
        dilution = xp.where(under, self.beta - 1, -self.beta) * xp.expm1(fall)
        larger = xp.log1p(dilution / (1 - dilution))  # XLA's log1p is poor below 0
        smaller = larger + fall
        return [(p, xp.where(under, smaller, larger)), (q, xp.where(under, larger, smaller))]

    def _cooled(self, x: Array) -> Array:
        return x if self.temperature is None else x / self.temperature
