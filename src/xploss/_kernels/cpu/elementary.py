"""Elementary functions as inline vector code. A call to libm for each lane would undo the fusion.

Each function reduces its argument to a small range exactly, or nearly so, and sums a polynomial
whose error is well below half an ulp. All are right for subnormals, infinities and NaN.

A vector with no unusual argument takes a shorter path. Both paths give the same bits, so a result
does not depend on its neighbours.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from xploss._kernels.cpu.ir import INDEX, Carried, Type, Value


class _Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    log1p_terms: int
    sine_terms: int
    atan_terms: int
    ln2: tuple[float, float]
    """ln 2 as a sum, whose first part can be multiplied by any exponent without rounding."""


_LN2_ERROR = 2.3190468138462996e-17  # ln 2 less its nearest double


def _split_ln2(bits: int) -> tuple[float, float]:
    high = round(math.log(2) * 2**bits) / 2**bits
    return high, (math.log(2) - high) + _LN2_ERROR


_FORMATS = {
    "float32": _Format("int32", 23, 127, 5, 3, 4, 6, 6, _split_ln2(12)),
    "float64": _Format("int64", 52, 1023, 11, 7, 10, 11, 13, _split_ln2(32)),
}


def _economised(series: list[float], interval: tuple[float, float], terms: int) -> list[float]:
    """A polynomial with `terms` coefficients that is close to the best fit to a series.

    The fit is on `interval`, by Chebyshev economisation.
    """
    rest = np.array(series)
    while len(rest) > terms:
        chebyshev = Polynomial.cast(Chebyshev.basis(len(rest) - 1, interval)).coef
        rest = (rest - rest[-1] / chebyshev[-1] * chebyshev)[:-1]
    return list(rest)


@cache
def _exp_series(terms: int) -> list[float]:
    """The coefficients of (exp(r) − 1 − r) / r²."""
    taylor = [1 / math.factorial(n + 2) for n in range(terms + 3)]
    return _economised(taylor, (-math.log(2) / 2, math.log(2) / 2), terms)


@cache
def _log_series(largest: float, terms: int) -> list[float]:
    """The coefficients of 2 (atanh(s) − s) / s³ in s², for s = f / (2 + f) and f ≤ `largest`."""
    taylor = [2 / (2 * n + 3) for n in range(2 * terms + 2)]
    return _economised(taylor, (0.0, (largest / (2 + largest)) ** 2), terms)


@cache
def _atan_series(terms: int) -> list[float]:
    """The coefficients of (atan(z) − z) / z³ in z², where |z| is at most ½."""
    taylor = [(-1) ** (n + 1) / (2 * n + 3) for n in range(2 * terms + 2)]
    return _economised(taylor, (0.0, 0.25), terms)


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    """The sum of coefficients[i] * x**i."""
    total = x.like(coefficients[-1])
    for term in reversed(coefficients[:-1]):
        total = total.fma(x, term)
    return total


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The same sum as `_horner`, computed as two interleaved chains to halve the latency."""
    square = x * x
    return _horner(square, coefficients[1::2]).fma(x, _horner(square, coefficients[::2]))


def _nearest_integer(x: Value, factor: float) -> tuple[Value, Value]:
    """The integer nearest to x * factor, as a float and as an integer."""
    form = _FORMATS[x.type.dtype]
    shifter = x.like(1.5 * 2.0**form.fraction_bits)  # adding it rounds to a whole number
    shifted = x.fma(factor, shifter)
    return shifted - shifter, shifted.view(form.integer) - shifter.view(form.integer)


def _power_of_two(exponent: Value, dtype: str) -> Value:
    form = _FORMATS[dtype]
    return ((exponent + form.bias) << form.fraction_bits).view(dtype)


def _exp_parts(x: Value, low: Value | None = None) -> tuple[Value, Value, Value]:
    """k, r and s such that exp(x + low) = 2**k * (1 + r + r * r * s)."""
    form = _FORMATS[x.type.dtype]
    k, exponent = _nearest_integer(x, 1 / math.log(2))
    r = k.fma(-form.ln2[1], k.fma(-form.ln2[0], x))
    r = r + low if low else r
    return exponent, r, _horner(r, _exp_series(form.exp_terms))


def exp(x: Value, low: Value | None = None) -> Value:
    """exp(x + low), where `low` is the error that was made in rounding the argument to `x`."""
    dtype = x.type.dtype
    form = _FORMATS[dtype]

    def parts(x: Value) -> tuple[Value, Value]:
        exponent, r, series = _exp_parts(x, low)
        return exponent, series.fma(r, 1.0).fma(r, 1.0)

    def normal() -> Value:
        exponent, m = parts(x)
        return (m.view(form.integer) + (exponent << form.fraction_bits)).view(dtype)

    def extreme() -> Value:
        # Masked logits get 0 by selection, since an underflowing product is slow on many CPUs.
        vanishes = x < -(form.bias + form.fraction_bits) * math.log(2)
        exponent, m = parts(vanishes.select(0.0, x).at_most((form.bias + 2) * math.log(2)))
        half = exponent >> 1  # 2**k is applied as two factors, each a normal number
        grown = m * _power_of_two(half, dtype) * _power_of_two(exponent - half, dtype)
        return vanishes.select(0.0, grown)

    return x.function.choose((abs(x) < (form.bias - 2) * math.log(2)).all(), normal, extreme)


