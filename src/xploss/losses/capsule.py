"""The margin loss of capsule networks."""

from typing import ClassVar

from xploss._loss import Domain, Input, Loss, Pointwise, Rowwise, param
from xploss.special import Direction, relu, safe_factor, times
from xploss.typing import Array, Namespace, Param

__all__ = ["CapsuleMarginLoss", "MarginLoss"]


class _Margins(Loss):
    """The loss of one capsule's length v."""

    m_plus: Param = param(default=0.9, ge=0)
    m_minus: Param = param(default=0.1, ge=0)
    lambda_: Param = param(default=0.5, ge=0)

    def _gaps(self, xp: Namespace, v: Array) -> tuple[Array, Array]:
        return relu(xp, self.m_plus - v), relu(xp, v - self.m_minus)

    def _terms(self, xp: Namespace, v: Array, target: Array) -> list[tuple[Array, Array]]:
        """The weight and the gap of the present term, and of the absent one."""
        pairs = zip((target, self.lambda_ * (1 - target)), self._gaps(xp, v), strict=True)
        return [(weight, safe_factor(xp, weight, gap)) for weight, gap in pairs]

    def _value(self, xp: Namespace, v: Array, target: Array) -> Array:
        (present, short), (absent, excess) = self._terms(xp, v, target)
        return present * short * short + absent * excess * excess

    def _target_slope(self, xp: Namespace, v: Array) -> Array:
        short, excess = self._gaps(xp, v)
        return short * short - times(xp, times(xp, self.lambda_, excess), excess)


class MarginLoss(_Margins, Pointwise):
    r"""Pushes the capsule of a present class above one length, and the others below another.

    Use it on the lengths v of a capsule network's outputs. The target T is integer labels for the
    last axis, or has the shape of v and may be multi-hot or soft.

    $$ \ell = T \max(0, m^+ - v)^2 + \lambda (1 - T) \max(0, v - m^-)^2 $$

    The default averages over all elements, as AiDotNet does. `reduction="batchmean"` sums over the
    classes, as the capsule paper does. That is C times larger, so SGD trains very differently.

    Args:
        m_plus: The length that a present class should reach.
        m_minus: The length that an absent class may have.
        lambda_: The weight of the absent classes.

    Examples:
        >>> xploss.MarginLoss(reduction="none")([[0.4, 0.3, 0.05]], [0])
        array([[0.25, 0.02, 0.  ]])

    References:
        Sabour, Frosst and Hinton (2017), Dynamic routing between capsules, Eq. 4.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("target", Domain.PROBABILITY, classes=True),
    )

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._value(xp, pred, target)

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        (present, short), (absent, excess) = self._terms(xp, pred, target)
        return 2 * (absent * excess - present * short)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._target_slope(xp, pred)


class CapsuleMarginLoss(_Margins, Rowwise):
    r"""`MarginLoss` of the lengths of capsule vectors, which have shape `(..., C, D)`.

    Use it in place of taking the lengths yourself: its gradient at a zero vector is 0, not NaN.
    The target has shape `(..., C)`, or is integer labels of shape `(...)`.

    $$ \ell = T \max(0, m^+ - \|v\|)^2 + \lambda (1 - T) \max(0, \|v\| - m^-)^2 $$

    The default averages over all capsules. `reduction="batchmean"` sums over the classes, as the
    capsule paper does.

    Args:
        m_plus: The length that a present class should reach.
        m_minus: The length that an absent class may have.
        lambda_: The weight of the absent classes.
        axis: The axis along each vector.

    Examples:
        >>> xploss.CapsuleMarginLoss(reduction="none")([[[0.0, 0.4], [0.3, 0.4]]], [0])
        array([[0.25, 0.08]])

    References:
        Sabour, Frosst and Hinton (2017), Dynamic routing between capsules, Eq. 4.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("target", Domain.PROBABILITY, per_row=True, classes=True),
    )

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._value(xp, Direction(xp, pred).length, target)

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        direction = Direction(xp, pred)
        length = direction.length
        # Between the margins' corners the gradient is a multiple of the vector less one of `unit`.
        present = xp.where(length < self.m_plus, 2 * target, 0.0)
        excess = (length > self.m_minus) | (self.m_minus == 0)
        absent = xp.where(excess, 2 * self.lambda_ * (1 - target), 0.0)
        offset = direction.scaled(present * self.m_plus + absent * self.m_minus)
        return times(xp, present + absent, pred) - offset

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return self._target_slope(xp, Direction(xp, pred).length)
