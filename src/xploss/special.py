"""Stable primitives for formulas, written in the array API standard.

Row functions work along the last axis, and keep it with length 1 in a per-row result.

Each function is also safe to differentiate, to any order. That is why they choose between branches
with `where`: `abs`, `maximum` and `clip` would put a false kink into a smooth function.
"""

import copy
import math

from xploss._graph.composites import sum_of_others
from xploss._graph.primitives import primitive
from xploss.typing import Array, Namespace

__all__ = [
    "Direction",
    "Logistic",
    "Softmax",
    "log_ratio",
    "log_softmax",
    "norm",
    "relu",
    "row_sum",
    "safe_factor",
    "sigmoid",
    "softplus",
    "sum_of_others",
    "times",
    "xlogy",
]


def relu(xp: Namespace, x: Array) -> Array:
    """max(0, x), with slope 0 at 0 in every framework."""
    return xp.where(x <= 0, 0.0, x)


def times(xp: Namespace, weight: Array, x: Array) -> Array:
    """weight · x, where 0 · ∞ is 0."""
    return weight * safe_factor(xp, weight, x)


def safe_factor(xp: Namespace, weight: Array, x: Array) -> Array:
    """`x`, but 0 where it is infinite and `weight` is 0."""
    return xp.where((weight == 0) & xp.isinf(x), 0.0, x)


def xlogy(xp: Namespace, x: Array, y: Array) -> Array:
    """x · log y, where 0 · log 0 is 0."""
    return x * xp.log(xp.where((x == 0) & ((y == 0) | (y == math.inf)), 1.0, y))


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


def row_sum(xp: Namespace, x: Array) -> Array:
    """The sum of each row."""
    return xp.sum(x, axis=-1, keepdims=True)


class Logistic:
    """Both sides of the logistic function at `x`, from one exponential."""

    def __init__(self, xp: Namespace, x: Array) -> None:
        self._xp = xp
        self.positive = x > 0
        self.magnitude = xp.where(self.positive, x, -x)
        self._decay = xp.exp(-self.magnitude)

    @property
    def probability(self) -> Array:
        """sigmoid(x)."""
        return self._xp.where(self.positive, 1.0, self._decay) * self._larger

    @property
    def complement(self) -> Array:
        """1 − sigmoid(x)."""
        return self._xp.where(self.positive, self._decay, 1.0) * self._larger

    @property
    def tail(self) -> Array:
        """log(1 + exp(−|x|)), by which softplus exceeds relu on either side."""
        return self._xp.log1p(self._decay)

    @property
    def _larger(self) -> Array:
        return 1 / (1 + self._decay)


def sigmoid(xp: Namespace, x: Array) -> Array:
    """1 / (1 + exp(−x))."""
    return Logistic(xp, x).probability


def softplus(xp: Namespace, x: Array) -> Array:
    """log(1 + exp(x))."""
    return relu(xp, x) + Logistic(xp, x).tail


def _below_peak(xp: Namespace, x: Array, peak: Array) -> Array:
    """x − peak, where an infinite peak is 0 below itself."""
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


class Softmax:
    """The softmax of each row of `x`, with the quantities that cancel if taken from it."""

    def __init__(self, xp: Namespace, x: Array) -> None:
        self._xp = xp
        self._peak, total, self._rest = _softmax_statistics(xp, x)
        self._scale = 1 / total
        self._take(x)

    def _take(self, x: Array) -> None:
        self.top = x == self._peak
        self._shifted = _below_peak(self._xp, x, self._peak)
        self._exp = self._xp.exp(self._shifted)

    def at(self, x: Array) -> "Softmax":
        """The same softmax for just some of its logits, such as the label's in each row."""
        part = copy.copy(self)
        part._take(x)
        return part

    @property
    def probability(self) -> Array:
        """p."""
        return self._exp * self._scale

    @property
    def complement(self) -> Array:
        """1 − p."""
        return (self._rest + (1 - self._exp)) * self._scale

    @property
    def log_probability(self) -> Array:
        """log p."""
        return self._shifted - self._xp.log1p(self._rest)

    def centered(self, x: Array) -> Array:
        """x − Σ p·x."""
        return self.complement * x - sum_of_others(self._xp, self.probability * x, self.top)


def log_softmax(xp: Namespace, x: Array) -> Array:
    """x − log Σ exp(x), along each row."""
    return Softmax(xp, x).log_probability


def _scale_for(xp: Namespace, peak: Array) -> Array:
    """A power of two that brings `peak` to where its square is far from both ends of the range."""
    info = xp.finfo(peak.dtype)
    eighth = math.frexp(info.max)[1] // 8
    scale = xp.ones_like(peak)
    for k in (1, 4):
        scale = xp.where(peak < 2.0 ** (-k * eighth), 2.0 ** ((k + 2) * eighth), scale)
    # No peak is brought below 1, where a component could underflow before its share does.
    for k in (2, 4, 6):
        scale = xp.where(peak > 2.0 ** (k * eighth), 2.0 ** (-k * eighth), scale)
    return xp.where(peak == math.inf, float(info.smallest_normal), scale)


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
        self._size = xp.abs(x if weight is None else xp.where(weight == 0, 0.0, x))
        self._peak = xp.max(self._size, axis=-1, keepdims=True)
        self._scale = scale = _scale_for(xp, self._peak)
        limit = float(xp.finfo(x.dtype).max) ** 0.3  # above any finite peak, once it is scaled
        self._reduced = reduced = xp.clip(x * scale, -limit, limit)
        squares = row_sum(xp, self._weighted(reduced) * reduced)
        zero = squares == 0
        root = xp.sqrt(xp.where(zero, 1.0, squares))
        self.length = xp.where(zero, 0.0, root / scale)
        self._root = xp.where(zero, math.inf, root)
        self.inverse = scale / self._root
        self.unit = reduced * (1 / self._root)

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

    def scaled(self, factor: Array) -> Array:
        """factor · unit, even where a component of `unit` alone would underflow."""
        large = (self._xp.abs(factor) > 2) & (self.length > 2) & (self.length < math.inf)
        stretch = factor / self._xp.where(large, self.length, 1.0)
        return self._xp.where(large, self._x, self.unit) * stretch

    def along(self, x: Array) -> Array:
        """The part of `x` along the direction."""
        return self.unit * row_sum(self._xp, self._weighted(self.unit) * x)

    def across(self, x: Array) -> Array:
        """The part of `x` at right angles to the direction."""
        return self.complement * x - self.unit * self.dot_of_others(x)


def norm(xp: Namespace, x: Array) -> Array:
    """The Euclidean length of each row, without overflow or underflow in the squares."""
    return Direction(xp, x).length
