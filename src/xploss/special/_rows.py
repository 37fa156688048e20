"""The softmax and the Euclidean norm of rows."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from xploss._graph.primitives import primitive, sum_of_others
from xploss.typing import Array, Namespace


def row_sum(xp: Namespace, x: Array) -> Array:
    """The sum of each row."""
    return xp.sum(x, axis=-1, keepdims=True)


@primitive
def count_at_peak(xp: Namespace, x: Array) -> Array:
    """How many elements of each row equal its maximum."""
    return row_sum(xp, xp.astype(x == xp.max(x, axis=-1, keepdims=True), x.dtype))


@count_at_peak.one_pass
def _(xp: Namespace, x: Array) -> Array:
    def merge(xp: Namespace, a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
        peak = xp.maximum(a[0], b[0])
        return peak, xp.where(a[0] == peak, a[1], 0.0) + xp.where(b[0] == peak, b[1], 0.0)

    return xp.fold(merge, (-math.inf, 0.0), x, xp.ones_like(x))[1]


@primitive
def _below_peak(xp: Namespace, x: Array, peak: Array) -> Array:
    """x − peak, where an infinite peak is 0 below itself."""
    # This selection changes nothing, but keeps a compiler from fusing the subtraction with a
    # product that made `x`. The peak would then miss itself by that product's rounding.
    x = xp.where(x > peak, peak, x)
    return xp.where((x == peak) & (peak == math.inf), 0.0, x - peak)


@primitive
def _softmax_statistics(xp: Namespace, x: Array) -> tuple[Array, Array, Array]:
    """Each row's maximum, its sum of exp(x − maximum), and that sum less 1."""
    peak = xp.max(x, axis=-1, keepdims=True)
    terms = xp.exp(_below_peak(xp, x, peak))
    total = row_sum(xp, terms)
    # A sum far below the peak's 1 keeps its digits only if the 1 is left out. `floor` does
    # that without a selection, for which XLA would store another array.
    tail = row_sum(xp, terms - xp.floor(terms))
    return peak, total, xp.where(total < 1.5, tail, total - 1)


