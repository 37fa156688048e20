"""Losses of the agreement between a score and a binary label."""

import math
from typing import ClassVar

from xploss._loss import Agreement, param
from xploss.special import magnitude, relu, sigmoid, softplus, times, times_exp
from xploss.typing import Array, Namespace, Param

__all__ = [
    "DWDLoss",
    "ExponentialLoss",
    "HingeLoss",
    "ModifiedHuberLoss",
    "PerceptronLoss",
    "SigmoidMarginLoss",
    "SmoothHingeLoss",
    "SoftMarginLoss",
    "SquaredHingeLoss",
    "WassersteinCriticLoss",
]


class SoftMarginLoss(Agreement):
    r"""The logistic loss of the agreement a = score · label.

    Use it for logistic regression with labels of ±1. A label of 0 counts as −1. For soft targets,
    use `BCEWithLogitsLoss`.

    $$ \ell = \log(1 + e^{-a}) $$

    Examples:
        >>> xploss.SoftMarginLoss(reduction="none")([0.0, 1000.0], [1, -1])
        array([6.93147181e-01, 1.00000000e+03])

    References:
        Friedman, Hastie and Tibshirani (2000), Additive logistic regression.
    """

    max_newton_step: ClassVar[float] = math.inf
    """Boosters get the exact curvature, as from their own objective."""

    def formula(self, xp: Namespace, a: Array) -> Array:
        return softplus(xp, -a)

    def derivative(self, xp: Namespace, a: Array) -> Array:
        return -sigmoid(xp, -a)

    def score_times_derivative(self, xp: Namespace, score: Array, a: Array) -> Array:
        return -times_exp(xp, score, -softplus(xp, a))

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of the positive class."""
        return sigmoid(xp, raw)


class HingeLoss(Agreement):
    r"""Linear in the agreement a = score · label up to a margin of 1, and 0 beyond it.

    Use it to train a support vector machine. The labels are ±1, and 0 counts as −1.

    $$ \ell = \max(0, 1 - a) $$

    Examples:
        >>> xploss.HingeLoss(reduction="none")([0.25, 0.25, 3.0], [1, -1, 1])
        array([0.75, 1.25, 0.  ])

    References:
        Cortes and Vapnik (1995), Support-vector networks.
    """

    def formula(self, xp: Namespace, a: Array) -> Array:
        return relu(xp, 1 - a)

    def derivative(self, xp: Namespace, a: Array) -> Array:
        return -xp.astype(a < 1, a.dtype)


class SquaredHingeLoss(Agreement):
    r"""The square of the hinge loss of the agreement a = score · label.

    Use it for a support vector machine whose solver needs a continuous gradient. The labels are
    ±1, and 0 counts as −1.

    $$ \ell = \max(0, 1 - a)^2 $$

    Examples:
        >>> xploss.SquaredHingeLoss(reduction="none")([0.5, 0.5, 3.0], [1, -1, 1])
        array([0.25, 2.25, 0.  ])

    References:
        Keerthi and DeCoste (2005), A modified finite Newton method for fast solution of large scale
        linear SVMs.
    """

    def formula(self, xp: Namespace, a: Array) -> Array:
        return relu(xp, 1 - a) ** 2

    def derivative(self, xp: Namespace, a: Array) -> Array:
        return -2 * relu(xp, 1 - a)

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of the positive class."""
        return (xp.clip(raw, -1.0, 1.0) + 1) / 2


class SmoothHingeLoss(Agreement):
    r"""The hinge loss of the agreement a = score · label, with a parabola in place of its corner.

    Use it for a gradient that is both continuous and bounded. The labels are ±1, and 0 counts
    as −1.

    $$ \ell = \begin{cases} \max(0, 1 - a)^2 / 2\gamma & a > 1 - \gamma \\
       1 - a - \gamma / 2 & \text{otherwise} \end{cases} $$

    Args:
        gamma: The width γ of the parabola.

    Examples:
        >>> xploss.SmoothHingeLoss(reduction="none")([0.5, 2.0, 2.0], [1, -1, 1])
        array([0.125, 2.5  , 0.   ])

    References:
        Shalev-Shwartz and Zhang (2013), Stochastic dual coordinate ascent methods for regularized
        loss minimization.
    """

    gamma: Param = param(default=1.0, gt=0)

    def formula(self, xp: Namespace, a: Array) -> Array:
        curved = self._curved_part(xp, a)
        return curved / self.gamma * (relu(xp, 1 - a) - curved / 2)

    def derivative(self, xp: Namespace, a: Array) -> Array:
        return -self._curved_part(xp, a) / self.gamma

    def _curved_part(self, xp: Namespace, a: Array) -> Array:
        """How much of the way from `a` up to 1 lies under the parabola."""
        return xp.where(a >= 1 - self.gamma, relu(xp, 1 - a), self.gamma)


