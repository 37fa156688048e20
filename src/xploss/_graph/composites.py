"""The primitives that the graph itself knows: some of the standard's, and two sums along a row."""

from xploss._graph.primitives import primitive
from xploss.typing import Array, Namespace


@primitive
def sign(xp: Namespace, x: Array) -> Array:
    return xp.where(x > 0, 1, xp.where(x < 0, -1, x))


@primitive
def maximum(xp: Namespace, x: Array, y: Array) -> Array:
    return xp.where((x < y) | xp.isnan(y), y, x)


@primitive
def minimum(xp: Namespace, x: Array, y: Array) -> Array:
    return xp.where((y < x) | xp.isnan(y), y, x)


@primitive
def logaddexp(xp: Namespace, x: Array, y: Array) -> Array:
    return xp.maximum(x, y) + xp.log1p(_decay(xp, x, y))


def _decay(xp: Namespace, x: Array, y: Array) -> Array:
    """exp(−|x − y|), which is 1 for equal infinities."""
    return xp.exp(xp.where((x == y) & xp.isinf(x), 0.0, xp.where(x < y, x - y, y - x)))


def _if_above(xp: Namespace, t: Array, x: Array, y: Array) -> Array:
    """`t` where x > y, and half of it at a tie."""
    return xp.where(x > y, t, xp.where(x == y, 0.5 * t, 0.0))


def _by_share(xp: Namespace, t: Array, x: Array, y: Array, own_is_less: Array) -> Array:
    return xp.where(own_is_less, _decay(xp, x, y), 1.0) / (1 + _decay(xp, x, y)) * t


sign.rule(0)(lambda xp, t, y, x: None)
maximum.rule(0)(lambda xp, t, _, x, y: _if_above(xp, t, x, y))
maximum.rule(1)(lambda xp, t, _, x, y: _if_above(xp, t, y, x))
minimum.rule(0)(lambda xp, t, _, x, y: _if_above(xp, t, y, x))
minimum.rule(1)(lambda xp, t, _, x, y: _if_above(xp, t, x, y))
logaddexp.rule(0)(lambda xp, t, _, x, y: _by_share(xp, t, x, y, x < y))
logaddexp.rule(1)(lambda xp, t, _, x, y: _by_share(xp, t, x, y, ~(x < y)))

STANDARD = {function.name: function for function in (sign, maximum, minimum, logaddexp)}


@primitive
def sum_of_others(xp: Namespace, x: Array, top: Array) -> Array:
    """For each element, the sum of the rest of its row.

    `top` marks the elements that may dwarf the rest, for which `row_sum(x) - x` would cancel.
    """
    head, tail = xp.where(top, x, 0.0), xp.where(top, 0.0, x)
    of_head, of_tail = (xp.sum(part, axis=-1, keepdims=True) - part for part in (head, tail))
    return of_tail + of_head


@primitive
def at_label(xp: Namespace, x: Array, labels: Array, is_label: Array) -> Array:
    """The element of each row that its label names, which `is_label` also marks."""
    return xp.take_along_axis(xp.broadcast_arrays(x, is_label)[0], labels, axis=-1)


sum_of_others.rule(0)(lambda xp, t, y, x, top: sum_of_others(xp, t, top))
at_label.rule(0)(lambda xp, t, y, x, labels, is_label: at_label(xp, t, labels, is_label))
