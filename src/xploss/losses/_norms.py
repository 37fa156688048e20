"""The p-norms of rows, with differences that keep their digits when two rows are close."""

import math
from typing import Protocol, Self

from xploss.special import Direction, primitive, row_sum, sum_of_others
from xploss.typing import Array, Namespace


class Norm(Protocol):
    """The norm of each row."""

    def gradient(self, slope: Array) -> Array:
        """The gradient of a function of the norm that has this slope."""

    def excess_over(self, other: Self, gap: Array) -> Array:
        """This norm less the other, given `gap`, this row less the other."""


def norm_of(xp: Namespace, x: Array, p: float) -> Norm:
    return _Euclidean(xp, x) if p == 2 else _Norm(xp, x, p)


class _Euclidean(Direction):
    def gradient(self, slope: Array) -> Array:
        return self.unit * slope


class _Norm:
    """Each row is divided by its peak, which keeps the powers in range."""

    def __init__(self, xp: Namespace, x: Array, p: float) -> None:
        self._xp, self._x, self._p, info = xp, x, p, xp.finfo(x.dtype)
        self._extreme = xp.min if p < 0 else xp.max
        self._sign, self._size = xp.sign(x), xp.abs(x)
        self._peak = self._extreme(self._size, axis=-1, keepdims=True)
        if p not in (0, 1, math.inf, -math.inf):
            tiny = float(info.smallest_normal)  # the scale's reciprocal must be a normal number
            self._scale = xp.where(self._peak < tiny, 0.0, xp.clip(self._peak, max=1 / tiny))
            self._inverse = _power(xp, self._scale, -1)
            self._ratio = xp.clip(self._size, max=float(info.max)) * self._inverse
            self._total = row_sum(xp, _power(xp, self._ratio, p))

    def gradient(self, slope: Array) -> Array:
        xp, p = self._xp, self._p
        if p in (0, 1):
            return self._sign * (p * slope)
        if math.isinf(p):
            top = xp.astype(self._size == self._peak, slope.dtype)
            return self._sign * top * (slope / row_sum(xp, top))
        top, rate = self._size == self._peak, self._sign * _power(xp, self._ratio, p - 1)
        own = sum_of_others(xp, _power(xp, self._ratio, p), top) * _power(xp, self._ratio, p - 2)
        bend = (p - 1) * _power(xp, self._total, 1 / p - 2) * slope
        gradient = rate * (slope * _power(xp, self._total, 1 / p - 1))
        return _with_hessian(xp, gradient, self._x, own, rate, top, bend, self._inverse)

    def excess_over(self, other: Self, gap: Array) -> Array:
        xp, p = self._xp, self._p
        if p == 0:
            return row_sum(xp, xp.abs(self._sign) - xp.abs(other._sign))
        rise = xp.where(self._sign * other._sign > 0, self._sign * gap, self._size - other._size)
        if p == 1:
            return row_sum(xp, rise)
        if math.isinf(p):
            close = xp.max(xp.abs(rise), axis=-1, keepdims=True) < other._peak / 2
            below = xp.where(
                xp.isinf(other._size) & xp.isinf(other._peak), 0.0, other._size - other._peak
            )
            excess = self._extreme(rise + below, axis=-1, keepdims=True)
            return xp.where(close, excess, self._peak - other._peak)
        ratio = xp.clip(self._size, max=float(xp.finfo(gap.dtype).max)) * other._inverse
        close, rise = _rise_of_power(xp, other._ratio, rise * other._inverse, p)
        plain = _power(xp, ratio, p) - _power(xp, other._ratio, p)
        close, rise = _rise_of_power(
            xp, other._total, row_sum(xp, xp.where(close, rise, plain)), 1 / p
        )
        return xp.where(close, rise * other._scale, self._length - other._length)

    @property
    def _length(self) -> Array:
        root = _power(self._xp, self._total, 1 / self._p)
        return self._xp.where(self._peak == math.inf, math.inf, root * self._scale)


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


def _rise_of_power(xp: Namespace, x: Array, step: Array, p: float) -> tuple[Array, Array]:
    """Where the step is small beside x, and (x + step)ᵖ − xᵖ there."""
    small = xp.abs(step) < x / 4
    growth = xp.log1p(xp.where(small, step, 0.0) / xp.where(small, x, 1.0))
    return small, _power(xp, x, p) * xp.expm1(p * growth)