class ModifiedHuberLoss(SmoothHingeLoss):
    r"""The squared hinge loss of the agreement a = score · label, made linear below −1.

    Use it for a classifier that tolerates outliers and estimates probabilities, as
    (clip(score, −1, 1) + 1) / 2. The labels are ±1, and 0 counts as −1. It is four times
    `SmoothHingeLoss(gamma=2)`, and four times the binary sparsemax loss.

    $$ \ell = \begin{cases} \max(0, 1 - a)^2 & a \ge -1 \\ -4a & \text{otherwise} \end{cases} $$

    Examples:
        >>> xploss.ModifiedHuberLoss(reduction="none")([0.5, 3.0, 3.0], [1, -1, 1])
        array([ 0.25, 12.  ,  0.  ])

    References:
        Zhang (2004), Solving large scale linear prediction problems using stochastic gradient
        descent algorithms.
    """

    gamma: ClassVar[float] = 2.0  # type: ignore[misc]

    def formula(self, xp: Namespace, a: Array) -> Array:
        return 4 * super().formula(xp, a)

    def derivative(self, xp: Namespace, a: Array) -> Array:
        return 4 * super().derivative(xp, a)

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of the positive class."""
        return (xp.clip(raw, -1.0, 1.0) + 1) / 2


class PerceptronLoss(Agreement):
    r"""Linear in the agreement a = score · label where it is negative, and 0 elsewhere.

    Use it to learn from mistakes alone. The labels are ±1, and 0 counts as −1. A score of exactly
    0 is a mistake and has a gradient, so a model that starts at zero can train.

    $$ \ell = \max(0, -a) $$

    Examples:
        >>> xploss.PerceptronLoss(reduction="sum").value_and_grad([0.0, 2.0], [1, -1])
        (np.float64(2.0), array([-1.,  1.]))

    References:
        Rosenblatt (1958), The perceptron: a probabilistic model for information storage and
        organization in the brain.
    """

    def formula(self, xp: Namespace, a: Array) -> Array:
        return xp.where(a > 0, 0.0, 0 - a)  # unlike `relu`, it slopes at 0

    def derivative(self, xp: Namespace, a: Array) -> Array:
        return -xp.astype(a <= 0, a.dtype)


class ExponentialLoss(Agreement):
    r"""The exponential of minus the agreement a = score · label.

    Use it for boosting on clean labels: it is what AdaBoost minimises. The labels are ±1, and 0
    counts as −1. The best score is half the log-odds.

    $$ \ell = e^{-a} $$

    Examples:
        >>> xploss.ExponentialLoss(reduction="none")([0.0, 1.0], [1, -1])
        array([1.        , 2.71828183])

    References:
        Friedman, Hastie and Tibshirani (2000), Additive logistic regression.
    """

    def formula(self, xp: Namespace, a: Array) -> Array:
        return xp.exp(-a)

    def derivative(self, xp: Namespace, a: Array) -> Array:
        return -xp.exp(-a)

    def score_times_derivative(self, xp: Namespace, score: Array, a: Array) -> Array:
        return -times_exp(xp, score, -a)

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The probability of the positive class."""
        return sigmoid(xp, 2 * raw)


