"""What the core and the backends know of each other."""

from collections.abc import Hashable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from xploss._kernels.stage import ArrayInfo, Plan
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

Operands = tuple[Array | float | None, ...]
"""Inputs, parameters, weights and so on, in the order of `Spec.operand_names`."""


def named(spec: "Spec", operands: Iterable[Any]) -> dict[str, Any]:
    """The operands that are not None, by name."""
    pairs = zip(spec.operand_names, operands, strict=True)
    return {name: x for name, x in pairs if x is not None}


def gradient_of(name: str) -> str:
    """The output that is the gradient for an input."""
    return "_grad_" + name


class Spec(Hashable, Protocol):
    """A loss's class and options."""

    name: str
    key: str
    options: Mapping[str, Any]
    input_names: tuple[str, ...]
    first_gradient: Request
    operand_names: tuple[str, ...]
    closed_forms: frozenset[str]
    """The inputs whose gradient can be requested."""

    def plan(
        self,
        request: Request,
        given: Mapping[str, ArrayInfo],
        default_float: str,
        flag_faults: bool,
    ) -> Plan:
        """Checks shapes and dtypes, and returns the stages of the call."""


SPECS = SimpleNamespace()
"""Every spec, as the attribute named by its key, for a compiler that can pass only a string.

torch.compile finds an attribute that was added while it traces, but would miss an item of a dict.
"""


class Backend(Protocol):
    """A module that runs calls whose prediction belongs to one array library."""

    def run(self, loss: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
        """The requested outputs."""

    def explain(self, loss: Any, request: Request, operands: Operands) -> str:
        """How `run` would go about it, as the end of the sentence "The loss runs as ..."."""

    def to_numpy(self, x: Array, label: str) -> np.ndarray | None:
        """The numbers in an array, or None if it is being traced. `label` names it in errors."""
