"""Negative log-likelihoods and divergences."""

import math
import numbers
from typing import Any, ClassVar, Literal, get_args

from xploss._loss import Domain, Input, Pointwise, Rowwise, option, param
from xploss.losses._deviance import Deviance, overflowed, products
from xploss.losses._series import stirling_error
from xploss.special import log_ratio, row_sum, times, times_exp, xlogy
from xploss.typing import Array, Namespace, Param, Reduction

__all__ = [
    "GammaLoss",
    "GaussianNLLLoss",
    "GeneralizedKLLoss",
    "KLDivLoss",
    "PoissonNLLLoss",
    "TweedieLoss",
]


class _OfAmounts(Pointwise):
    """A loss whose target is not negative, unless an option says otherwise."""

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", Domain.NON_NEGATIVE))


def _finite_number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError("must be a number")
    if not math.isfinite(value):
        raise ValueError("must be finite")
    return float(value)


class PoissonNLLLoss(_OfAmounts):
    r"""The negative log-likelihood of a count t under a Poisson distribution.

    Use it for counts and rates. The prediction x is the logarithm of the rate, or the rate itself:

    $$ \ell = e^x - t x \qquad \text{or} \qquad \ell = x - t \log(x + \varepsilon) $$

    Args:
        log_input: Whether the prediction is the logarithm of the rate.
        full: Whether to add Stirling's approximation of log t!, which is
            t log t − t + ½ log 2πt, where t > 1. With `"exact"` it adds log t! itself, so that the
            value can be compared with that of `NegativeBinomialNLLLoss`.
        eps: What is added to the rate inside the logarithm, if `log_input` is false.

    Examples:
        >>> xploss.PoissonNLLLoss().value_and_grad([0.0], [3])
        (np.float64(1.0), array([-2.]))

    References:
        McCullagh and Nelder (1989), Generalized linear models, Chapter 6.
    """

    log_input: bool = option(default=True)
    full: bool | Literal["exact"] = option(default=False, choices=(False, True, "exact"))
    eps: Param = param(default=1e-8, ge=0)

    max_newton_step: ClassVar[float] = 8.0
    """Far from the target, Newton's step in a logarithm would overflow a booster's scores."""

    def domains(self) -> dict[str, Domain]:
        return {} if self.log_input else {"pred": Domain.NON_NEGATIVE}

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        if self.log_input:
            root = xp.exp(0.5 * pred)
            (rate, count), unit = products(xp, (root, root), (target, 1))
            value = (rate - times(xp, count, pred)) * unit
        else:
            value = pred - xlogy(xp, target, pred + self.eps)
        if self.full:
            # Stirling's terms cancel the others at a good fit, so they are summed as a deviance.
            count = xp.where(target > 1, target, 1.0)
            if self.log_input:
                deviance = Deviance(xp, pred, count, 1).value()
            else:  # in halves, since the product alone may overflow
                gap = self._log_gap(xp, pred, count)
                deviance = 2 * ((pred - count) / 2 - count * (gap / 2))
            value = xp.where(target > 1, deviance + (xp.log(count) + math.log(math.tau)) / 2, value)
        if self.full == "exact":
            value = value + self._beyond_stirling(xp, target)[0]
        return overflowed(xp, value)

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        if self.log_input:
            return Deviance(xp, pred, target, 1).derivative(1)
        return 1 - target / self._divisor(xp, pred, target)

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        if self.log_input:
            return Deviance(xp, pred, target, 1).derivative(2)
        rate = self._divisor(xp, pred, target)
        return times(xp, target / rate, 1 / rate)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        slope = -pred if self.log_input else -xp.log(pred + self.eps)
        if not self.full:
            return slope
        count = xp.where(target > 1, target, 1.0)
        slope = xp.where(target > 1, 0.5 / count - self._log_gap(xp, pred, count), slope)
        return slope + self._beyond_stirling(xp, target)[1] if self.full == "exact" else slope

    def _beyond_stirling(self, xp: Namespace, t: Array) -> tuple[Array, Array]:
        """What log t! has beyond the terms that `full=True` adds, and the derivative of that."""
        error, slope = stirling_error(xp, 1 / xp.where(t > 1, t, 1 + t))
        # Up to 1, it is Stirling's formula for Γ(1 + t), less that for Γ(1).
        rest = (t + 0.5) * xp.log1p(t) - t - stirling_error(xp, xp.ones_like(t))[0]
        rise = xp.log1p(t) - 0.5 / (1 + t)
        return xp.where(t > 1, error, error + rest), xp.where(t > 1, slope, slope + rise)

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The mean."""
        return xp.exp(raw) if self.log_input else raw + self.eps

    def _divisor(self, xp: Namespace, pred: Array, target: Array) -> Array:
        rate = pred + self.eps
        return xp.where((rate == 0) & (target == 0), 1.0, rate)

    def _log_gap(self, xp: Namespace, pred: Array, count: Array) -> Array:
        """log(rate / count)."""
        if self.log_input:
            return pred - xp.log(count)
        return log_ratio(xp, pred + self.eps, count, (pred - count) + self.eps)


class TweedieLoss(_OfAmounts):
    r"""Half the deviance of a Tweedie distribution whose mean is μ = exp(pred).

    Use it with a power between 1 and 2 for amounts that are often exactly 0 and otherwise skewed,
    such as insurance claims or rainfall. It is 0 at a perfect fit.

    $$ \ell = \frac{\max(t, 0)^{2-p}}{(1-p)(2-p)} - \frac{t \mu^{1-p}}{1-p}
    + \frac{\mu^{2-p}}{2-p} $$

    The target t may be any number if p ≤ 0, must be at least 0 if p < 2, and otherwise must be
    positive.

    Args:
        power: The power p of the mean to which the variance is proportional. At 0 the loss is
            (μ − t)² / 2. At 1 and 2 it is the limit, half the Poisson and the gamma deviance.

    Examples:
        >>> xploss.TweedieLoss(power=1.5, reduction="none")([0.0, 0.0], [0.0, 1.0])
        array([2., 0.])

    References:
        Jørgensen (1987), Exponential dispersion models.
    """

    power: float = option(default=1.5, convert=_finite_number)

    max_newton_step: ClassVar[float] = 8.0
    """Far from the target, Newton's step in a logarithm would overflow a booster's scores."""

    def domains(self) -> dict[str, Domain]:
        if self.power <= 0:
            return {"target": Domain.REAL}
        return {"target": Domain.NON_NEGATIVE if self.power < 2 else Domain.POSITIVE}

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return Deviance(xp, pred, target, self.power).value()

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return Deviance(xp, pred, target, self.power).derivative(1)

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return Deviance(xp, pred, target, self.power).derivative(2)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return Deviance(xp, pred, target, self.power).target_slope()

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The mean."""
        return xp.exp(raw)


