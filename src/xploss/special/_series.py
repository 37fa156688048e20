"""Polynomials."""

from collections.abc import Sequence

from xploss.typing import Array


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """By Horner's rule. The coefficient of the highest power comes first."""
    total: Array = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total
