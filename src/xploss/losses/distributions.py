"""Losses of a predicted distribution, whose parameters lie along the last axis as raw scores."""

import math
from collections.abc import Sequence
from typing import ClassVar

from xploss._loss import Components, Domain, Input, Rowwise
from xploss.losses._deviance import overflowed
from xploss.losses._series import Lorentzian, less_log1p, stirling_error
from xploss.special import (
    Logistic,
    clamp,
    erf,
    primitive,
    relu,
    sigmoid,
    softplus,
    times,
    times_exp,
)
from xploss.typing import Array, Namespace

__all__ = [
    "LaplaceNLLLoss",
    "NegativeBinomialNLLLoss",
    "NormalCRPSLoss",
    "NormalNLLLoss",
    "StudentTNLLLoss",
]

_LOG_ROOT_TAU = math.log(math.tau) / 2


def _shape_limit(xp: Namespace, x: Array) -> float:
    """The logarithm of the largest shape parameter whose square is safely in range."""
    return 40.0 if xp.finfo(x.dtype).bits == 32 else 340.0


class _LocationScale(Rowwise):
    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", components=("location", "log_scale")),
        Input("target", per_row=True),
    )

    max_newton_step: ClassVar[Sequence[float]] = (math.inf, 4.0)

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The distribution's parameters."""
        return xp.concat([raw[..., :1], xp.exp(raw[..., 1:])], axis=-1)

    def _z(self, xp: Namespace, pred: Components, target: Array) -> Array:
        return times_exp(xp, pred.location - target, -pred.log_scale)


class NormalNLLLoss(_LocationScale):
    r"""The negative log-likelihood of a normal distribution with a predicted mean and scale.

    Use it for a forecast with an interval. Each row of the prediction is (μ, log σ).

    $$ \ell = \frac{(t - \mu)^2}{2 \sigma^2} + \log \sigma + \tfrac12 \log 2 \pi $$

    Args:
        axis: The axis that holds the two parameters.

    Examples:
        >>> xploss.NormalNLLLoss().value_and_grad([[3.0, 0.0]], [1.0])
        (np.float64(2.9189...), array([[ 2., -3.]]))

    References:
        Nix and Weigend (1994), Estimating the mean and variance of the target probability
        distribution.
    """

    def formula(self, xp: Namespace, pred: Components, target: Array) -> Array:
        z = self._z(xp, pred, target)
        return overflowed(xp, z / 2 * z + pred.log_scale + _LOG_ROOT_TAU)

    def derivative(self, xp: Namespace, pred: Components, target: Array) -> tuple[Array, ...]:
        z = self._z(xp, pred, target)
        return times_exp(xp, z, -pred.log_scale), 1 - z * z

    def expected_curvature(self, xp: Namespace, pred: Components) -> tuple[Array, ...]:
        """Fisher's information."""
        return xp.exp(-2 * pred.log_scale), 2.0


class LaplaceNLLLoss(_LocationScale):
    r"""The negative log-likelihood of a Laplace distribution with a predicted median and scale.

    Use it in place of `NormalNLLLoss` when errors have outliers. Each row is (μ, log b).

    $$ \ell = \frac{|t - \mu|}{b} + \log 2 b $$

    Args:
        axis: The axis that holds the two parameters.

    Examples:
        >>> xploss.LaplaceNLLLoss().value_and_grad([[3.0, 0.0]], [1.0])
        (np.float64(2.6931...), array([[ 1., -1.]]))

    References:
        Kendall and Gal (2017), What uncertainties do we need in Bayesian deep learning for
        computer vision?
    """

    def formula(self, xp: Namespace, pred: Components, target: Array) -> Array:
        return overflowed(xp, xp.abs(self._z(xp, pred, target)) + pred.log_scale + math.log(2))

    def derivative(self, xp: Namespace, pred: Components, target: Array) -> tuple[Array, ...]:
        pull = times_exp(xp, xp.sign(pred.location - target), -pred.log_scale)
        return pull, 1 - xp.abs(self._z(xp, pred, target))

    def expected_curvature(self, xp: Namespace, pred: Components) -> tuple[Array, ...]:
        """Fisher's information."""
        return xp.exp(-2 * pred.log_scale), 1.0


