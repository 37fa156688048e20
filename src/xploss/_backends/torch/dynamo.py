"""The way into `torch.compile`.

Dynamo records one opaque call. The stage after it traces that call on fake tensors, as it would any
eager code, so neither the core nor a user's formula has to be Python that Dynamo understands.
"""

from typing import Any

import numpy as np
import torch

from xploss._backends.host import as_numpy
from xploss._backends.labelled import paired
from xploss._backends.torch import run_tensors
from xploss._plan.request import Operands, Request
from xploss._plan.spec import SPECS
from xploss.typing import Array

_TRACEABLE = (np.ndarray, list, tuple, float, int)
_paired = torch.compiler.disable(paired)


def run(loss: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    device = operands[0].device
    count = len(loss.inputs)
    if not all(x is None or isinstance(x, (torch.Tensor, *_TRACEABLE)) for x in operands):
        operands = _paired(loss._spec, operands)
    tensors = list(operands)
    for index, is_scalar in enumerate(loss._is_scalar):
        if is_scalar:
            # Without a look at the float, so that a new value is a new input and not a new graph.
            tensors[count + index] = torch.as_tensor(loss._scalars)[index].to(device)
    for index, x in enumerate(tensors):
        if x is not None and not isinstance(x, torch.Tensor):
            traceable = type(x) in _TRACEABLE
            array = np.asarray(x) if traceable else as_numpy(x, loss._spec.operand_names[index])
            tensors[index] = torch.as_tensor(array, device=device)
    return _opaque(loss._spec.key, request, *tensors)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _opaque(key: str, request: Request, *operands: Any) -> tuple[Array, ...]:
    return run_tensors(getattr(SPECS, key), tuple(request), operands)
