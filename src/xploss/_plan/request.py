"""The names of what a call takes and gives."""

from xploss.typing import Array

Request = tuple[str, ...]
"""The outputs of a call, by name."""

VALUE = "_value"
HESSIAN = "_hessian"
HVP = "_hvp"
TOTAL_WEIGHT = "_total_weight"
"""The denominator of the mean. It is requested alone."""

UNROUNDED = "_unrounded"
"""The suffix in the name of a gradient that stays in the working dtype, since it will be scaled."""

Operands = tuple[Array, ...]
"""A loss's inputs, its parameters and the four below, in the order of `Spec.operand_names`.

Each is an array, a Python float, or None if it was not given. They travel as a plain tuple, which
is quickest. `Spec.named` and `Spec.replacing` reach them by name.
"""

WEIGHT = "sample_weight"
MASK = "where"
VECTOR = "vector"
UPSTREAM = "_upstream"
"""The gradient for the value, as autodiff gives it. Each derivative is multiplied by it."""

CLASSES = "_classes"
"""An operand that the plan adds: the index of each class."""
FRAMES = "_frames"
"""An operand that the plan adds for a `Framed` loss: the index of each frame."""


def gradient_of(name: str) -> str:
    """The output that is the gradient for an operand."""
    return "_grad_" + name


def operand_of(output: str) -> str:
    """The inverse of `gradient_of`."""
    return output.removeprefix("_grad_").removesuffix(UNROUNDED)
