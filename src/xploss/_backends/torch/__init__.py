"""torch tensors: what kind they are, and what watches them, decides how a call runs."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from xploss._backends.host import as_numpy
from xploss._backends.torch import autograd, execution, func_grad
from xploss._backends.torch.memory import PLAIN_TYPES, holds_data
from xploss._internals.torch import HAS_SINGLE_LEVEL, transforms_active
from xploss._plan.definition import Definition
from xploss._plan.request import VALUE, Operands, Request
from xploss._plan.spec import Spec, named
from xploss.typing import Array

_READY_TYPES = frozenset({type(None), float, *PLAIN_TYPES})


def run(loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
    if is_dynamo_compiling():
        import xploss._backends.torch.dynamo as dynamo  # slow to import, so only here

        return dynamo.run(loss, request, operands)
    if _READY_TYPES.issuperset(map(type, operands)):
        lone_value = HAS_SINGLE_LEVEL and transforms_active() and request == (VALUE,)
        if lone_value and (value := func_grad.value(loss._spec, operands)) is not None:
            return (value,)
        return autograd.run(loss._spec, request, operands)
    return run_tensors(loss._spec, request, execution.as_tensors(loss._spec, operands))


def run_tensors(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    """As `run`, for tensors of any kind."""
    if runner := _dtensor_runner(operands[0]):
        return runner.run(spec, request, operands)
    if not (subclasses := _subclasses(spec, operands)):
        return autograd.run(spec, request, operands)

    def loss(*operands: Array) -> tuple[Array, ...]:
        return autograd.run(spec, request, _as_plain(operands))

    if not torch.overrides.has_torch_function(subclasses):
        return loss(*operands)
    # As for one of torch's own functions, the subclass decides what kind of tensor comes back.
    return tuple(torch.overrides.handle_torch_function(loss, subclasses, *operands))


def explain(loss: Definition, request: Request, operands: Operands) -> str:
    if is_dynamo_compiling():
        import xploss._backends.torch.dynamo as dynamo

        return dynamo.explain(loss, request, operands)
    operands = execution.as_tensors(loss._spec, operands)
    if runner := _dtensor_runner(operands[0]):
        return runner.explain(loss._spec, request, operands)
    if _subclasses(loss._spec, operands):
        operands = _as_plain(operands)
    return autograd.explain(loss._spec, request, operands)


def to_numpy(x: Tensor, label: str) -> np.ndarray | None:
    if is_dynamo_compiling() or not holds_data(x):
        return None
    x = x.detach().cpu()  # first, since its device may have no float64
    return as_numpy((x.double() if x.is_floating_point() else x).numpy(force=True), label)


def _dtensor_runner(pred: Tensor) -> Any:
    """The module that runs a DTensor, or None for any other tensor."""
    if type(pred) is Tensor or "torch.distributed.tensor" not in sys.modules:
        return None
    from torch.distributed.tensor import DTensor

    import xploss._backends.torch.dtensor as dtensor

    return dtensor if isinstance(pred, DTensor) else None


def _is_tagged(x: Array) -> bool:
    """Whether it is a subclass whose numbers are plain memory, as MONAI's `MetaTensor` is."""
    return type(x) not in _READY_TYPES and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _subclasses(spec: Spec, operands: Operands) -> list[Tensor]:
    for name, x in named(spec, operands).items():
        if type(x) not in _READY_TYPES and x.is_nested:
            raise execution.nested_error(spec, name)
    return [x for x in operands if _is_tagged(x)]


def _as_plain(operands: Operands) -> Operands:
    return tuple(Tensor.as_subclass(x, Tensor) if _is_tagged(x) else x for x in operands)
