"""Primitives of a window that slides over an image."""

from collections.abc import Sequence

from xploss.special._elementwise import multiply_add
from xploss.typing import Array, Namespace


def moment(xp: Namespace, taps: Sequence[float], views: Sequence[Array], power: int) -> Array:
    """The weighted sum of a power of `views`, which are one array, shifted once for each tap."""
    total = taps[0] * views[0] ** power
    for tap, x in zip(taps[1:], views[1:], strict=True):
        total = multiply_add(xp, xp.full_like(x, tap), x**power, total)
    return total


def typical_pixel(xp: Namespace, x: Array, axes: Sequence[int]) -> Array:
    """The median of a few evenly spaced pixels, which an outlier cannot move as it would a mean."""
    steps = [max(n // 5, 1) if axis in axes else 1 for axis, n in enumerate(x.shape)]
    x = x[tuple(slice(step // 2, None, step) for step in steps)]
    for axis in axes:
        middle = x.shape[axis] // 2
        x = xp.sort(x, axis=axis)[(*(slice(None),) * axis, slice(middle, middle + 1), ...)]
    return x
