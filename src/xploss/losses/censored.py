"""The likelihood of a time that is known only to lie between two bounds."""

import math
from collections.abc import Callable
from typing import ClassVar, Literal

from xploss._loss import Domain, Input, Pointwise, option, param
from xploss.losses._deviance import overflowed
from xploss.losses._series import less_log1p
from xploss.special import inverse_mills, log_ndtr, log_ratio, primitive, sigmoid, softplus
from xploss.typing import Array, Namespace, Param

__all__ = ["AFTLoss"]

# Each distribution gives −log P(a < Z < b), and its derivative as both bounds rise. `width` is
# b − a with all its digits. Where that is 0, they give the same for the density.


def _log_share(xp: Namespace, width: Array) -> Array:
    """log(1 − exp(−width)), or 0 for a width of 0."""
    far, tail = width > 1, xp.exp(-width)
    return xp.where(
        far,
        xp.log1p(-xp.where(far, tail, 0.0)),
        xp.log(xp.where(width == 0, 1.0, -xp.expm1(-width))),
    )


def _logistic(xp: Namespace, a: Array, b: Array, width: Array) -> tuple[Array, Array]:
    value = softplus(xp, a) + softplus(xp, -b) - _log_share(xp, width)
    return value, sigmoid(xp, a) - sigmoid(xp, -b)


@primitive
def _over_expm1(xp: Namespace, log: Array) -> Array:
    """x / (exp(x) − 1), given log x."""
    x = xp.exp(xp.where(log < -40, -40.0, log))
    return x / -xp.expm1(-x) * xp.exp(-x)  # XLA would merge a product of the two exponentials


@_over_expm1.rule(0)
def _(xp: Namespace, t: Array, y: Array, log: Array) -> Array:
    x = xp.exp(log)  # the quotient rule would cancel for a small x
    fall = xp.expm1(-xp.where(log < -40, 1.0, x))
    return y * xp.where(log < -40, -x / 2, less_log1p(xp, fall, -x) / fall) * t


def _extreme(xp: Namespace, a: Array, b: Array, width: Array) -> tuple[Array, Array]:
    log_hazard = b + _log_share(xp, width)  # of exp(b) − exp(a), which accrues between the bounds
    linear, held = (width == 0) | (log_hazard < -40), xp.where(log_hazard > 7, 7.0, log_hazard)
    value = xp.exp(a) - xp.where(linear, log_hazard, _log_share(xp, xp.exp(held)))
    return value, xp.exp(a) - xp.where(width == 0, 1.0, _over_expm1(xp, held))


def _normal(xp: Namespace, a: Array, b: Array, width: Array) -> tuple[Array, Array]:
    exact, closed = width == 0, xp.isfinite(a) & xp.isfinite(b)
    middle, span = xp.where(closed, a / 2 + b / 2, 0.0), xp.where(closed, width, 0.0)
    tilt = middle * span
    # A narrow interval's probability is a series about the density at its middle.
    narrow = exact | (closed & (span + xp.abs(tilt) < 4 * xp.finfo(a.dtype).eps ** (1 / 6)))
    z = xp.where(exact, a, xp.where(narrow, middle, 0.0))
    t, w = (xp.where(narrow, x, 0.0) ** 2 for x in (tilt, span))
    series = (w - t) * (1 / 24) + (t * t + 4 * t * w - 2 * w * w) * (1 / 2880)
    near = z / 2 * z + math.log(math.tau) / 2 - xp.log(xp.where(narrow & ~exact, span, 1.0))
    near_slope = z * (1 - w * (60 - t - 2 * w) * (1 / 720))

    # Any other is mirrored to the left of 0, where Φ(low) / Φ(high) does not cancel.
    mirrored, two_sided = a > -b, closed & ~narrow
    high = xp.where(narrow, 0.0, xp.where(mirrored, -a, b))
    low = xp.where(two_sided, xp.where(mirrored, -b, a), 0.0)
    drop = xp.where(two_sided, xp.where(mirrored, -tilt, tilt), -math.inf)  # of the log density
    hazards = inverse_mills(xp, xp.where(two_sided, high, 0.0)) / inverse_mills(xp, low)
    ratio = xp.exp(drop) * hazards
    slope = inverse_mills(xp, high) * xp.expm1(drop) / (1 - ratio)
    far = xp.where(high == -math.inf, math.inf, -log_ndtr(xp, high) - xp.log1p(-ratio))
    return (
        xp.where(narrow, near + series, far),
        xp.where(narrow, near_slope, xp.where(mirrored, -slope, slope)),
    )


