"""The logarithm of the gamma function, and its derivatives."""

import math
from collections.abc import Callable

from xploss._graph.primitives import primitive
from xploss.special._elementwise import polynomial
from xploss.typing import Array, Namespace

_LGAMMA_FIT = {
    32: (
        -2.90524285e-06, 9.55759631e-06, -2.45135657e-05, 8.32186249e-05, -0.000294762859,
        0.00105050611, -0.00391353415, 0.0157277635, -0.0729799485, 0.483128952,
    ),
    64: (
        -3.700571132904742e-12, 1.1577613910649688e-11, -1.5936042537298723e-11,
        5.030067090605482e-11, -2.075322954216366e-10, 6.5655031582108e-10, -2.0184741279133343e-09,
        6.430366506216791e-09, -2.0619851263731666e-08, 6.623870571642316e-08,
        -2.138638060528023e-07, 6.948428393704062e-07, -2.2742472358027586e-06,
        7.511391846837954e-06, -2.5094328700900636e-05, 8.510090373634476e-05,
        -0.0002945507015164312, 0.001049818664454635, -0.003913560937626331, 0.015727850268641097,
        -0.07297994795715304, 0.4831289505409809,
    ),
}  # fmt: skip
"""By the dtype's bits, `mpmath.chebyfit` of log Γ(1 + f) / (f (f − 1)) in s = 2f − 1."""

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
_LARGE = 8
"""From here on, Stirling's series reaches the precision of the dtype."""


def _stirling(xp: Namespace, inverse: Array, divisor: Callable[[int], int]) -> Array:
    """Σ Bₙ / divisor(n) · inverseⁿ⁻² over even n from 2 on, for the Bernoulli numbers B."""
    used = _BERNOULLI[: 3 if xp.finfo(inverse.dtype).bits == 32 else None]
    terms = [number / divisor(2 * k) for k, number in enumerate(used, 1)]
    return polynomial(inverse * inverse, terms[::-1])


def _reflect(xp: Namespace, x: Array) -> tuple[Array, Array]:
    """For a negative x, 1 − x and πx less whole half turns. Otherwise x, and a harmless angle."""
    return xp.where(x < 0, 1 - x, x), math.pi * xp.where(x < 0, x - xp.round(x), 0.5)


@primitive
def lgamma(xp: Namespace, x: Array) -> Array:
    """log |Γ(x)|, which is log (x − 1)! for a whole x."""
    y, angle = _reflect(xp, x)
    large = y >= _LARGE
    # Γ(y + 1) = y Γ(y) takes any other y into [1, 2).
    small = xp.where(large, 1.0, y)
    f, product = small - xp.floor(small), xp.where(large | (y < 1), y, 1.0)
    for k in range(1, _LARGE - 1):
        product = product * xp.where(small >= k + 1, small - k, 1.0)
    log, inverse = xp.log(product), 1 / xp.where(large, y, 1.0)
    fit = f * (f - 1) * polynomial(2 * f - 1, _LGAMMA_FIT[xp.finfo(x.dtype).bits])
    rest = (math.log(math.tau) - 1) / 2 + inverse * _stirling(xp, inverse, lambda n: n * (n - 1))
    value = xp.where(large, (y - 0.5) * (log - 1) + rest, xp.where(y < 1, fit - log, fit + log))
    return xp.where(x < 0, math.log(math.pi) - xp.log(xp.abs(xp.sin(angle))) - value, value)


@primitive
def digamma(xp: Namespace, x: Array) -> Array:
    """The derivative of `lgamma`."""
    y, angle = _reflect(xp, x)
    inverse = 1 / (y + _LARGE)
    value = xp.log(y + _LARGE) - inverse * (0.5 + inverse * _stirling(xp, inverse, lambda n: n))
    value = value - sum(1 / (y + k) for k in reversed(range(_LARGE)))
    return xp.where(x < 0, value - math.pi * xp.cos(angle) / xp.sin(angle), value)


def _trigamma(xp: Namespace, x: Array) -> Array:
    y, angle = _reflect(xp, x)
    inverse = 1 / (y + _LARGE)
    value = inverse * (1 + inverse * (0.5 + inverse * _stirling(xp, inverse, lambda n: 1)))
    value = sum(((1 / (y + k)) ** 2 for k in reversed(range(_LARGE))), value)
    return xp.where(x < 0, (math.pi / xp.sin(angle)) ** 2 - value, value)


lgamma.rule(0)(lambda xp, t, y, x: digamma(xp, x) * t)
digamma.rule(0)(lambda xp, t, y, x: _trigamma(xp, x) * t)