def expm1(x: Value) -> Value:
    form = _FORMATS[x.type.dtype]
    exponent, r, series = _exp_parts(x.at_least(-50.0).at_most((form.bias + 1.25) * math.log(2)))
    q = (r * r).fma(series, r)
    half = _power_of_two(exponent - 1, x.type.dtype)  # 2**k itself may overflow
    return (abs(x) < 2.0**-60).select(x, q.fma(half, half - 0.5) * 2.0)


def tanh(x: Value) -> Value:
    grown = expm1(abs(x).at_most(20.0) * 2.0)
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """k and m such that x = 2**k * m, with m between √½ and √2."""
    form = _FORMATS[x.type.dtype]
    bits = x.view(form.integer)
    exponent = (bits - x.like(math.sqrt(0.5)).view(form.integer)) >> form.fraction_bits
    return exponent, (bits - (exponent << form.fraction_bits)).view(x.type.dtype)


def _log_of_parts(exponent: Value | None, f: Value, series: list[float]) -> Value:
    """log(2**exponent * (1 + f)), by a `_log_series`."""
    s = f / (f + 2.0)
    square = s * s
    rest = square.fma(_horner(square, series), -f)
    if exponent is None:
        return f + s * rest
    k, ln2 = exponent.to("int32").to(f.type.dtype), _FORMATS[f.type.dtype].ln2
    return k.fma(ln2[0], f + s.fma(rest, k * ln2[1]))


def _log_at_limits(x: Value, logarithm: Value) -> Value:
    """`logarithm` where x is positive and finite, and what log x is elsewhere."""
    special = x.compare("eq", 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(logarithm, special)


def log(x: Value) -> Value:
    form = _FORMATS[x.type.dtype]
    smallest_normal = 2.0 ** (1 - form.bias)
    series = _log_series(math.sqrt(2) - 1, form.log_terms)

    def normal() -> Value:
        exponent, m = _split_exponent(x)
        return _log_of_parts(exponent, m - 1.0, series)

    def extreme() -> Value:
        subnormal = x < smallest_normal
        exponent, m = _split_exponent(subnormal.select(x * 2.0**form.fraction_bits, x))
        exponent = subnormal.select(exponent - form.fraction_bits, exponent)
        return _log_at_limits(x, _log_of_parts(exponent, m - 1.0, series))

    return x.function.choose(((x >= smallest_normal) & (x < math.inf)).all(), normal, extreme)


def log1p(x: Value) -> Value:
    """log(1 + x). An argument between 0 and 1, as in every softplus, needs no range reduction."""
    series = _log_series(1.0, _FORMATS[x.type.dtype].log1p_terms)
    is_small = (x >= 0.0) & (x <= 1.0)

    def reduced() -> Value:
        rounded = x + 1.0
        exponent, m = _split_exponent(rounded)
        exponent = is_small.select(0, exponent)
        # Taking f from x instead of from m recovers the digits that 1 + x rounded away.
        scale = _power_of_two(-exponent, x.type.dtype)
        f, moderate = x.fma(scale, scale - 1.0), rounded < 2.0**20
        result = x.function.choose(
            (moderate & (rounded > 0.0)).all(),
            lambda: _log_of_parts(exponent, f, series),
            lambda: _log_at_limits(
                rounded, _log_of_parts(exponent, moderate.select(f, m - 1.0), series)
            ),
        )
        return (abs(x) < 2.0**-60).select(x, result)

    return x.function.choose(is_small.all(), lambda: _log_of_parts(None, x, series), reduced)


_PI_ERROR = 1.2246467991473532e-16  # π less its nearest double
_LARGEST_REDUCED_ANGLE = 2.0**19  # up to here, multiples of π's first two parts are exact
_LARGEST_NARROW_ANGLE = 8.0  # the same in float32


def _pi_in_parts(bits: int) -> tuple[float, ...]:
    """π as a sum of three parts.

    The first has `bits` bits after the point, and the second has about as many significant bits.
    """
    high = round(math.pi * 2**bits) / 2**bits
    middle = round((math.pi - high) * 2 ** (2 * bits + 2)) / 2 ** (2 * bits + 2)
    return high, middle, (math.pi - high - middle) + _PI_ERROR


def _reduced_angle(x: Value, phase: float) -> Value:
    """An angle of at most π/2 whose sine is sin(x + phase * π)."""
    form = _FORMATS[x.type.dtype]
    turns, count = _nearest_integer(x.fma(1 / math.pi, phase), 1.0)
    for part in _pi_in_parts(30 if x.type.dtype == "float64" else 19):
        x = (turns - phase).fma(-part, x)
    return (x.view(form.integer) ^ (count << x.type.bits - 1)).view(x.type.dtype)


def _sinusoid(x: Value, name: str, phase: float) -> Value:
    """sin(x + phase * π). A large angle is reduced in float64, and a huge one by libm."""
    count = _FORMATS[x.type.dtype].sine_terms
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, count + 1)]

    def sine(r: Value) -> Value:
        return r * (r * r).fma(_polynomial(r * r, terms), 1.0)

    def of_any(wide: Value) -> Value:
        return _or_from_libm(sine(wide), abs(x) > _LARGEST_REDUCED_ANGLE, name, x)

    r, is_small = _reduced_angle(x, phase), abs(x) <= _LARGEST_NARROW_ANGLE
    if x.type.dtype == "float64":
        return of_any(r)
    return x.function.choose(
        is_small.all(),
        lambda: sine(r),
        lambda: of_any(is_small.select(r, _reduced_angle(x.to("float64"), phase).to("float32"))),
    )


