"""The way into `torch.compile`.

Dynamo records one opaque call. The stage after it traces that call on fake tensors, as it would any
eager code, so neither the core nor a user's formula has to be Python that Dynamo understands.
"""

from typing import Any

import numpy as np
import torch

from xploss._backends.protocol import SPECS, Operands, Request
from xploss._backends.torch import run_tensors
from xploss.typing import Array


def run(loss: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    device = operands[0].device  # type: ignore[union-attr]
    first_parameter = len(loss.inputs)
    tensors = []
    for index, x in enumerate(operands):
        if 0 <= index - first_parameter < len(loss._parameters) and isinstance(x, float):
            # From an array, so that a new value is a new input and not a new graph.
            x = torch.as_tensor(loss._scalars)[index - first_parameter].to(device)
        elif x is not None and not isinstance(x, torch.Tensor):
            x = torch.as_tensor(np.asarray(x), device=device)
        tensors.append(x)
    return _opaque(loss._spec.key, request, *tensors)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _opaque(key: str, request: Request, *operands: Any) -> tuple[Array, ...]:
    return run_tensors(getattr(SPECS, key), tuple(request), operands)
