"""The loop's way into `torch.compile`: one opaque call, as for any other loss."""

import torch

from xploss._backends.blocks.torch import run_tensors
from xploss._backends.torch.dynamo import _as_tensors
from xploss._kernels import switch
from xploss._plan.definition import Definition
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec
from xploss.typing import Array


def run(loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
    return _opaque(loss._spec.key, request, switch.enabled, *_as_tensors(loss, operands))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _opaque(key: str, request: Request, kernels: bool, *operands: Array) -> tuple[Array, ...]:
    return run_tensors(Spec.find(key).keep(), tuple(request), operands)
