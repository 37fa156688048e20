"""The array API namespace for tensors: array-api-compat's, with three functions replaced."""

from types import SimpleNamespace
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor


def _sign(x: Tensor) -> Tensor:
    """array-api-compat's assigns through a mask, which `vmap` cannot."""
    return torch.where(x.isnan(), x, torch.sign(x))


def _where(condition: Tensor, x: Any, y: Any) -> Tensor:
    """Between two Python floats, torch's would round to float32."""
    if float in (type(x), type(y)) and not (isinstance(x, Tensor) or isinstance(y, Tensor)):
        x = torch.full_like(condition, x, dtype=torch.float64)
    return array_api_compat.torch.where(condition, x, y)


xp = SimpleNamespace(**vars(array_api_compat.torch))
# With `take_along_dim`, torch.compile would compile anew for every batch size.
xp.take_along_axis = lambda x, indices, *, axis=-1: torch.gather(x, axis, indices)
xp.sign = _sign
xp.where = _where
