"""torch tensors: kernels in plain eager mode, and the formulas under any tracer or transform."""

import sys
from typing import Any

import numpy as np
import torch

from xploss._backends.fused import Unfused, describe
from xploss._backends.host import as_numpy
from xploss._backends.torch import autograd, execution
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec
from xploss.typing import Array


def run(loss: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    if torch.compiler.is_dynamo_compiling():
        import xploss._backends.torch.dynamo as dynamo  # slow to import, so only here

        return dynamo.run(loss, request, operands)
    return run_tensors(loss._spec, request, execution.as_tensors(loss._spec, operands))


def run_tensors(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    return (_dtensor_runner(operands[0]) or autograd).run(spec, request, operands)


def _dtensor_runner(pred: Any) -> Any:
    """The module that runs a DTensor, or None for any other tensor."""
    if type(pred) is torch.Tensor or "torch.distributed.tensor" not in sys.modules:
        return None
    from torch.distributed.tensor import DTensor

    import xploss._backends.torch.dtensor as dtensor

    return dtensor if isinstance(pred, DTensor) else None


def explain(loss: Any, request: Request, operands: Operands) -> str:
    operands = execution.as_tensors(loss._spec, operands)
    if runner := _dtensor_runner(operands[0]):
        return runner.explain(loss._spec, request, operands)
    call, _ = execution.prepare(loss._spec, request, operands)
    if isinstance(call, Unfused):
        execution.check(loss._spec, request, operands)
    return describe(call, "torch")


def to_numpy(x: torch.Tensor, label: str) -> np.ndarray | None:
    if torch.compiler.is_dynamo_compiling() or not execution.holds_data(x):
        return None
    return as_numpy((x.double() if x.is_floating_point() else x).numpy(force=True), label)