class NormalCRPSLoss(_LocationScale):
    r"""The continuous ranked probability score of a normal distribution, in the target's units.

    Use it for a forecast with an interval, where one wild target must not dominate: it grows like
    the absolute error. Each row is (μ, log σ). With z = (t − μ) / σ:

    $$ \ell = \sigma \left( z (2 \Phi(z) - 1) + 2 \varphi(z) - 1 / \sqrt{\pi} \right) $$

    Args:
        axis: The axis that holds the two parameters.

    Examples:
        >>> xploss.NormalCRPSLoss().value_and_grad([[1.0, 0.0]], [1.0])
        (np.float64(0.2336...), array([[0.        , 0.23369498]]))

    References:
        Gneiting, Raftery, Westveld and Goldman (2005), Calibrated probabilistic forecasting using
        ensemble model output statistics and minimum CRPS estimation.
    """

    def formula(self, xp: Namespace, pred: Components, target: Array) -> Array:
        pull, spread = self.derivative(xp, pred, target)
        return (pred.location - target) * pull + spread

    def derivative(self, xp: Namespace, pred: Components, target: Array) -> tuple[Array, ...]:
        x = clamp(xp, self._z(xp, pred, target) * math.sqrt(0.5), 40.0)
        width = (math.sqrt(2) * xp.exp(-x * x) - 1) * (1 / math.sqrt(math.pi))
        # Dividing by the exponential that z took saves another.
        root = xp.exp(0.5 * -pred.log_scale)
        return erf(xp, x), width / root / root

    def expected_curvature(self, xp: Namespace, pred: Components) -> tuple[Array, ...]:
        """The Hessian's mean, for a target from the predicted distribution."""
        scale = xp.exp(pred.log_scale)
        return 1 / (math.sqrt(math.pi) * scale), scale / (2 * math.sqrt(math.pi))

    def derivative_target(self, xp: Namespace, pred: Components, target: Array) -> Array:
        return -self.derivative(xp, pred, target)[0]


class _Misfit:
    """The parts of 1 + w² in Student's density, where w = z / √ν and z = error / scale.

    Any of z, w and ν may be out of range while the loss is not.

    Attributes:
        log: log(1 + w²).
        log_width: log(σ √(1 + w²)), for the scale σ.
        share: w² / (1 + w²).
        is_small: Where both of those equal w². The attributes `z` and `w` are 0 elsewhere.
    """

    def __init__(self, xp: Namespace, pred: Components, error: Array) -> None:
        self._xp, self._log_df, info = xp, pred.log_df, xp.finfo(error.dtype)
        z = times_exp(xp, error, -pred.log_scale)
        w = times_exp(xp, z, -pred.log_df / 2)
        # If z or w has left the range, their logarithms have not.
        lost = xp.isinf(w) | ((xp.abs(z) < float(info.smallest_normal)) & (error != 0))
        log_size = xp.log(xp.where(lost, xp.abs(error), 1.0))
        odds = Logistic(xp, log_square := 2 * (log_size - pred.log_scale) - pred.log_df)
        tail = Lorentzian(xp, xp.where(lost, 0.0, w))
        self.log = xp.where(lost, relu(xp, log_square) + odds.tail, tail.log)
        # Where w is huge, the scale cancels.
        beyond = log_size - pred.log_df / 2 + odds.tail / 2
        self.log_width = xp.where(lost & (log_square > 0), beyond, self.log / 2 + pred.log_scale)
        self.share = xp.where(lost, odds.probability, tail.share)
        self.is_small = self.share < float(info.eps) ** 2
        self.z, self.w = (xp.where(self.is_small, x, 0.0) for x in (z, w))

    def times_df(self, x: Array, if_small: Array) -> Array:
        """ν · x, or its limit for a small w, where x could underflow."""
        return self._xp.where(self.is_small, if_small, times_exp(self._xp, x, self._log_df))