class SigmoidMarginLoss(Agreement):
    r"""A smooth step from 2 down to 0 in the agreement a = score · label.

    Use it where some labels are wrong: it is bounded, so no example can cost more than 2. It is
    not convex. The labels are ±1, and 0 counts as −1.

    $$ \ell = 1 - \tanh a $$

    Examples:
        >>> xploss.SigmoidMarginLoss(reduction="none")([0.0, 20.0, 20.0], [1, -1, 1])
        array([1.00000000e+00, 2.00000000e+00, 8.49670851e-18])

    References:
        Mason, Baxter, Bartlett and Frean (1999), Boosting algorithms as gradient descent.
    """

    def formula(self, xp: Namespace, a: Array) -> Array:
        # 1 − tanh a would cancel for a > 0.
        decay, larger = self._parts(xp, a)
        return xp.where(a > 0, decay * larger * decay, larger)

    def derivative(self, xp: Namespace, a: Array) -> Array:
        return -(self._sech(xp, a) ** 2)

    def second_derivative(self, xp: Namespace, a: Array) -> Array:
        sech = self._sech(xp, a)
        return xp.tanh(a) * (sech + sech) * sech

    def score_times_derivative(self, xp: Namespace, score: Array, a: Array) -> Array:
        sech = self._sech(xp, a)
        return -times(xp, sech, score) * sech

    def _parts(self, xp: Namespace, a: Array) -> tuple[Array, Array]:
        """exp(−|a|) and 1 + tanh |a|."""
        decay = xp.exp(-magnitude(xp, a))
        return decay, 2 / (1 + decay * decay)

    def _sech(self, xp: Namespace, a: Array) -> Array:
        decay, larger = self._parts(xp, a)
        return decay * larger


class DWDLoss(Agreement):
    r"""Distance-weighted discrimination: a hinge in a = score · label, with a power-law tail.

    Use it with many more features than examples, where a support vector machine piles its examples
    onto the margin. The labels are ±1, and 0 counts as −1.

    $$ \ell = \begin{cases} 1 - a & a \le \frac{q}{q + 1} \\
       \frac{q^q}{(q + 1)^{q + 1}}\, a^{-q} & \text{otherwise} \end{cases} $$

    Args:
        q: The power of the tail. As it grows, the loss tends to `HingeLoss`.

    Examples:
        >>> xploss.DWDLoss(reduction="none")([2.0, 2.0], [1, -1])
        array([0.125, 3.   ])

    References:
        Marron, Todd and Ahn (2007), Distance-weighted discrimination.
        Wang and Zou (2018), Another look at distance-weighted discrimination.
    """

    q: Param = param(default=1.0, gt=0)

    def formula(self, xp: Namespace, a: Array) -> Array:
        _, power = self._tail(xp, a)
        return xp.where(a > self._knee, power * (1 / (self.q + 1)), 1 - a)

    def derivative(self, xp: Namespace, a: Array) -> Array:
        beyond, power = self._tail(xp, a)
        return -xp.where(a > self._knee, power * self._knee / beyond, 1.0)

    def score_times_derivative(self, xp: Namespace, score: Array, a: Array) -> Array:
        _, power = self._tail(xp, a)
        return -xp.where(a > self._knee, xp.sign(score) * power * self._knee, score)

    @property
    def _knee(self) -> Array:
        return self.q / (self.q + 1)

    def _tail(self, xp: Namespace, a: Array) -> tuple[Array, Array]:
        """`a` where it is beyond the knee, and (knee / a)^q, by logarithms since q^q overflows."""
        beyond = xp.where(a > self._knee, a, 1.0)
        return beyond, xp.exp(-self.q * (xp.log(beyond) + xp.log1p(1 / self.q)))


class WassersteinCriticLoss(Agreement):
    r"""Minus the agreement a = score · label.

    Use it for the critic of a Wasserstein GAN, with the label 1 for real samples and −1 or 0 for
    generated ones. It has no minimum, so the critic needs a Lipschitz constraint of its own.

    $$ \ell = -a $$

    Examples:
        >>> xploss.WassersteinCriticLoss()([3.0, 1.0], [1, -1])
        np.float64(-1.0)

    References:
        Arjovsky, Chintala and Bottou (2017), Wasserstein generative adversarial networks.
    """

    unboostable: ClassVar[str] = "it has no lower bound"

    def formula(self, xp: Namespace, a: Array) -> Array:
        return -a

    def derivative(self, xp: Namespace, a: Array) -> Array:
        return -xp.ones_like(a)
