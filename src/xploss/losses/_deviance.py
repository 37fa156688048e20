"""The deviance of the Tweedie family, which includes the Poisson and gamma distributions."""

import math

from xploss.special import magnitude, polynomial, times
from xploss.typing import Array, Namespace


def overflowed(xp: Namespace, x: Array) -> Array:
    """`x`, with ∞ where it came out as ∞ − ∞. The core restores an input's NaN."""
    return xp.where(xp.isnan(x), math.inf, x)


def products(xp: Namespace, *pairs: tuple[Array, Array]) -> tuple[list[Array], Array]:
    """The product of each pair in a common unit, and that unit, which is a power of two.

    Terms that overflow or underflow alone can then be added, if their sum is in range.
    """
    first, *others = (xp.abs(u * v) for u, v in pairs)
    size = sum(others, first)
    step = 2.0 ** (math.frexp(xp.finfo(size.dtype).max)[1] // 2)
    large, small, one = size > step, size < 1 / step, xp.ones_like(size)
    scale = xp.where(large, 1 / step, xp.where(small, step, one))
    return [u * scale * v for u, v in pairs], xp.where(large, step, xp.where(small, 1 / step, one))


class Deviance:
    """Half the Tweedie deviance of a target t from the mean μ = exp(x), and its derivatives.

    With a = 1 − power and b = 2 − power it is (μᵇ − tᵇ) / b − (t μᵃ − tᵇ) / a. Each of the three
    terms is kept as two factors, which stay in range when the term or a part of it does not.
    """

    def __init__(self, xp: Namespace, x: Array, t: Array, power: float) -> None:
        self._xp, self._t, self._power = xp, t, power
        self._a, self._b = a, b = 1 - power, 2 - power
        self._log_t = xp.log(xp.where(t > 0, t, 1.0))
        self._gap = x - self._log_t
        self._root_a, root_b = (xp.exp(k / 2 * x) if k else xp.ones_like(x) for k in (a, b))
        self._mean = root_b, root_b
        self._cross = (
            (times(xp, t, self._root_a), xp.where(t == 0, 1.0, self._root_a)) if a else (t, 1)
        )

    def value(self) -> Array:
        xp, a, b, gap = self._xp, self._a, self._b, self._gap
        (mean, cross, target), unit = products(xp, self._mean, self._cross, self._target_term())
        radius = 1 / max(abs(a), abs(b))

        def rise(term: Array, k: float) -> Array:
            """(term − tᵇ) / k, where the term is tᵇ exp(k · gap)."""
            if k == 0:
                return times(xp, target, gap)
            if abs(k) * radius > 0.4:
                return (term - target) * (1 / k)
            close = (self._t > 0) & (xp.abs(k * gap) < 1)
            small = target * xp.expm1(xp.where(close, k * gap, 0.0))
            return xp.where(close, small, term - target) * (1 / k)

        # The rises cancel at a good fit, where tᵇ Σ (bⁿ⁻¹ − aⁿ⁻¹) gapⁿ / n! takes over.
        near = (self._t > 0) & (xp.abs(gap) < radius)
        z = xp.where(near, gap, 0.0)
        orders = range(11 if xp.finfo(z.dtype).bits == 32 else 19, 1, -1)
        terms = [
            (b ** (n - 1) - a ** (n - 1)) * radius ** (n - 2) / math.factorial(n) for n in orders
        ]
        series = polynomial(z * (1 / radius), terms) * z * z
        return overflowed(
            xp, xp.where(near, target * series, rise(mean, b) - rise(cross, a)) * unit
        )

    def derivative(self, order: int) -> Array:
        """The first or second, which is bⁿ⁻¹ μᵇ − aⁿ⁻¹ t μᵃ."""
        xp, i, j = self._xp, self._b ** (order - 1), self._a ** (order - 1)
        if i * j == 0:  # one term is left, with the coefficient 1
            return math.prod(self._cross if j else self._mean)
        (mean, cross), unit = products(xp, self._mean, self._cross)
        difference = (i * mean - j * cross) * unit
        if self._a * self._b <= 0:
            return difference
        # Both terms grow on the same side, and may both be infinite.
        negative = i * (self._gap - math.log(j / i)) < 0
        return xp.where(xp.isnan(difference) & negative, -math.inf, overflowed(xp, difference))

    def target_slope(self) -> Array:
        """(tᵃ − μᵃ) / a, as a multiple of the larger power."""
        xp, t, a = self._xp, self._t, self._a
        if self._power == 0:
            (target, mean), unit = products(xp, (t, 1), (self._root_a, self._root_a))
            return (target - mean) * unit
        gap = xp.where(t > 0, self._gap, math.inf)
        if a == 0:
            return -gap
        share = xp.expm1(-abs(a) * magnitude(xp, gap)) * (1 / abs(a))
        root = xp.where(a * gap > 0, self._root_a, xp.where(t > 0, self._root_of_t(1), math.inf))
        return times(xp, times(xp, xp.where(gap > 0, share, -share), root), root)

    def _target_term(self) -> tuple[Array, Array]:
        xp, t, power = self._xp, self._t, self._power
        if power in (0, 1, 2):
            return [(t, t), (t, 1), (xp.ones_like(t), 1)][int(power)]
        # Between 1 and 2 this term never dominates, so the cheaper exponential is accurate enough.
        if 1 < power < 1.5:
            return t, xp.exp(self._a * self._log_t)
        if 1.5 <= power < 2:
            return xp.where(t > 0, xp.exp(self._b * self._log_t), 0.0), 1
        return (xp.where(t > 0, self._root_of_t(2), 0.0),) * 2

    def _root_of_t(self, order: int) -> Array:
        """The square root of t to the power of `order - power`, where t is positive."""
        xp, t = self._xp, self._t
        # The exponent as the dtype holds it, and the rest, which a large log t would magnify.
        fraction, exponent = math.frexp(order - self._power)
        grid = float(xp.finfo(t.dtype).eps) / 2
        held = math.ldexp(round(fraction / grid) * grid, exponent)
        rest = math.fsum([order, -self._power, -held])
        return xp.where(t > 0, t, 1.0) ** (held / 2) * (1 + rest / 2 * self._log_t)