_DISTRIBUTIONS: dict[str, Callable[..., tuple[Array, Array]]] = {
    "normal": _normal,
    "logistic": _logistic,
    "extreme": _extreme,
}


class AFTLoss(Pointwise):
    r"""The negative log-likelihood of a censored time, in the accelerated failure time model.

    Use it to predict how long something takes, when some have not happened yet. It takes
    `pred, lower, upper`, and the logarithm of the time is pred + σZ. Equal bounds are an observed
    time. `upper` is ∞ if the event is still to come, and `lower` is 0 if it came before `upper`.
    Bounds in the wrong order give NaN. With z(t) = (log t − pred) / σ, and Z's density f and
    distribution function F:

    $$ \ell = -\log \frac{f(z(t))}{\sigma t} \qquad \text{or} \qquad
    \ell = -\log \big( F(z(\text{upper})) - F(z(\text{lower})) \big) $$

    Args:
        aft_loss_distribution: That of Z: `"normal"`, `"logistic"` or `"extreme"`, for log-normal,
            log-logistic and Weibull times.
        aft_loss_distribution_scale: σ.

    Examples:
        >>> xploss.AFTLoss(reduction="none")([0.0, 0.0], [1.0, 1.0], [1.0, float("inf")])
        array([0.91893853, 0.69314718])

    References:
        Barnwal, Cho and Hocking (2022), Survival regression with accelerated failure time model in
        XGBoost.
    """

    aft_loss_distribution: Literal["normal", "logistic", "extreme"] = option(
        default="normal", choices=tuple(_DISTRIBUTIONS)
    )
    aft_loss_distribution_scale: Param = param(default=1.0, gt=0)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("pred"),
        Input("lower", Domain.NON_NEGATIVE),
        Input("upper", Domain.POSITIVE),
    )
    max_newton_step: ClassVar[float] = 2.0
    """Where the loss is nearly linear, Newton's step would overflow a booster's scores."""

    def formula(self, xp: Namespace, pred: Array, lower: Array, upper: Array) -> Array:
        return self._parts(xp, pred, lower, upper)[0]

    def derivative(self, xp: Namespace, pred: Array, lower: Array, upper: Array) -> Array:
        return self._parts(xp, pred, lower, upper)[1]

    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """The time at Z = 0: the median, or for `"extreme"` the Weibull distribution's scale."""
        return xp.exp(raw)

    def _parts(self, xp: Namespace, pred: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        scale, valid = self.aft_loss_distribution_scale, (lower <= upper) & (lower < math.inf)
        starts, ends, rate = lower > 0, upper < math.inf, 1 / scale
        lower, upper = xp.where(starts, lower, 1.0), xp.where(ends, upper, 1.0)
        a = xp.where(starts, (xp.log(lower) - pred) * rate, -math.inf)
        b = xp.where(ends, (xp.log(upper) - pred) * rate, math.inf)
        width = xp.where(starts & ends, log_ratio(xp, upper, lower, upper - lower) * rate, math.inf)
        value, slope = _DISTRIBUTIONS[self.aft_loss_distribution](xp, a, b, width)
        value = overflowed(xp, value) + xp.where(width == 0, xp.log(lower) + xp.log(scale), 0.0)
        return xp.where(valid, value, math.nan), xp.where(valid, -slope * rate, math.nan)