class StudentTNLLLoss(_LocationScale):
    r"""The negative log-likelihood of Student's t, with predicted location, scale and tails.

    Use it for a forecast whose errors have heavy tails. Each row is (μ, log σ, log ν), for ν
    degrees of freedom. It tends to `NormalNLLLoss` as ν grows. With z = (t − μ) / σ:

    $$ \ell = \frac{\nu + 1}{2} \log \left( 1 + \frac{z^2}{\nu} \right) + \log \sigma
    + \log \frac{\sqrt{\nu \pi} \, \Gamma(\nu / 2)}{\Gamma((\nu + 1) / 2)} $$

    Args:
        axis: The axis that holds the three parameters.

    Examples:
        >>> xploss.StudentTNLLLoss(reduction="none")([[3.0, 0.0, 0.0], [3.0, 0.0, 50.0]], [1, 1])
        array([2.7541678 , 2.91893853])

    References:
        Lange, Little and Taylor (1989), Robust statistical modeling using the t distribution.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", components=("location", "log_scale", "log_df")),
        Input("target", per_row=True),
    )
    max_newton_step: ClassVar[Sequence[float]] = (math.inf, 4.0, 2.0)

    def formula(self, xp: Namespace, pred: Components, target: Array) -> Array:
        misfit = _Misfit(xp, pred, pred.location - target)
        of_df = misfit.times_df(misfit.log / 2, misfit.z / 2 * misfit.z)
        constant = self._normaliser(xp, pred.log_df)[0] + _LOG_ROOT_TAU
        return overflowed(xp, of_df + misfit.log_width + constant)

    def derivative(self, xp: Namespace, pred: Components, target: Array) -> tuple[Array, ...]:
        misfit = _Misfit(xp, pred, error := pred.location - target)
        z, w, share = misfit.z, misfit.w, misfit.share
        pull = misfit.times_df(share, z * z) + share
        if_small = times_exp(xp, z + times_exp(xp, w, -pred.log_df / 2), -pred.log_scale)
        by_df = misfit.times_df(less_log1p(xp, -share, -misfit.log), (z * w) ** 2 / 2) - share
        return (
            xp.where(misfit.is_small, if_small, pull / xp.where(misfit.is_small, 1.0, error)),
            1 - pull,
            by_df / 2 + self._normaliser(xp, pred.log_df)[1],
        )

    def derivative_target(self, xp: Namespace, pred: Components, target: Array) -> Array:
        return -self.derivative(xp, pred, target)[0]

    def expected_curvature(self, xp: Namespace, pred: Components) -> tuple[Array, ...]:
        """Fisher's information. For log ν it is its upper bound, since it vanishes as ν grows."""
        df = xp.exp(clamp(xp, pred.log_df, _shape_limit(xp, pred.log_df)))
        of_location = (df + 1) / (df + 3) * xp.exp(-2 * pred.log_scale)
        return of_location, 2 * df / (df + 3), 1.0

    def _normaliser(self, xp: Namespace, log_df: Array) -> tuple[Array, Array]:
        """log(√(ν/2) Γ(ν/2) / Γ(ν/2 + ½)), which tends to 0, and its derivative for log ν."""
        df = xp.exp(clamp(xp, log_df, limit := _shape_limit(xp, log_df)))
        e = 1 / (df + 2)
        f = 1 / (df + 3)
        (low, low_slope), (high, high_slope) = (stirling_error(xp, 2 * x) for x in (e, f))
        rest = less_log1p(xp, e, e)  # e is never far from 0
        value = (xp.log1p(e / df) + rest * (df + 2)) / 2 + (low - high)
        value = value + relu(xp, -limit - log_df) / 2  # for a tiny ν, it grows as −log √ν
        return value, df / 2 * (rest - e * f + (low_slope - high_slope)) - e / (df + 1)


@primitive
def _times_difference(xp: Namespace, r: Array, difference: Array, count: Array) -> Array:
    """Its terms are equal at a count of 0, but XLA may round them apart, which a Hessian shows."""
    return r * difference


_times_difference.rule(0)(lambda xp, t, y, r, d, count: xp.where(count == 0, 0.0, t * d))
_times_difference.rule(1)(lambda xp, t, y, r, d, count: xp.where(count == 0, 0.0, r * t))


@primitive
def _vanishing(xp: Namespace, difference: Array, count: Array) -> Array:
    """A difference whose terms are equal at a count of 0, where XLA may round them apart.

    There it is exactly 0, but keeps the slope of the difference.
    """
    return xp.where(count == 0, 0.0, difference)


_vanishing.rule(0)(lambda xp, t, y, difference, count: t)


