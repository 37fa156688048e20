"""The error function, and the normal distribution's tails."""

import math
from itertools import zip_longest

from xploss._graph.primitives import primitive
from xploss.special._elementwise import magnitude, polynomial, times
from xploss.typing import Array, Namespace

_TAIL_FIT = {
    32: (
        4.00372749e-05, -4.62688456e-05, -0.000367041025, 0.000937530123, 0.00125338934,
        -0.0118817799, 0.0341565984, -0.0596376407, 0.0648223605, -0.0237810781, -0.06781055,
        0.626504028,
    ),
    64: (
        -1.2604423279566171e-11, 4.1866199009567823e-10, 5.717691359971212e-10,
        -4.102643608774431e-09, -6.8723186358073055e-09, 2.0515837361438217e-08,
        5.1260799273669116e-08, -7.021386363835974e-08, -3.0864858198546697e-07,
        1.7785706671697957e-07, 1.7364215072975777e-06, -3.653992970347862e-07,
        -1.005037951890443e-05, 2.474592091138033e-06, 6.254970466653312e-05,
        -5.2579858060880743e-05, -0.00038991614156301936, 0.0009443451721947271,
        0.0012646959086853248, -0.011885257458553993, 0.034154013671946565, -0.05963683170769489,
        0.06482257935138158, -0.02378114717672456, -0.0678105530622906, 0.6265040291348648,
    ),
}  # fmt: skip
"""By the dtype's bits, `mpmath.chebyfit` of (z + ½) exp(z²) erfc(z) in s = (z − 3) / (z + 3)."""

_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)
]
_ROOT_HALF = math.sqrt(0.5)


def _scaled_tail(xp: Namespace, z: Array) -> Array:
    """exp(z²) erfc(z), for z ≥ 0."""
    return polynomial(1 - 6 / (z + 3), _TAIL_FIT[xp.finfo(z.dtype).bits]) / (z + 0.5)


def _gaussian(xp: Namespace, x: Array) -> Array:
    """exp(−x²), with a derivative of 0 and not NaN at infinity."""
    x = xp.where(xp.abs(x) > 40, 40.0, x)
    return xp.exp(-x * x)


def _tail(xp: Namespace, x: Array) -> Array:
    """erfc(|x|)."""
    return _scaled_tail(xp, magnitude(xp, x)) * _gaussian(xp, x)


def _near_zero(xp: Namespace, x: Array) -> tuple[Array, Array]:
    """Where |x| < ½, and erf(x) there."""
    near = xp.abs(x) < 0.5
    x, count = xp.where(near, x, 0.0), 7 if xp.finfo(x.dtype).bits == 32 else 13
    return near, x * polynomial(x * x, _ERF_SERIES[:count][::-1])


@primitive
def erf(xp: Namespace, x: Array) -> Array:
    """The error function, 2/√π times the integral of exp(−u²) from 0 to x."""
    tail = _tail(xp, x)
    return xp.where(*_near_zero(xp, x), xp.where(x <= 0, tail - 1, 1 - tail))


@primitive
def erfc(xp: Namespace, x: Array) -> Array:
    """1 − erf(x), which keeps its digits for a large x."""
    (near, series), tail = _near_zero(xp, x), _tail(xp, x)
    return xp.where(near, 1 - series, xp.where(x <= 0, 2 - tail, tail))


@primitive
def log_ndtr(xp: Namespace, x: Array) -> Array:
    """The logarithm of the standard normal distribution function, accurate in both tails."""
    z = _ROOT_HALF * x
    scaled, negative = (
        xp.where(x <= 0, _scaled_tail(xp, magnitude(xp, z)), 1.0),
        xp.where(x <= 0, x, 0.0),
    )
    below = xp.log(0.5 * scaled) - 0.5 * negative * negative
    tail = _tail(xp, z)
    return xp.where(x <= 0, below, -xp.log1p(tail / (2 - tail)))


@primitive
def inverse_mills(xp: Namespace, x: Array) -> Array:
    """The standard normal density over the distribution function: the derivative of `log_ndtr`."""
    z = _ROOT_HALF * x
    below, above = 1 / _scaled_tail(xp, magnitude(xp, z)), _gaussian(xp, z) / (2 - _tail(xp, z))
    return math.sqrt(2 / math.pi) * xp.where(x <= 0, below, above)


def _fraction_from_three(depth: int) -> tuple[list[float], list[float]]:
    """1 / (1 + 3s / (1 + 4s / …)) as a ratio of polynomials in s, which saves the divisions."""
    above, below = [1.0], [1.0]
    for n in range(depth + 1, 2, -1):
        pairs = zip_longest(below, [0.0, *above], fillvalue=0.0)
        above, below = below, [b + n * a for b, a in pairs]
    return above[::-1], below[::-1]


@inverse_mills.rule(0)
def _(xp: Namespace, t: Array, y: Array, x: Array) -> Array:
    # x + y cancels in the left tail, where its continued fraction is quick.
    tail, distance = x < -2.5, xp.where(x < -2.5, -x, 2.5)
    square = 1 / (distance * distance)
    depth = 20 if xp.finfo(x.dtype).bits == 32 else 72
    above, below = (polynomial(square, part) for part in _fraction_from_three(depth))
    fraction = 1 / (1 + 2 * square * (above / below))
    return -xp.where(tail, (1 + square * fraction) * fraction, times(xp, y, x + y)) * t


erf.rule(0)(lambda xp, t, y, x: _ERF_SERIES[0] * _gaussian(xp, x) * t)
erfc.rule(0)(lambda xp, t, y, x: -_ERF_SERIES[0] * _gaussian(xp, x) * t)
log_ndtr.rule(0)(lambda xp, t, y, x: inverse_mills(xp, x) * t)
