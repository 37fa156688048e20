"""What a loss asks of the module for an array library."""

from typing import Protocol

import numpy as np

from xploss._plan.definition import Definition
from xploss._plan.request import Operands, Request
from xploss.typing import Array


class Backend(Protocol):
    """A module that runs calls whose prediction belongs to one array library."""

    def run(self, loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
        """The requested outputs."""

    def explain(self, loss: Definition, request: Request, operands: Operands) -> str:
        """How `run` would go about it, as the end of the sentence "The loss runs as ..."."""

    def to_numpy(self, x: Array, label: str) -> np.ndarray | None:
        """The numbers in an array, or None if it is being traced. `label` names it in errors."""