def from_libm(name: str, *args: Value) -> Value:
    """The C library's function, called for one lane after another."""
    function, type = args[0].function, args[0].type
    name += "f" * (type.dtype == "float32")
    if sys.platform == "win32" and name == "hypotf":  # which is only a macro in its C headers
        name = "_hypotf"

    def compute(index: Value, result: Carried) -> Carried:
        lanes = (arg.lane(index) for arg in args)
        return [result[0].insert(index, function.call(Type(type.dtype), name, *lanes))]

    return function.loop(0, function.constant(INDEX, type.lanes), args[:1], compute)[0]


def _or_from_libm(result: Value, unusual: Value, name: str, *args: Value) -> Value:
    """`result`, but the C library's in the few lanes that are `unusual`."""
    return result.function.choose(
        ~unusual.any(), lambda: result, lambda: unusual.select(from_libm(name, *args), result)
    )


def _upper_half(x: Value) -> Value:
    """`x` with only the upper half of its digits. The product of two such numbers is exact."""
    form = _FORMATS[x.type.dtype]
    return (x.view(form.integer) & -(1 << (form.fraction_bits // 2 + 1))).view(x.type.dtype)


def _long_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a normal number in extra precision, as an `_upper_half` plus a remainder."""
    form = _FORMATS[x.type.dtype]
    exponent, m = _split_exponent(x)
    k, f = exponent.to("int32").to(x.type.dtype), m - 1.0
    # log m = 2 s + s³ series, where s = f / (2 + f) is found as a head and a tail.
    divisor, inverse = _upper_half(f + 2.0), 1.0 / (f + 2.0)
    head = _upper_half(f * inverse)
    tail = head.fma((divisor - 2.0) - f, head.fma(-divisor, f)) * inverse
    s = head + tail
    series = _horner(s * s, _log_series(math.sqrt(2) - 1, form.log_terms))
    small = (s * s * s).fma(series, tail.fma(2.0, k * form.ln2[1]))
    high = _upper_half(k.fma(form.ln2[0], head.fma(2.0, small)))
    return high, head.fma(2.0, k.fma(form.ln2[0], -high)) + small


_LARGEST_INLINE_EXPONENT = 32.0  # the exponent multiplies the error of the logarithm


def power(x: Value, y: Value) -> Value:
    form = _FORMATS[x.type.dtype]
    high, rest = _long_log(x)
    head = _upper_half(y)
    exact, small = head * high, (y - head).fma(high, y * rest)
    product = exact + small
    is_zero = x.view(form.integer).compare("eq", 0)
    at_zero = (y > 0.0).select(0.0, (y < 0.0).select(math.inf, x.like(1.0)))
    result = is_zero.select(at_zero, exp(product, (exact - product) + small))
    is_normal = (x >= 2.0 ** (1 - form.bias)) & (x < math.inf)
    usual = (is_normal | is_zero) & (abs(y) <= _LARGEST_INLINE_EXPONENT)
    return _or_from_libm(result, ~usual, "pow", x, y)


def atan2(y: Value, x: Value) -> Value:
    """The angle of the point (x, y), found from its angle to the nearest axis or diagonal."""
    form = _FORMATS[x.type.dtype]
    is_steep = abs(y) > abs(x)
    short, long = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    is_diagonal = short + short > long
    z = is_diagonal.select(short - long, short) / is_diagonal.select(short + long, long)
    angle = (z * z * z).fma(_polynomial(z * z, _atan_series(form.atan_terms)), z)
    angle = is_diagonal.select(angle + math.pi / 4, angle)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    angle = (x.view(form.integer) < 0).select(math.pi - angle, angle)
    unusual = angle.is_nan | (short + long).compare("eq", math.inf)
    return _or_from_libm(angle.intrinsic("copysign", y), unusual, "atan2", y, x)


INLINE: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "tanh": tanh,
    "sin": lambda x: _sinusoid(x, "sin", 0.0),
    "cos": lambda x: _sinusoid(x, "cos", 0.5),
    "pow": power,
    "atan2": atan2,
    "atan": lambda x: atan2(x, x.like(1.0)),
}