class GammaLoss(TweedieLoss):
    r"""Half the deviance of a gamma distribution whose mean is μ = exp(pred).

    Use it for positive targets t whose spread grows in proportion to their mean, such as durations
    and costs. It is `TweedieLoss` with a power of 2, and 0 at a perfect fit.

    $$ \ell = \log \frac{\mu}{t} + \frac{t}{\mu} - 1 $$

    Examples:
        >>> xploss.GammaLoss(reduction="none").grad([0.0, 0.0], [1.0, 3.0])
        array([ 0., -2.])

    References:
        McCullagh and Nelder (1989), Generalized linear models, Chapter 8.
    """

    power: ClassVar[float] = 2.0  # type: ignore[misc]

    inputs: ClassVar[tuple[Input, ...]] = (Input("pred"), Input("target", Domain.POSITIVE))


class GaussianNLLLoss(Pointwise):
    r"""The negative log-likelihood of the target under a Gaussian: mean `pred`, variance `var`.

    Use it when the model predicts its own uncertainty. The variance is a third input, which may
    lack trailing axes or have axes of length 1. With v = max(var, ε):

    $$ \ell = \frac{1}{2} \left( \log v + \frac{(\text{pred} - \text{target})^2}{v} \right) $$

    As in torch, the gradient for a variance below the floor is the one at the floor, and not 0, so
    that a variance that has collapsed can recover.

    Args:
        full: Whether to add the constant ½ log 2π.
        eps: The floor ε of the variance.

    Examples:
        >>> xploss.GaussianNLLLoss().value_and_grad([3.0], [1.0], [1.0], wrt=("pred", "var"))
        (np.float64(2.0), (array([2.]), array([-1.5])))

    References:
        Nix and Weigend (1994), Estimating the mean and variance of the target probability
        distribution.
    """

    full: bool = option(default=False)
    eps: Param = param(default=1e-6, ge=0)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("target"),
        Input("var", Domain.NON_NEGATIVE, broadcasts=True),
    )

    def formula(self, xp: Namespace, pred: Array, target: Array, var: Array) -> Array:
        misfit = 0.5 * (pred - target) * self.derivative(xp, pred, target, var)
        value = 0.5 * xp.log(self._floored(xp, var)) + misfit
        return value + 0.5 * math.log(math.tau) if self.full else value

    def derivative(self, xp: Namespace, pred: Array, target: Array, var: Array) -> Array:
        return (pred - target) / self._floored(xp, var)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array, var: Array) -> Array:
        return -self.derivative(xp, pred, target, var)

    def derivative_var(self, xp: Namespace, pred: Array, target: Array, var: Array) -> Array:
        slope = self.derivative(xp, pred, target, var)
        # (1/v − slope²) / 2. A small slope's square may underflow, so it joins the quotient.
        steep = xp.abs(slope) > 1
        misfit = xp.where(steep, 0.0, slope * (pred - target))
        square = xp.where(steep, 0.5 * slope * slope, 0.0)
        return 0.5 * (1 - misfit) / self._floored(xp, var) - square

    def surrogate_regions(
        self, xp: Namespace, pred: Array, target: Array, var: Array
    ) -> dict[str, Array]:
        """Below its floor, the variance is given a gradient that the value does not have."""
        return {"var": var <= self.eps}

    def _floored(self, xp: Namespace, var: Array) -> Array:
        return xp.where(var < self.eps, self.eps, var)


