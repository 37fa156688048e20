"""Products, logarithms and the logistic function.

They choose between branches with `where`: `abs`, `maximum` and `clip` would put a false kink into a
smooth function.
"""

import functools
import math
from collections.abc import Sequence

from xploss._graph.primitives import primitive
from xploss._graph.symbolic import Symbol
from xploss.typing import Array, Namespace


@primitive
def relu(xp: Namespace, x: Array) -> Array:
    """max(0, x), with slope 0 at 0 in every framework."""
    return xp.where(x <= 0, 0.0, x)


@primitive
def magnitude(xp: Namespace, x: Array) -> Array:
    """|x|, with a slope of −1 at 0, for a formula whose kinks there cancel."""
    return xp.where(x > 0, x, -x)


@primitive
def clamp(xp: Namespace, x: Array, limit: Array) -> Array:
    """`clip(x, -limit, limit)`, with a slope of 1 at both ends in every framework."""
    return xp.where(x > limit, limit, xp.where(x < -limit, -limit, x))


@primitive
def multiply_add(xp: Namespace, x: Array, y: Array, z: Array) -> Array:
    """x · y + z, which a kernel rounds only once."""
    return x * y + z


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """By Horner's rule. The coefficient of the highest power comes first."""
    if not isinstance(x, Symbol):
        return functools.reduce(lambda total, term: total * x + term, coefficients)
    terms = [x.xp.asarray(term, dtype=x.xp.result_type(x, 1.0)) for term in coefficients]
    return functools.reduce(lambda total, term: multiply_add(x.xp, total, x, term), terms)


@primitive
def times(xp: Namespace, weight: Array, x: Array) -> Array:
    """weight · x, where 0 · ∞ is 0."""
    return weight * safe_factor(xp, weight, x)


def safe_factor(xp: Namespace, weight: Array, x: Array) -> Array:
    """`x`, but 0 where it is infinite and `weight` is 0."""
    return xp.where((weight == 0) & xp.isinf(x), 0.0, x)


@primitive
def times_exp(xp: Namespace, x: Array, y: Array) -> Array:
    """x · exp(y), even where exp(y) alone is out of range. It is 0 if x is 0 or y is −∞."""
    x = xp.where(y == -math.inf, 0.0, x)
    root = xp.exp(0.5 * y)
    root = xp.where(xp.isinf(x) | ((x == 0) & (root == math.inf)), 1.0, root)
    return x * root * root


@times_exp.rule(0)
def _(xp: Namespace, t: Array, product: Array, x: Array, y: Array) -> Array:
    # XLA would merge a bare exponential with the next, and round the sum of their arguments.
    root = xp.where(y == -math.inf, 0.0, xp.exp(0.5 * y))
    return t * root * root


times_exp.rule(1)(lambda xp, t, product, x, y: product * t)


def xlogy(xp: Namespace, x: Array, y: Array) -> Array:
    """x · log y, where 0 · log 0 is 0."""
    return x * xp.log(xp.where((x == 0) & ((y == 0) | (y == math.inf)), 1.0, y))


@primitive
def log_ratio(xp: Namespace, x: Array, y: Array, gap: Array) -> Array:
    """log(x / y), given `gap = x - y`. A difference of logarithms would cancel."""
    rising = gap > 0
    low, high = xp.where(rising, y, x), xp.where(rising, x, y)
    # A ratio that could overflow is first reduced by a power of two.
    lift = 1 / float(xp.finfo(gap.dtype).smallest_normal)
    lifted = low * lift
    far = lifted < high
    excess = xp.where(far, high - lifted, xp.where(rising, gap, -gap))
    size = xp.log1p(excess / xp.where(far, lifted, low))
    size = xp.where(far, size + math.log(lift), size)
    return xp.where(rising, size, 0 - size)


log_ratio.rule(0)(lambda xp, t, _, x, y, gap: t / x)
log_ratio.rule(1)(lambda xp, t, _, x, y, gap: -t / y)


def _decay(xp: Namespace, x: Array) -> Array:
    return xp.exp(-magnitude(xp, x))


@primitive
def _log1p_of_decay(xp: Namespace, decay: Array) -> Array:
    """log(1 + decay), for a decay from 0 to 1. A device may have a shorter way in that range."""
    return xp.log1p(decay)


@primitive
def sigmoid(xp: Namespace, x: Array) -> Array:
    """1 / (1 + exp(−x))."""
    return xp.where(x > 0, 1.0, _decay(xp, x)) * (1 / (1 + _decay(xp, x)))


@primitive
def sigmoid_complement(xp: Namespace, x: Array) -> Array:
    """sigmoid(−x), from the exponential that sigmoid(x) takes."""
    return xp.where(x > 0, _decay(xp, x), 1.0) * (1 / (1 + _decay(xp, x)))


@primitive
def softplus(xp: Namespace, x: Array) -> Array:
    """log(1 + exp(x))."""
    return relu(xp, x) + _log1p_of_decay(xp, _decay(xp, x))


sigmoid.rule(0)(lambda xp, t, y, x: y * sigmoid_complement(xp, x) * t)
sigmoid_complement.rule(0)(lambda xp, t, y, x: -(sigmoid(xp, x) * y) * t)
softplus.rule(0)(lambda xp, t, y, x: sigmoid(xp, x) * t)


class Logistic:
    """Both sides of the logistic function at `x`, from one exponential.

    Attributes:
        probability: sigmoid(x).
        complement: 1 − sigmoid(x).
        decay: exp(−|x|).
        tail: log(1 + decay), by which softplus exceeds relu on either side.
    """

    def __init__(self, xp: Namespace, x: Array) -> None:
        self.positive = x > 0
        self.magnitude = magnitude(xp, x)
        self.probability, self.complement = sigmoid(xp, x), sigmoid_complement(xp, x)
        self.decay = _decay(xp, x)
        self.tail = _log1p_of_decay(xp, self.decay)
