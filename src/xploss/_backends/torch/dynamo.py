"""The way into `torch.compile`.

Dynamo records one opaque call. The stage after it traces that call on fake tensors, as it would any
eager code, so neither the core nor a user's formula has to be Python that Dynamo understands.
"""

import math
import operator
from typing import Any

import numpy as np
import torch

from xploss._backends.fused import backward, describe
from xploss._backends.host import as_numpy
from xploss._backends.labelled import paired
from xploss._backends.library import dtype_name
from xploss._backends.torch import custom_op, execution, run_tensors
from xploss._backends.torch.namespace import on_device
from xploss._kernels import switch
from xploss._kernels.executable import Unfused
from xploss._plan import VALUE, ArrayInfo, Definition, Operands, Request, Spec
from xploss.typing import Array

_TRACEABLE = (np.ndarray, list, tuple, float, int)
_paired = torch.compiler.disable(paired)


def run(loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
    return _opaque(loss._spec.key, request, switch.enabled, *_as_tensors(loss, operands))


def explain(loss: Definition, request: Request, operands: Operands) -> str:
    """How a compiled call would run. The text is a constant, so it fixes the graph's sizes."""
    tensors = _as_tensors(loss, operands)
    layouts = [
        None if x is None else (tuple(map(operator.index, x.shape)), x.dtype) for x in tensors
    ]
    return _explain(loss._spec.key, request, layouts, tensors[0].device)


def _as_tensors(loss: Definition, operands: Operands) -> list[Array]:
    device = operands[0].device
    count = len(loss._spec.input_names)
    tensors = list(operands)
    for index, declared in enumerate(loss._spec.parameters.values()):
        # On a GPU the operator cannot read a parameter to find that it is neutral, and so that the
        # kernel may leave it out. That is decided here instead.
        decides_now = operands[0].is_cuda and declared.neutral is not None
        scalar = loss._scalars[index]
        if scalar is not None and not (decides_now and operands[count + index] is None):
            # The float itself is not read, so that a new value is a new input and not a new graph.
            tensors[count + index] = on_device(_setting(scalar, operands[0]), device)
    if not all(x is None or isinstance(x, (torch.Tensor, *_TRACEABLE)) for x in tensors):
        tensors = list(_paired(loss._spec, tuple(tensors)))
    for index, x in enumerate(tensors):
        if x is not None and not isinstance(x, torch.Tensor):
            traceable = type(x) in _TRACEABLE
            array = np.asarray(x) if traceable else as_numpy(x, loss._spec.operand_names[index])
            tensors[index] = on_device(torch.as_tensor(array, device="cpu"), device)
    return tensors


def _setting(scalar: Any, pred: Array) -> Array:
    """One of a loss's `_scalars`, as a CPU tensor with no axes."""
    if not isinstance(scalar, tuple):
        return torch.as_tensor(scalar, device="cpu")[0]
    in_float32 = pred.is_floating_point() and pred.dtype != torch.float64
    return scalar[1] if in_float32 and pred.device.type != "cpu" else scalar[0][0]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _opaque(key: str, request: Request, kernels: bool, *operands: Array) -> tuple[Array, ...]:
    """The call that Dynamo records without looking inside.

    `kernels` is passed only so that switching kernels on or off compiles anew.
    """
    return run_tensors(Spec.find(key).keep(), tuple(request), operands)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _explain(key: str, request: Request, layouts: list[Any], device: torch.device) -> str:
    arrays = tuple(
        x and ArrayInfo.contiguous(x[0], dtype_name(x[1]), x[1].itemsize) for x in layouts
    )
    pred, elements = torch.empty(0, dtype=layouts[0][1], device=device), math.prod(layouts[0][0])
    found = custom_op.choose_for(Spec.find(key), tuple(request), arrays, pred, elements, False)
    spec, text = Spec.find(key), describe(found, "compiled torch")
    if isinstance(found, Unfused):
        return text
    return text + backward(execution.forward_request(spec, (pred,), (0,))[0] == VALUE)