class KLDivLoss(_OfAmounts):
    r"""The terms of the Kullback–Leibler divergence of log-probabilities x from a target t.

    Use it to match a distribution, as in distillation. The default reduction, `"batchmean"`, sums
    each sample's terms, which gives its divergence. One term alone may be negative.

    $$ \ell = t (\log t - x) $$

    A target of 0 adds 0, even where x is −∞.

    Args:
        log_target: Whether the target is given as log t.

    Examples:
        >>> xploss.KLDivLoss()([[-0.25, -1.5]], [[1.0, 0.0]])
        np.float64(0.25)

    References:
        Kullback and Leibler (1951), On information and sufficiency.
    """

    reduction: Reduction = option(default="batchmean", choices=get_args(Reduction), kw_only=True)
    log_target: bool = option(default=False)

    unboostable: ClassVar[str] = "it needs log-probabilities. Use CrossEntropyLoss"

    def domains(self) -> dict[str, Domain]:
        return {"target": Domain.REAL} if self.log_target else {}

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        if self.log_target:
            return times_exp(xp, target - pred, target)
        return times(xp, target, xp.log(xp.where(target == 0, 1.0, target)) - pred)

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return -(xp.exp(0.5 * target) ** 2 if self.log_target else target)

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        if self.log_target:
            return times_exp(xp, target - pred + 1, target)
        return xp.where(
            target == 0, -math.inf, xp.log(xp.where(target == 0, 1.0, target)) - pred + 1
        )


class GeneralizedKLLoss(Rowwise):
    r"""The Kullback–Leibler divergence between rows that need not sum to 1.

    Use it for intensities, spectra and non-negative matrix factorisation. The prediction x is a
    logarithm and the target t is not. Each term is half a Poisson deviance, so none is negative.

    $$ \ell = \sum_i t_i (\log t_i - x_i) - t_i + e^{x_i} $$

    Args:
        axis: The axis to sum over.

    Examples:
        >>> xploss.GeneralizedKLLoss()([[0.0, 0.0]], [[1.0, 0.0]])
        np.float64(1.0)

    References:
        Csiszár (1991), Why least squares and maximum entropy? An axiomatic approach to inference
        for linear inverse problems.
    """

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred", padding=-math.inf),
        Input("target", Domain.NON_NEGATIVE, padding=0),
    )

    def formula(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return row_sum(xp, Deviance(xp, pred, target, 1).value())

    def derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return Deviance(xp, pred, target, 1).derivative(1)

    def second_derivative(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return Deviance(xp, pred, target, 1).derivative(2)

    def hessian_product(self, xp: Namespace, pred: Array, target: Array, vector: Array) -> Array:
        return self.second_derivative(xp, pred, target) * vector

    def derivative_target(self, xp: Namespace, pred: Array, target: Array) -> Array:
        return Deviance(xp, pred, target, 1).target_slope()
