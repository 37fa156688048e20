"""Two operations over ranks, each of which is the other's backward pass.

Between `shared` and `summed`, each rank's gradient is its own part of the whole. Outside them, all
ranks have the same value and the whole gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def summed(x: Tensor, group: Any) -> Tensor:
    """The sum of all ranks' tensors."""
    return _Summed.apply(x, group)


def shared(x: Tensor, group: Any) -> Tensor:
    """A tensor that is the same on all ranks, for each to use in a way of its own."""
    return _Shared.apply(x, group)


def padded(x: Tensor, axis: int, start: int, total: int) -> Tensor:
    """`x` among zeros, so that the sum over the ranks joins their parts."""
    after = (0, 0) * (x.ndim - 1 - axis)
    return torch.nn.functional.pad(x, (*after, start, total - start - x.shape[axis]))


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, group: Any) -> Tensor:
        dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return shared(grad, ctx.group), None


class _Shared(_Summed):
    @staticmethod
    def forward(x: Tensor, group: Any) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return summed(grad, ctx.group), None
