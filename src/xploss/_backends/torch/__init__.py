"""torch tensors. Their type, and any active tracer or transform, decide how a call runs."""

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
from xploss._plan import VALUE, Definition, Operands, Request, Spec, operand_of
from xploss.typing import Array

_READY_TYPES = frozenset({type(None), float, *PLAIN_TYPES})


def run(loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
    if is_dynamo_compiling():
        import xploss._backends.torch.dynamo as dynamo  # slow to import, so only here

        return dynamo.run(loss, request, operands)
    if _READY_TYPES.issuperset(map(type, operands)):
        if not loss._spec.has_plan:
            return _run_blocks(loss._spec, request, operands)
        lone_value = HAS_SINGLE_LEVEL and transforms_active() and request == (VALUE,)
        if lone_value and (value := func_grad.value(loss._spec, operands)) is not None:
            return (value,)
        return autograd.run(loss._spec, request, operands)
    return run_tensors(loss._spec, request, execution.as_tensors(loss._spec, operands))


def run_tensors(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    """As `run`, for tensors of any kind."""
    for x in operands:
        if hasattr(type(x), "run_xploss"):  # logits that `fuse_head` has not yet made
            return type(x).run_xploss(spec, request, operands)
    if spec.has_plan and (runner := _dtensor_runner(operands[0])):
        return runner.run(spec, request, operands)
    if not spec.has_plan and (runner := next(filter(None, map(_dtensor_runner, operands)), None)):
        return runner.run_blocks(spec, request, operands, _run_blocks)
    execution.refuse_nested(spec, operands)

    def loss(*operands: Array) -> tuple[Array, ...]:
        return (autograd.run if spec.has_plan else _run_blocks)(spec, request, _as_plain(operands))

    if not torch.overrides.has_torch_function(subclasses := [*filter(_is_tagged, operands)]):
        return loss(*operands)
    # As for one of torch's own functions, the subclass decides what kind of tensor comes back.
    return tuple(torch.overrides.handle_torch_function(loss, subclasses, *operands))


def _run_blocks(spec: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    """The outputs of a loss that runs as a loop over blocks.

    Autocast is applied here, since a backward pass and compiled code both run without it.
    """
    arrays = spec.named(operands)
    if not (spec.multiplies_in_half and (dtype := execution.autocast_dtype(operands[0].device))):
        return autograd.run(spec, request, operands)
    factors = {k: x for k in spec.axes(arrays) if isinstance(x := arrays.get(k), Tensor)}
    cast = {name: x.to(dtype) for name, x in factors.items() if x.dtype != torch.float64}
    results = autograd.run(spec, request, spec.replacing(operands, cast))
    pairs = zip(results, map(factors.get, map(operand_of, request)), strict=True)
    return tuple(
        x.to(like.dtype) if like is not None and like.is_floating_point() else x
        for x, like in pairs
    )


def explain(loss: Definition, request: Request, operands: Operands) -> str:
    if is_dynamo_compiling():
        import xploss._backends.torch.dynamo as dynamo

        return dynamo.explain(loss, request, operands)
    operands = execution.as_tensors(loss._spec, operands)
    if runner := _dtensor_runner(operands[0]):
        return runner.explain(loss._spec, request, operands)
    execution.refuse_nested(loss._spec, operands)
    return autograd.explain(loss._spec, request, _as_plain(operands))


def to_numpy(x: Tensor, label: str) -> np.ndarray | None:
    if is_dynamo_compiling() or not holds_data(x):
        return None
    x = x.detach().cpu()  # first, since its device may have no float64
    return as_numpy((x.double() if x.is_floating_point() else x).numpy(force=True), label)


def _dtensor_runner(pred: Tensor) -> Any:
    """The module that runs a DTensor, or None for any other tensor."""
    if type(pred) in _READY_TYPES or "torch.distributed.tensor" not in sys.modules:
        return None
    from torch.distributed.tensor import DTensor

    import xploss._backends.torch.dtensor as dtensor

    return dtensor if isinstance(pred, DTensor) else None


def _is_tagged(x: Array) -> bool:
    """Whether it is a subclass whose numbers are plain memory, as MONAI's `MetaTensor` is."""
    return type(x) not in _READY_TYPES and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _as_plain(operands: Operands) -> Operands:
    return tuple(Tensor.as_subclass(x, Tensor) if _is_tagged(x) else x for x in operands)