@_softmax_statistics.one_pass
def _(xp: Namespace, x: Array) -> tuple[Array, Array, Array]:
    """An online softmax: each part of the row keeps its sum relative to its own maximum."""

    def merge(xp: Namespace, a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
        decay = xp.exp(xp.where(a[0] == b[0], 0.0, -xp.abs(a[0] - b[0])))
        higher, lower = xp.where(a[0] < b[0], b[1], a[1]), xp.where(a[0] < b[0], a[1], b[1])
        return xp.maximum(a[0], b[0]), higher + (1 + lower) * decay

    peak, rest = xp.fold(merge, (-math.inf, -1.0), x, xp.zeros_like(x))
    rest = xp.where(peak == -math.inf, math.nan, rest)
    return peak, 1 + rest, rest


def _shares(xp: Namespace, x: Array, row: Array) -> tuple[Array, Array, Array]:
    """p, 1 − p and log p for some logits of a row."""
    peak, total, rest = _softmax_statistics(xp, row)
    shifted = _below_peak(xp, x, peak)
    exp, scale = xp.exp(shifted), 1 / total
    return exp * scale, (rest + (1 - exp)) * scale, shifted - xp.log1p(rest)


@primitive
def softmax(xp: Namespace, x: Array) -> Array:
    return _shares(xp, x, x)[0]


@primitive
def softmax_complement(xp: Namespace, x: Array) -> Array:
    return _shares(xp, x, x)[1]


@primitive
def log_softmax(xp: Namespace, x: Array) -> Array:
    """x − log Σ exp(x), along each row."""
    return _shares(xp, x, x)[2]


@primitive
def logsumexp(xp: Namespace, x: Array) -> Array:
    """log Σ exp(x), for each row."""
    peak, _, rest = _softmax_statistics(xp, x)
    return xp.where(peak == -math.inf, peak, peak + xp.log1p(rest))


softmax.rule(0)(lambda xp, t, p, x: p * Softmax(xp, x).centered(t))
softmax_complement.rule(0)(lambda xp, t, _, x: -softmax(xp, x) * Softmax(xp, x).centered(t))
log_softmax.rule(0)(lambda xp, t, _, x: Softmax(xp, x).centered(t))
logsumexp.rule(0)(lambda xp, t, _, x: row_sum(xp, softmax(xp, x) * t))


class Softmax:
    """The softmax p of each row of `x`, with the quantities that cancel if taken from it.

    In a loss with several `named_axes`, `axis` may be one of them, in place of the whole row.

    Attributes:
        probability: p.
        complement: 1 − p.
        log_probability: log p.
        peak: The row's largest logit.
        top: The classes that have it.
        rest: 1 / p − 1 for those classes.
    """

    def __init__(self, xp: Namespace, x: Array, axis: str | None = None) -> None:
        xp = xp if axis is None else xp.along(axis)
        self._xp, self._row = xp, x
        self.peak, _, self.rest = _softmax_statistics(xp, x)
        self.top = x == self.peak
        self.probability, self.complement = softmax(xp, x), softmax_complement(xp, x)
        self.log_probability = log_softmax(xp, x)

    def at(self, x: Array) -> Self:
        """The same softmax for just some of its logits, such as the label's in each row."""
        part = copy.copy(self)
        part.top = x == self.peak
        part.probability, part.complement, part.log_probability = _shares(self._xp, x, self._row)
        return part

    def centered(self, x: Array) -> Array:
        """x − Σ p·x."""
        return self.complement * x - self.of_others(self.probability * x)

    def of_others(self, x: Array) -> Array:
        """For each class, the sum of `x` over the others. It is accurate beside a large `top`."""
        return sum_of_others(self._xp, x, self.top)


class _Reduced(NamedTuple):
    """Rows times a power of two, whose squares are then far from both ends of the range."""

    peak: Array
    scale: Array
    rows: Array
    root: Array
    """The length of those rows, or 1 if it is 0."""
    zero: Array


@primitive
def _scale_for(xp: Namespace, peak: Array, *row: Array) -> Array:
    """The `scale` of `_Reduced`. Give the `row` too, unless the peak leaves out some of it."""
    info = xp.finfo(peak.dtype)
    scale, eighth = xp.ones_like(peak), math.frexp(info.max)[1] // 8
    for k in (1, 4):
        scale = xp.where(peak < 2.0 ** (-k * eighth), 2.0 ** ((k + 2) * eighth), scale)
    # No peak is brought below 1, where a component could underflow before its share does.
    for k in (2, 4, 6):
        scale = xp.where(peak > 2.0 ** (k * eighth), 2.0 ** (-k * eighth), scale)
    return xp.where(peak == math.inf, float(info.smallest_normal), scale)


@_scale_for.guess
def _(xp: Namespace, peak: Array, *row: Array) -> tuple[Array, Array]:
    if not row:
        return xp.ones_like(peak), _scale_for(xp, peak) == 1
    # The sum of the squares is needed anyway, and it bounds the peak.
    total, (low, high) = (
        row_sum(xp, row[0] * row[0]),
        (_power_of_two(xp, peak, n) for n in (-31, 63)),
    )
    return xp.ones_like(peak), (total > low * row[0].shape[-1]) & (total < high)


def _clipped(xp: Namespace, x: Array, scale: Array) -> Array:
    limit = _power_of_two(xp, x, 40)  # above any finite peak, once it is scaled
    return xp.clip(x * scale, -limit, limit)


@primitive
def _times_own_scale(xp: Namespace, x: Array, scale: Array) -> Array:
    return _clipped(xp, x, scale)


_times_own_scale.guess(lambda xp, x, scale: (x, scale == 1))


def _scaled(xp: Namespace, x: Array, weight: Array | None = None) -> tuple[Array, Array, Array]:
    """The `peak`, `scale` and `rows` of `_Reduced`."""
    size = xp.abs(x if weight is None else xp.where(weight == 0, 0.0, x))
    peak = xp.max(size, axis=-1, keepdims=True)
    if weight is None:
        scale = _scale_for(xp, peak, x)
        return peak, scale, _times_own_scale(xp, x, scale)
    scale = _scale_for(xp, peak)
    return peak, scale, _clipped(xp, x, scale)


def _power_of_two(xp: Namespace, like: Array, exponent: int) -> float:
    """2 to this power in float32, and the number as far along the range of a wider dtype."""
    return 2.0 ** (exponent * math.frexp(xp.finfo(like.dtype).max)[1] // 128)


def _dot_in_one_pass(xp: Namespace, x: Array, y: Array, weight: Array | None = None) -> Array:
    """Σ weight · x · y, for the `rows` of both.

    Their scales are not yet known, so it sums at three fixed scales, and chooses afterwards. That
    is Blue's algorithm (1978).
    """
    low, high, lift, infinite = (_power_of_two(xp, x, n) for n in (-40, 46, 88, 54))

    def versions(x: Array) -> list[tuple[Array, Array, Array]]:
        """Each has the condition for its use, the row, and the factor from that to `rows`."""
        peak, scale, _ = _scaled(xp, x, weight)
        x = x if weight is None else xp.where(weight == 0, 0.0, x)
        back = xp.where(peak == math.inf, _power_of_two(xp, x, 40) / infinite, scale * lift)
        return [
            (~((peak < low) | (peak > high)), x, scale),
            (peak < low, x * lift, scale * (1 / lift)),
            (peak > high, xp.clip(x * (1 / lift), -infinite, infinite), back),
        ]

    dot, firsts = 0.0, versions(x)
    pairs = zip(firsts, firsts, strict=True) if x is y else itertools.product(firsts, versions(y))
    for (uses_a, a, from_a), (uses_b, b, from_b) in pairs:
        total = row_sum(xp, (a if weight is None else weight * a) * b)
        dot = xp.where(uses_a & uses_b, total * from_a * from_b, dot)
    return dot


@primitive
def _squares(xp: Namespace, x: Array, *weight: Array) -> Array:
    rows = _scaled(xp, x, *weight)[2]
    return row_sum(xp, (weight[0] * rows if weight else rows) * rows)


_squares.one_pass(lambda xp, x, *weight: _dot_in_one_pass(xp, x, x, *weight))


def _reduce(xp: Namespace, x: Array, weight: Array | None = None) -> _Reduced:
    squares = _squares(xp, x) if weight is None else _squares(xp, x, weight)
    root = xp.sqrt(xp.where(squares == 0, 1.0, squares))
    return _Reduced(*_scaled(xp, x, weight), root, squares == 0)


def _polar_form(xp: Namespace, x: Array, weight: Array | None) -> tuple[Array, Array, Array]:
    _, scale, rows, root, zero = _reduce(xp, x, weight)
    length, inverse, factor = (
        xp.where(zero, 0.0, y) for y in (root / scale, scale / root, 1 / root)
    )
    return length, inverse, rows * factor


@primitive
def direction(xp: Namespace, x: Array) -> tuple[Array, Array, Array]:
    return _polar_form(xp, x, None)


@direction.rule(0)
def _(xp: Namespace, t: Array, y: tuple[Array, Array, Array], x: Array) -> tuple[Array, ...]:
    _, inverse, unit = y
    growth = row_sum(xp, unit * t)
    return growth, -inverse * (inverse * growth), inverse * Direction(xp, x).across(t)


@primitive
def _cosine_of_rows(xp: Namespace, x: Array, y: Array) -> Array:
    return row_sum(xp, direction(xp, x)[2] * direction(xp, y)[2])


@_cosine_of_rows.one_pass
def _(xp: Namespace, x: Array, y: Array) -> Array:
    return _dot_in_one_pass(xp, x, y) / _reduce(xp, x).root / _reduce(xp, y).root


@primitive
def _dot_with_sum(
    xp: Namespace, gap: Array, total: Array, x: Array, y: Array, unit: Array
) -> Array:
    """Σ gap · total, where `total` is (x + y) / unit."""
    return row_sum(xp, gap * total)


@_dot_with_sum.one_pass
def _(xp: Namespace, gap: Array, total: Array, x: Array, y: Array, unit: Array) -> Array:
    middle = 0.5 * x + 0.5 * y
    dot = _dot_in_one_pass(xp, gap, middle)
    # XLA would multiply two divisors together first, which could overflow.
    return 2 * dot / (unit * _scaled(xp, middle)[1]) * (1 / _scaled(xp, gap)[1])


@primitive
def _common_unit(xp: Namespace, peak: Array, unscaled: Array) -> Array:
    """A size near the `peak` of two rows, or if neither needs a scale, the least that could be."""
    info = xp.finfo(peak.dtype)
    peak = xp.clip(peak, float(info.smallest_normal), float(info.max))
    return xp.where(unscaled, _power_of_two(xp, peak, -16), peak)


@_common_unit.guess
def _(xp: Namespace, peak: Array, unscaled: Array) -> tuple[Array, Array]:
    return xp.full_like(peak, _power_of_two(xp, peak, -16)), unscaled


@primitive
def _stretched(xp: Namespace, factor: Array, unit: Array, x: Array, length: Array) -> Array:
    large = (xp.abs(factor) > 2) & (length > 2) & (length < math.inf)
    return xp.where(large, x, unit) * (factor / xp.where(large, length, 1.0))


_stretched.rule(0)(lambda xp, t, y, factor, unit, *_: unit * t)
_stretched.rule(1)(lambda xp, t, y, factor, *_: factor * t)


@primitive
def _equal_to(xp: Namespace, accurate: Array, plain: Array) -> Array:
    """The accurate form of a value, with the derivative of its plain form."""
    return accurate


_equal_to.rule(1)(lambda xp, t, *_: t)


class Direction:
    """The Euclidean length of each row of `x`, √Σ weight · x², and the direction of the row.

    The squares neither overflow nor underflow. Infinite components count as equally large.

    Attributes:
        length: The length.
        inverse: 1 / length, or 0 for a zero row.
        unit: x / length, or 0 for a zero row.
    """

    def __init__(self, xp: Namespace, x: Array, weight: Array | None = None) -> None:
        self._xp, self._x, self._weight = xp, x, weight
        parts = direction(xp, x) if weight is None else _polar_form(xp, x, weight)
        self.length, self.inverse, self.unit = parts

    def _weighted(self, x: Array) -> Array:
        return x if self._weight is None else self._weight * x

    @property
    def top(self) -> Array:
        """The components that may dwarf the rest."""
        return self._weighted(self.unit) * self.unit > 0.5

    @property
    def complement(self) -> Array:
        """1 − unit², the diagonal of the projection away from the direction."""
        return self._xp.where(self.length == 0, 1.0, self.dot_of_others(self.unit))

    def dot_of_others(self, x: Array) -> Array:
        """For each component, Σ weight · unit · x over the others."""
        return sum_of_others(self._xp, self._weighted(self.unit) * x, self.top)

    def cosine(self, other: Self) -> Array:
        """The cosine of the angle between the two rows, or 0 if either is zero."""
        if self._weight is None:
            return _cosine_of_rows(self._xp, self._x, other._x)
        return row_sum(self._xp, self._weighted(self.unit) * other.unit)

    def scaled(self, factor: Array) -> Array:
        """factor · unit, even where a component of `unit` alone would underflow."""
        return _stretched(self._xp, factor, self.unit, self._x, self.length)

    def along(self, x: Array) -> Array:
        """The part of `x` along the direction."""
        return self.unit * row_sum(self._xp, self._weighted(self.unit) * x)

    def across(self, x: Array) -> Array:
        """The part of `x` at right angles to the direction."""
        return self.complement * x - self.unit * self.dot_of_others(x)

    def excess_over(self, other: Self, gap: Array) -> Array:
        """This length less the other, given this row less the other. It does not cancel."""
        xp = self._xp
        x, y = (_reduce(xp, side._x, side._weight) for side in (self, other))
        # Σ (x − y)(x + y) / (‖x‖ + ‖y‖), with x and y in a unit that keeps the terms in range.
        unit = _common_unit(xp, xp.maximum(x.peak, y.peak), (x.scale == 1) & (y.scale == 1))
        a, b = 1 / (unit * x.scale), 1 / (unit * y.scale)
        first, second = xp.where(x.zero, 0.0, x.root * a), xp.where(y.zero, 0.0, y.root * b)
        total = x.rows * a + y.rows * b
        excess = _dot_with_sum(xp, self._weighted(gap), total, self._x, other._x, unit)
        excess = excess / xp.where(x.zero & y.zero, 1.0, first + second)
        excess = xp.where(xp.isfinite(excess), excess, (first - second) * unit)
        return _equal_to(xp, excess, self.length - other.length)


def norm(xp: Namespace, x: Array) -> Array:
    """The Euclidean length of each row, without overflow or underflow in the squares."""
    return Direction(xp, x).length
