"""The p-norms of rows, with differences that keep their digits when two rows are close."""

import math
from typing import Protocol, Self

from xploss.special import Direction, log_ratio, primitive, row_sum, sum_of_others
from xploss.typing import Array, Namespace


class Norm(Protocol):
    """The norm of each row."""

    def gradient(self, factor: Array) -> Array:
        """Its gradient times a factor for each row."""

    def excess_over(self, other: Self, gap: Array) -> Array:
        """This norm less the other, given `gap`, this row less the other."""


def norm_of(xp: Namespace, x: Array, p: float, beside: tuple[Array, Array] | None = None) -> Norm:
    """`beside` is a row whose gradient will be subtracted from this one's, and x less that row."""
    return _Euclidean(xp, x) if p == 2 else _Norm(xp, x, p, beside)


class _Euclidean(Direction):
    def gradient(self, factor: Array) -> Array:
        return self.unit * factor


class _Norm:
    """Each row is divided by its peak, which keeps the powers in range."""

    def __init__(
        self, xp: Namespace, x: Array, p: float, beside: tuple[Array, Array] | None = None
    ) -> None:
        self._xp, self._x, self._p, info = xp, x, p, xp.finfo(x.dtype)
        self._extreme = xp.min if p < 0 else xp.max
        self._sign, self._size, self._beside = xp.sign(x), xp.abs(x), beside
        self._peak = self._extreme(self._size, axis=-1, keepdims=True)
        if p not in (0, 1, math.inf, -math.inf):
            tiny = float(info.smallest_normal)  # the scale's reciprocal must be a normal number
            self._scale = xp.where(self._peak < tiny, 0.0, xp.clip(self._peak, max=1 / tiny))
            self._inverse = _power(xp, self._scale, -1)
            self._finite_size = xp.clip(self._size, max=float(info.max))
            self._ratio = self._finite_size * self._inverse
            self._total = row_sum(xp, _power(xp, self._ratio, p))
            self._root = _power(xp, self._total, 1 / p)
            self._length = xp.where(self._peak == math.inf, math.inf, self._root * self._scale)

    def gradient(self, factor: Array) -> Array:
        xp, p, top = self._xp, self._p, self._size == self._peak
        if p in (0, 1):
            return self._sign * (p * factor)
        if math.isinf(p):
            top = xp.astype(top, factor.dtype)
            return self._sign * top * (factor / row_sum(xp, top))
        rate = self._sign * self._share(p - 1)
        own = self._share(p - 2) * sum_of_others(xp, self._share(p), top)
        bend = (p - 1) * factor * _power(xp, self._root, -1)
        return _with_hessian(xp, rate * factor, self._x, own, rate, top, bend, self._inverse)

    def _share(self, k: float) -> Array:
        """(|x| / ‖x‖)ᵏ."""
        xp, p = self._xp, self._p
        share = _power(xp, self._ratio, k) * _power(xp, self._total, -k / p)
        if self._beside is None or abs(p) <= 4:
            return share
        # A high power magnifies the rounding of x. If both gradients have the same, it cancels.
        other, gap = _Norm(xp, self._beside[0], p), self._beside[1]
        growth = _growth(xp, self._size, other._size, self._rise(other, gap))
        whole = _growth(xp, self._length, other._length, self.excess_over(other, gap))
        close = (xp.abs(p * growth) < 2) & (xp.abs(p * whole) < 2)
        return xp.where(
            close, other._share(k) * xp.exp(k * xp.where(close, growth - whole, 0.0)), share
        )

    def _rise(self, other: Self, gap: Array) -> Array:
        """|x| less the other row's."""
        same = self._sign * other._sign > 0
        return self._xp.where(same, self._sign * gap, self._size - other._size)

    def excess_over(self, other: Self, gap: Array) -> Array:
        xp, p, rise = self._xp, self._p, self._rise(other, gap)
        if p in (0, 1):
            return row_sum(xp, rise if p == 1 else xp.abs(self._sign) - xp.abs(other._sign))
        if math.isinf(p):
            close = xp.max(xp.abs(rise), axis=-1, keepdims=True) < other._peak / 2
            tie = xp.isinf(other._size) & xp.isinf(other._peak)
            below = xp.where(tie, 0.0, other._size - other._peak)
            excess = self._extreme(rise + below, axis=-1, keepdims=True)
            return xp.where(close, excess, self._peak - other._peak)
        ratio = self._finite_size * other._inverse
        close, rise = _rise_of_power(xp, ratio, other._ratio, rise * other._inverse, p)
        rise = xp.where(close, rise, _power(xp, ratio, p) - _power(xp, other._ratio, p))
        total, rise = row_sum(xp, _power(xp, ratio, p)), row_sum(xp, rise)
        close, rise = _rise_of_power(xp, total, other._total, rise, 1 / p)
        return xp.where(close, rise * other._scale, self._length - other._length)


@primitive
def _with_hessian(xp: Namespace, gradient: Array, x: Array, *parts: Array) -> Array:
    """A norm's gradient, with the parts of a Hessian that does not cancel at the peak."""
    return gradient


@_with_hessian.rule(1)
def _(xp: Namespace, t: Array, y: Array, gradient: Array, x: Array, *parts: Array) -> Array:
    own, rate, top, bend, inverse = parts
    return (own * t - rate * sum_of_others(xp, rate * t, top)) * bend * inverse


def _power(xp: Namespace, x: Array, p: float) -> Array:
    """xᵖ, where every power of 0 is 0."""
    return x**p if p in (1, 2, 3, 4) else xp.where(x == 0, 0.0, xp.where(x == 0, 1.0, x) ** p)


def _growth(xp: Namespace, x: Array, y: Array, gap: Array) -> Array:
    """log(x / y), given x − y. It is ∞ unless both are positive."""
    both = (x > 0) & (y > 0)
    return xp.where(both, log_ratio(xp, *(xp.where(both, z, 1.0) for z in (x, y, gap))), math.inf)


def _rise_of_power(xp: Namespace, x: Array, y: Array, gap: Array, p: float) -> tuple[Array, Array]:
    """Where xᵖ − yᵖ would cancel, and its value there."""
    growth = p * _growth(xp, x, y, gap)
    close = xp.abs(growth) < 1
    return close, _power(xp, y, p) * xp.expm1(xp.where(close, growth, 0.0))
