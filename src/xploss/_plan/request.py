"""The names of what a call takes and gives."""

from xploss.typing import Array

Request = tuple[str, ...]
"""The outputs of a call, by name."""

VALUE = "_value"
HESSIAN = "_hessian"
HVP = "_hvp"
TOTAL_WEIGHT = "_total_weight"
"""The denominator of the mean. It is requested alone."""

UPSTREAM = "_upstream"
"""The last operand: the gradient for the value, by which derivatives are multiplied."""

Operands = tuple[Array, ...]
"""Inputs, parameters, weights and so on, in the order of `Spec.operand_names`.

Each is an array, a Python float, or None if it was not given.
"""


def gradient_of(name: str) -> str:
    """The output that is the gradient for an input."""
    return "_grad_" + name