class NegativeBinomialNLLLoss(Rowwise):
    r"""The negative log-likelihood of a count, with a predicted mean and dispersion.

    Use it for counts that vary more than Poisson's. Each row is (log μ, log r), and the variance is
    μ + μ² / r. It tends to Poisson's likelihood as r grows.

    $$ \ell = r \log \left( 1 + \frac{\mu}{r} \right) + t \log \left( 1 + \frac{r}{\mu} \right)
    + \log \frac{\Gamma(r) \, t!}{\Gamma(t + r)} $$

    Args:
        axis: The axis that holds the two parameters.

    Examples:
        >>> xploss.NegativeBinomialNLLLoss(reduction="none")([[0.0, 0.0], [0.0, 50.0]], [0, 0])
        array([0.69314718, 1.        ])

    References:
        Lawless (1987), Negative binomial and mixed Poisson regression.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", components=("log_mean", "log_r")),
        Input("target", Domain.NON_NEGATIVE, per_row=True),
    )
    max_newton_step: ClassVar[Sequence[float]] = (8.0, 4.0)

    def formula(self, xp: Namespace, pred: Components, target: Array) -> Array:
        # Each Γ(x) is Γ(x + 1) / x by Stirling's formula, with the terms that cancel left out.
        t, (excess, r, odds, rise) = target, self._parts(xp, pred, target)
        is_tiny, divisor, count_odds = self._beside_count(xp, pred, r, t)
        per_count = -xp.log1p(r / (1 + t))
        # This is per_count − excess, in a form that does not cancel for a large r. It divides by
        # r, so a tiny r takes the plain difference instead.
        above = -pred.log_mean - xp.log(1 / (1 + t) + 1 / divisor)
        above = xp.where(is_tiny, per_count - excess, above)
        per_count = odds.tail + xp.where(odds.positive, per_count, above)
        errors = [stirling_error(xp, 1 / x)[0] for x in (1 + r, 1 + r + t, 1 + t, xp.ones_like(t))]
        ratio = xp.where(is_tiny, softplus(xp, count_odds), xp.log1p(t / divisor))
        gammas = ratio - (r + 0.5) * xp.log1p(t / (r + 1)) + xp.log1p(t) / 2
        gammas = gammas + _vanishing(xp, (errors[0] - errors[1]) + (errors[2] - errors[3]), t)
        expected = self._or_mean(xp, pred, excess, r * rise)
        return overflowed(xp, expected + times(xp, t, per_count) + gammas)

    def derivative(self, xp: Namespace, pred: Components, target: Array) -> tuple[Array, ...]:
        t, (excess, r, odds, rise) = target, self._parts(xp, pred, target)
        first, last, pull = 1 / (1 + r), 1 / (1 + r + t), times(xp, odds.complement, t)
        gap = less_log1p(xp, pull * first - odds.probability, xp.log1p(t / (r + 1)) - rise)
        errors = stirling_error(xp, first)[1] - stirling_error(xp, last)[1]
        by_r = r * (gap - t * last * first / 2) + _times_difference(xp, r, errors, t)
        is_tiny, divisor, count_odds = self._beside_count(xp, pred, r, t)
        by_r = by_r + (pull * first - xp.where(is_tiny, sigmoid(xp, count_odds), t / (divisor + t)))
        return self._or_mean(xp, pred, excess, r * odds.probability) - pull, overflowed(xp, by_r)

    def expected_curvature(self, xp: Namespace, pred: Components) -> tuple[Array, ...]:
        """Fisher's information. For log r, which has no closed form, it is that for a large r."""
        odds = Logistic(xp, pred.log_mean - pred.log_r)
        return xp.exp(pred.log_mean) * odds.complement, odds.probability**2 / 2

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """μ and r."""
        return xp.exp(raw)

    def _or_mean(self, xp: Namespace, pred: Components, excess: Array, x: Array) -> Array:
        """`x`, which tends to r · (μ / r), or μ itself where that ratio could underflow."""
        tiny = excess < -_shape_limit(xp, x)
        return xp.where(tiny, xp.exp(xp.where(tiny, pred.log_mean, 0.0)), x)

    def _beside_count(self, xp: Namespace, pred: Components, r: Array, t: Array) -> Sequence[Array]:
        """Where r is too small to divide by; r, with 1 there; and log(t / r) for use there."""
        is_tiny = pred.log_r < -_shape_limit(xp, r)
        log_ratio = xp.log(xp.where(t > 0, t, 1.0)) - pred.log_r
        return is_tiny, xp.where(is_tiny, 1.0, r), xp.where(t > 0, log_ratio, -math.inf)

    def _parts(
        self, xp: Namespace, pred: Components, target: Array
    ) -> tuple[Array, Array, Logistic, Array]:
        """log(μ / r), r, the logistic function of log(μ / r), and log(1 + μ / r)."""
        # Once r dwarfs both μ and 1, this is Poisson's likelihood, and a larger r changes nothing.
        info, limit = xp.finfo(target.dtype), _shape_limit(xp, target)
        highest = xp.clip(pred.log_mean + limit / 2, limit, math.log(info.max) - 2)
        lowest = -float(info.max) / 2
        log_r = xp.where(pred.log_r < lowest, lowest, pred.log_r)
        log_r = xp.where(log_r > highest, highest, log_r)
        excess = pred.log_mean - log_r
        # r takes up the rounding of that difference, or it would go into μ = r · exp(excess).
        rounding = pred.log_mean - (excess + log_r)
        r = xp.exp(log_r) * (1 + xp.where(xp.abs(rounding) < 1e-4, rounding, 0.0))
        odds = Logistic(xp, excess)
        return excess, r, odds, relu(xp, excess) + odds.tail
