"""Losses of real-valued predictions."""

import math
from typing import ClassVar

from xploss._loss import Input, Residual, param
from xploss.special import clamp, magnitude, relu, times
from xploss.typing import Array, Namespace, Param

__all__ = [
    "CharbonnierLoss",
    "EpsilonInsensitiveLoss",
    "HalfSumSquaredErrorLoss",
    "HuberLoss",
    "L1Loss",
    "LogCoshLoss",
    "LpLoss",
    "MSELoss",
    "PeriodicLoss",
    "PseudoHuberLoss",
    "QuantileLoss",
    "SmoothL1Loss",
    "SquaredEpsilonInsensitiveLoss",
    "SumSquaredErrorLoss",
]


class MSELoss(Residual):
    r"""The squared error, whose minimiser is the mean of the targets.

    Use it for regression when errors are roughly Gaussian and outliers are rare.

    $$ \ell = (\text{pred} - \text{target})^2 $$

    Examples:
        >>> xploss.MSELoss().value_and_grad([1.0, 3.0], [0.0, 1.0])
        (np.float64(2.5), array([1., 2.]))

    References:
        Legendre (1805), Nouvelles méthodes pour la détermination des orbites des comètes.
    """

    max_newton_step: ClassVar[float] = math.inf
    """Boosters get the exact curvature, as from their own objective."""

    def formula(self, xp: Namespace, r: Array) -> Array:
        return r * r

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return 2 * r


class SumSquaredErrorLoss(MSELoss):
    r"""The squared error, summed over each sample's outputs and averaged over the samples.

    Use it where a method's step size assumes this scale: with C outputs it is C times `MSELoss`.
    The samples lie along the first axis, so shape `(N,)` is N samples of one output.

    $$ L = \frac{1}{N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$

    Examples:
        >>> xploss.SumSquaredErrorLoss()([[1.0, 2.0], [0.0, 3.0]], [[0, 0], [0, 0]])
        np.float64(7.0)

    References:
        The error of FSRE-AdaTSK, as in the highFIS package.
    """

    sums_each_sample: ClassVar[bool] = True


class HalfSumSquaredErrorLoss(SumSquaredErrorLoss):
    r"""Half of `SumSquaredErrorLoss`, so that each sample's gradient is its residual.

    Use it where a method's step size assumes this scale: with C outputs it is C/2 times `MSELoss`.

    $$ L = \frac{1}{2N} \sum_n \sum_c (\text{pred}_{nc} - \text{target}_{nc})^2 $$

    Examples:
        >>> xploss.HalfSumSquaredErrorLoss().grad([[1.0, 2.0], [0.0, 3.0]], [[0, 0], [0, 0]])
        array([[0.5, 1. ],
               [0. , 1.5]])

    References:
        The error of DG-TSK, and Eq. 28 of DG-ALETSK, as in the highFIS package.
    """

    def formula(self, xp: Namespace, r: Array) -> Array:
        return 2 * (r / 2) ** 2  # the square of r itself may overflow

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return r


class L1Loss(Residual):
    r"""The absolute error, whose minimiser is the median of the targets.

    Use it when the targets have outliers: every error pulls with the same force.

    $$ \ell = |\text{pred} - \text{target}| $$

    Examples:
        >>> xploss.L1Loss().value_and_grad([1.0, -3.0], [1.0, 0.0])
        (np.float64(1.5), array([ 0. , -0.5]))

    References:
        Bloomfield and Steiger (1983), Least absolute deviations.
    """

    def formula(self, xp: Namespace, r: Array) -> Array:
        return xp.abs(r)

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return xp.sign(r)


