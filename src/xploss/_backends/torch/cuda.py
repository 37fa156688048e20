"""Eager CUDA tensors."""

from typing import Any

from xploss._backends.fused import Unfused
from xploss._backends.protocol import Operands, Request, Spec


def prepare(spec: Spec, request: Request, operands: Operands) -> tuple[Any, list[Any]]:
    """The compiled call for these operands, and its arguments."""
    return Unfused("there are no kernels for CUDA"), []
