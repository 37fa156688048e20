"""The array API namespace for tensors: array-api-compat's, with three functions replaced."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor

from xploss._graph.nodes import FormulaError
from xploss._graph.symbolic import READS_A_TRAINED_TENSOR


def _sign(x: Tensor) -> Tensor:
    """array-api-compat's assigns through a mask, which `vmap` cannot."""
    return torch.where(x.isnan(), x, torch.sign(x))


def _where(condition: Tensor, x: Any, y: Any) -> Tensor:
    """Between two Python floats, torch's would round to float32."""
    if float in (type(x), type(y)) and not (isinstance(x, Tensor) or isinstance(y, Tensor)):
        x = torch.full_like(condition, x, dtype=torch.float64)
    return array_api_compat.torch.where(condition, x, y)


def _without_trained_tensors(
    program: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]], inputs: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """Runs a program that could not be traced, and raises if it found a tensor to train."""
    with torch.enable_grad():
        results = program({name: x.detach() for name, x in inputs.items()})
    if any(x.requires_grad for x in results.values()):
        raise FormulaError(f"The loss's formula {READS_A_TRAINED_TENSOR}")
    return results


xp = SimpleNamespace(**vars(array_api_compat.torch))
# With `take_along_dim`, torch.compile would compile anew for every batch size.
xp.take_along_axis = lambda x, indices, *, axis=-1: torch.gather(x, axis, indices)
xp.sign = _sign
xp.where = _where
xp.without_trained_tensors = _without_trained_tensors