class HuberLoss(Residual):
    r"""Quadratic near the target and linear beyond `delta`, so outliers pull with bounded force.

    Use it when errors are mostly Gaussian but a few are gross. With r = pred − target:

    $$ \ell = \begin{cases} r^2 / 2 & |r| \le \delta \\
    \delta (|r| - \delta / 2) & |r| > \delta \end{cases} $$

    Args:
        delta: The size of error at which the loss turns linear, and its slope from there on.

    Examples:
        >>> xploss.HuberLoss(delta=2.0, reduction="none")([1.0, 5.0], [0.0, 0.0])
        array([0.5, 8. ])

    References:
        Huber (1964), Robust estimation of a location parameter.
    """

    delta: Param = param(default=1.0, gt=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        slope = self.derivative(xp, r)
        return slope * (r - slope / 2)

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return clamp(xp, r, self.delta)


class SmoothL1Loss(Residual):
    r"""The absolute error with its kink rounded off: `HuberLoss` divided by its threshold.

    Use it for box regression, or wherever large errors should have slope 1 whatever the threshold.
    With r = pred − target:

    $$ \ell = \begin{cases} r^2 / (2 \beta) & |r| < \beta \\
    |r| - \beta / 2 & |r| \ge \beta \end{cases} $$

    Args:
        beta: The size of error at which the loss turns linear. With 0 it is `L1Loss`.

    Examples:
        >>> xploss.SmoothL1Loss(beta=2.0, reduction="none")([1.0, 5.0], [0.0, 0.0])
        array([0.25, 4.  ])

    References:
        Girshick (2015), Fast R-CNN, Eq. 3.
    """

    beta: Param = param(default=1.0, ge=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        slope = self.derivative(xp, r)
        return slope * (r - slope * self.beta / 2)

    def derivative(self, xp: Namespace, r: Array) -> Array:
        slope = clamp(xp, r, self.beta) / self._width(xp)
        return xp.where(xp.abs(r) < self.beta, slope, xp.sign(r))

    def _width(self, xp: Namespace) -> Array:
        return xp.where(self.beta == 0, 1.0, self.beta)


class _Triangle:
    """The right triangle with sides `r` and `base`, from their ratio: squares leave the range."""

    def __init__(self, xp: Namespace, r: Array, base: Array) -> None:
        flat = xp.abs(r) <= base
        longer = xp.where(flat, base, xp.abs(r))
        ratio = xp.where(flat, r, base) / longer
        self.stretch = xp.sqrt(1 + ratio * ratio)
        """The hypotenuse over the longer side."""
        self.hypotenuse = longer * self.stretch
        self.sine = xp.where(flat, ratio, xp.sign(r)) / self.stretch
        self.cosine = xp.where(flat, 1.0, ratio) / self.stretch


class PseudoHuberLoss(Residual):
    r"""A smooth `HuberLoss`: half the squared error near the target, and slope `delta` far away.

    Use it for robust regression with a method that needs a positive second derivative everywhere.
    With r = pred − target:

    $$ \ell = \delta^2 \left( \sqrt{1 + (r / \delta)^2} - 1 \right) $$

    Args:
        delta: The size of error around which the loss turns linear, and its limiting slope.

    Examples:
        >>> xploss.PseudoHuberLoss(delta=4.0, reduction="none")([3.0, 1e-9], [0.0, 0.0])
        array([4.e+00, 5.e-19])

    References:
        Hartley and Zisserman (2004), Multiple view geometry in computer vision, Appendix 6.
    """

    delta: Param = param(default=1.0, gt=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        # Multiplied through by the root plus 1, since the root minus 1 cancels for a small r.
        return self.derivative(xp, r) * (r / (1 + _Triangle(xp, r, self.delta).cosine))

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return clamp(xp, r, self.delta) / _Triangle(xp, r, self.delta).stretch


class CharbonnierLoss(Residual):
    r"""A smooth absolute error, which is `epsilon` and not 0 at a perfect fit.

    Use it for image restoration and optical flow, where the squared error blurs edges.

    $$ \ell = \sqrt{(\text{pred} - \text{target})^2 + \varepsilon^2} $$

    Args:
        epsilon: The size of error below which the kink is rounded off.

    Examples:
        >>> xploss.CharbonnierLoss(epsilon=4.0).value_and_grad([3.0], [0.0])
        (np.float64(5.0), array([0.6]))

    References:
        Charbonnier, Blanc-Féraud, Aubert and Barlaud (1994), Two deterministic half-quadratic
        regularization algorithms for computed imaging.
    """

    epsilon: Param = param(default=1e-3, gt=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        return _Triangle(xp, r, self.epsilon).hypotenuse

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return _Triangle(xp, r, self.epsilon).sine


class LogCoshLoss(Residual):
    r"""Half the squared error near the target, and the absolute error less log 2 far away.

    Use it as a smooth robust loss with nothing to tune, when ordinary errors are below about 1.

    $$ \ell = \log \cosh(\text{pred} - \text{target}) $$

    Examples:
        >>> xploss.LogCoshLoss(reduction="none")([1e-9, 1000.0], [0.0, 0.0])
        array([5.00000000e-19, 9.99306853e+02])

    References:
        Saleh and Saleh (2022), Statistical properties of the log-cosh loss function used in
        machine learning.
    """

    _LINEAR_FROM: ClassVar[float] = 22.0
    """Beyond this, exp(−2|r|) is lost in rounding."""

    def formula(self, xp: Namespace, r: Array) -> Array:
        growth = self._growth(xp, r)
        curved = xp.log1p(growth * (growth / (2 * growth + 2)))  # from cosh r − 1, which is tiny
        return xp.where(xp.abs(r) < self._LINEAR_FROM, curved, xp.abs(r) - math.log(2))

    def derivative(self, xp: Namespace, r: Array) -> Array:
        growth = self._growth(xp, r)
        doubled = growth * (growth + 2)
        tanh = doubled / (doubled + 2)  # from the exponential that the value needs anyway
        return xp.where(r > 0, tanh, 0 - tanh)

    def second_derivative(self, xp: Namespace, r: Array) -> Array:
        decay = xp.exp(-magnitude(xp, r))
        return (2 * decay / (1 + decay * decay)) ** 2  # 1 − tanh² would cancel

    def _growth(self, xp: Namespace, r: Array) -> Array:
        """exp(|r|) − 1, held constant where the loss is linear."""
        size = magnitude(xp, r)
        return xp.expm1(xp.where(size < self._LINEAR_FROM, size, self._LINEAR_FROM))


class QuantileLoss(Residual):
    r"""The pinball loss, whose minimiser is a quantile of the targets.

    Use it for prediction intervals, or when too low and too high have different costs.

    $$ \ell = q \max(0, \text{target} - \text{pred})
    + (1 - q) \max(0, \text{pred} - \text{target}) $$

    Args:
        quantile: The level q, or a vector of Q levels. With a vector the prediction has shape
            `(..., Q)`, and the target may have shape `(...)`.

    Examples:
        >>> xploss.QuantileLoss([0.1, 0.5, 0.9], reduction="none")([[1.0, 1.0, 1.0]], [3.0])
        array([[0.2, 1. , 1.8]])

    References:
        Koenker and Bassett (1978), Regression quantiles.
    """

    quantile: Param = param(default=0.5, ge=0, le=1)

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", broadcasts="quantile"))

    def formula(self, xp: Namespace, r: Array) -> Array:
        return times(xp, self.derivative(xp, r), r)

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return xp.sign(r) * xp.where(r > 0, 1 - self.quantile, self.quantile)


class LpLoss(Residual):
    r"""A power of the absolute error.

    Use it to move between `L1Loss` and `MSELoss`, or beyond them to stress the worst errors.

    $$ \ell = |\text{pred} - \text{target}|^p $$

    At a perfect fit the gradient is 0, and the second derivative is its limit from either side,
    which is infinite for p < 2 unless p is 1.

    Args:
        p: The exponent. Below 1 the loss is not convex.

    Examples:
        >>> xploss.LpLoss(p=3).value_and_grad([-4.0], [0.0])
        (np.float64(64.0), array([-48.]))

    References:
        Gonin and Money (1989), Nonlinear Lp-norm estimation.
    """

    p: Param = param(default=2.0, gt=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        ordinary, _, root = self._parts(xp, r)
        return xp.where(ordinary, root * root, xp.abs(r))

    def derivative(self, xp: Namespace, r: Array) -> Array:
        ordinary, r_safe, root = self._parts(xp, r)
        at_zero = xp.where(self.p == 2, 2 * r, 0.0)  # so that autodiff sees the parabola
        at_infinity = xp.where(self.p > 1, r, xp.where(self.p == 1, xp.sign(r), 0.0))
        limit = xp.where(r == 0, at_zero, at_infinity)
        return xp.where(ordinary, (self.p * root) * (root / r_safe), limit)

    def second_derivative(self, xp: Namespace, r: Array) -> Array:
        ordinary, r_safe, root = self._parts(xp, r)
        # The root may underflow for a large p, and p/2 − 1 rounds away the digits of a small one.
        factor = xp.where(ordinary & (self.p < 2), root / r_safe, xp.abs(r) ** (self.p / 2 - 1))
        return times(xp, times(xp, self.p * (self.p - 1), factor), factor)

    def _parts(self, xp: Namespace, r: Array) -> tuple[Array, Array, Array]:
        """Where r is finite and not 0; r there and 1 elsewhere; and the loss's square root.

        The root stays in range wherever the value or the gradient does, so one power serves both.
        """
        ordinary = (r != 0) & xp.isfinite(r)
        r_safe = xp.where(ordinary, r, 1.0)
        return ordinary, r_safe, xp.abs(r_safe) ** (self.p / 2)


class EpsilonInsensitiveLoss(Residual):
    r"""The part of the absolute error that exceeds a tolerance.

    Use it for support vector regression, or when small errors do not matter.

    $$ \ell = \max(0, |\text{pred} - \text{target}| - \varepsilon) $$

    Args:
        epsilon: The largest error that costs nothing.

    Examples:
        >>> xploss.EpsilonInsensitiveLoss(0.5, reduction="none")([0.25, -2.0], [0.0, 0.0])
        array([0. , 1.5])

    References:
        Vapnik (1995), The nature of statistical learning theory.
    """

    epsilon: Param = param(default=0.1, ge=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        return relu(xp, xp.abs(r) - self.epsilon)

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return xp.where(xp.abs(r) > self.epsilon, xp.sign(r), 0.0)


class SquaredEpsilonInsensitiveLoss(Residual):
    r"""The square of `EpsilonInsensitiveLoss`, which has a continuous gradient.

    Use it when small errors do not matter and large ones matter more than in proportion.

    $$ \ell = \max(0, |\text{pred} - \text{target}| - \varepsilon)^2 $$

    Args:
        epsilon: The largest error that costs nothing.

    Examples:
        >>> xploss.SquaredEpsilonInsensitiveLoss(0.5, reduction="none")([0.25, -2.0], [0.0, 0.0])
        array([0.  , 2.25])

    References:
        Ho and Lin (2012), Large-scale linear support vector regression.
    """

    epsilon: Param = param(default=0.1, ge=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        return self._excess(xp, r) ** 2

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return 2 * self._excess(xp, r)

    def _excess(self, xp: Namespace, r: Array) -> Array:
        beyond = xp.where(r > 0, r - self.epsilon, r + self.epsilon)
        return xp.where(xp.abs(r) >= self.epsilon, beyond, 0.0)


class PeriodicLoss(Residual):
    r"""The error on a circle, where values a whole period apart are the same.

    Use it for angles, phases and times of day. An infinite error has no phase, and gives NaN.

    $$ \ell = 1 - \cos \frac{2 \pi (\text{pred} - \text{target})}{\text{period}} $$

    Args:
        period: The circumference of the circle, such as 360 for degrees.

    Examples:
        >>> xploss.PeriodicLoss(360, reduction="none")([730.0, 190.0], [10.0, 10.0])
        array([0., 2.])

    References:
        Mardia and Jupp (2000), Directional statistics.
    """

    period: Param = param(default=1.0, gt=0)

    def formula(self, xp: Namespace, r: Array) -> Array:
        sine = xp.sin(self._angle(xp, r) / 2)  # 1 − cos would cancel
        return 2 * sine * sine

    def derivative(self, xp: Namespace, r: Array) -> Array:
        return self._frequency * xp.sin(self._angle(xp, r))

    def second_derivative(self, xp: Namespace, r: Array) -> Array:
        return self._frequency * (self._frequency * xp.cos(self._angle(xp, r)))

    @property
    def max_newton_step(self) -> Array:
        """One radian. Slope over residual would send a booster across whole periods."""
        return 1 / self._frequency

    @property
    def _frequency(self) -> Array:
        return math.tau / self.period

    def _angle(self, xp: Namespace, r: Array) -> Array:
        # Whole turns go before π, which is inexact, comes in.
        turns = xp.round(r / self.period)
        # So many turns leave no digit for the phase, and their product may overflow.
        unresolved = (xp.abs(turns) >= 1 / float(xp.finfo(r.dtype).eps)) & xp.isfinite(r)
        return self._frequency * xp.where(unresolved, 0.0, r - turns * self.period)
