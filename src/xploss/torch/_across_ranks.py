"""The loss of all ranks' rows as one batch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from xploss._backends.torch import execution
from xploss._backends.torch.collectives import padded, shared, summed
from xploss._loss import AllPairs, Loss, Pooled
from xploss._plan import MASK, WEIGHT
from xploss._plan.programs import as_divisor
from xploss.torch._wrappers import as_module

T = TypeVar("T")


class AcrossRanks(nn.Module):
    """The module that `across_ranks` makes.

    Attributes:
        criterion: The loss of one batch as a module, whose settings can be assigned.
        group: The process group, or None for the default one.
    """

    def __init__(self, criterion: Loss | nn.Module, group: Any = None) -> None:
        super().__init__()
        self.criterion, self.group = as_module(criterion), group

    def forward(
        self, *inputs: Any, sample_weight: Any = None, where: Any = None, **named: Any
    ) -> Tensor:
        """The value for all ranks' rows. With `reduction="none"`, those of this rank's."""
        weights = {WEIGHT: sample_weight, MASK: where}
        if not dist.is_initialized():
            return self.criterion(*inputs, **named, **weights)
        loss = self.criterion.loss
        terms = zip(getattr(loss, "coefficients", [1.0]), loss._summed_losses, strict=True)
        values = [c * _Call(term, self.group, inputs, named | weights).value() for c, term in terms]
        return sum(values[1:], values[0])


def across_ranks(criterion: Loss | nn.Module, group: Any = None) -> AcrossRanks:
    """A module that gives every rank the loss of all ranks' rows as one batch.

    Its gradient is that of the whole batch once `DistributedDataParallel` or FSDP has averaged it.
    Batches may be uneven or empty. A loss over pairs, or one that pools the batch, gathers its
    inputs, and any other needs only two sums. If the call fails on one rank, it raises on all.
    Without a process group it is the criterion itself.

    Args:
        criterion: A loss, or a module of `xploss.torch`.
        group: The process group. By default all ranks.

    Examples:
        >>> import torch, xploss.torch
        >>> criterion = xploss.torch.across_ranks(xploss.torch.MSELoss())
        >>> criterion(torch.tensor([1.0, 3.0]), torch.zeros(2))
        tensor(5.)
    """
    return AcrossRanks(criterion, group)


class _Call:
    """One loss on this rank's rows. It makes the same collective calls even if it fails."""

    def __init__(self, loss: Loss, group: Any, inputs: tuple[Any, ...], named: Any) -> None:
        self._loss, self._group, self._inputs, self._named = loss, group, inputs, named
        first = next((x for x in (*inputs, *named.values()) if isinstance(x, Tensor)), None)
        self._device = torch.device("cpu") if first is None else first.device
        self._ndim = 1 if first is None else first.ndim

    def value(self) -> Tensor:
        loss = self._loss
        if isinstance(loss, AllPairs) and all(x.axes[:1] != ("classes",) for x in loss.inputs):
            arrays, own = self._gathered()
            # A row of weight 0 is still a negative of the others, and costs no product.
            mine = torch.zeros(len(arrays[loss.inputs[0].name]), device=self._device)
            mine[own] = 1
            weight = torch.where(mine > 0, arrays[WEIGHT], 0) if WEIGHT in arrays else mine
            value = self._added_up((), arrays | {WEIGHT: weight})
            return value[own] if loss.reduction == "none" else value
        if isinstance(loss, Pooled) and self._pools_the_first_axis():
            return loss(**self._gathered()[0])
        return self._added_up(self._inputs, self._named)

    def _pools_the_first_axis(self) -> bool:
        """It depends on the number of axes, but all ranks must go on alike even if that differs."""
        return any(self._from_all_ranks(lambda: 0 in (self._loss._row_axes(self._ndim) or ())))

    def _added_up(self, inputs: tuple[Any, ...], named: Any) -> Tensor:
        loss, failure = self._loss, None
        is_mean = loss.reduction in ("mean", "batchmean")
        sums = torch.tensor([0, 0, 1, 0], dtype=torch.float64, device=self._device)
        try:
            found: Any = (loss.sum_and_weight if is_mean else loss)(*inputs, **named)
            total, weight = found if is_mean else (found, 0)
            parts = 0 if loss.reduction == "none" else total, weight, 0, total.requires_grad
            sums = torch.stack([torch.as_tensor(x).to(sums) for x in parts])
        except Exception as error:
            failure = error
        sums = summed(sums, self._group)
        if failure is not None:
            raise failure
        if sums[2]:
            raise RuntimeError(f"{loss._spec.name}: the call failed on another rank.")
        if loss.reduction == "none":
            return total
        sums = self._shared(sums, bool(sums[3]))
        return (sums[0] / as_divisor(torch, sums[1]) if is_mean else sums[0]).to(total.dtype)

    def _gathered(self) -> tuple[dict[str, Tensor], slice]:
        """All ranks' inputs, weights and masks, and the place of this rank's samples in them.

        Any rows beyond a rank's samples, such as further keys, follow those of all the samples.
        """
        arrays: dict[str, Tensor] = {}
        layouts = self._from_all_ranks(lambda: self._convert(arrays))
        owner, rank = self._loss._spec.name, dist.get_rank(self._group)
        kinds = [
            {name: (shape[1:], dtype) for name, (shape, dtype, _) in x.items()} for x in layouts
        ]
        for index in (index for index, kind in enumerate(kinds) if kind != kinds[0]):
            raise ValueError(
                f"{owner}: the ranks' arrays may differ only in length, but rank 0 has "
                f"{layouts[0]} and rank {index} has {layouts[index]}."
            )
        counts = [next(iter(x.values()))[0][0] for x in layouts]
        start, count, total = sum(counts[:rank]), counts[rank], sum(counts)

        def gathered(name: str, x: Tensor) -> Tensor:
            further = [layout[name][0][0] - n for layout, n in zip(layouts, counts, strict=True)]
            parts = [padded(x[:count], 0, start, total)]
            parts += [padded(x[count:], 0, sum(further[:rank]), sum(further))] * any(further)
            whole = torch.cat(parts)
            if whole.dtype == torch.bool:
                return summed(whole.to(torch.uint8), self._group).bool()
            return self._shared(summed(whole, self._group), any(y[name][2] for y in layouts))

        return {k: gathered(k, x) for k, x in arrays.items()}, slice(start, start + count)

    def _shared(self, x: Tensor, has_gradient: bool) -> Tensor:
        """If it has a gradient on any rank, all must take part in the backward pass."""
        return shared(x if x.requires_grad else x.requires_grad_(has_gradient), self._group)

    def _convert(self, arrays: dict[str, Tensor]) -> dict[str, Any]:
        """Fills `arrays` with tensors that have a row for each sample, and gives their layouts."""
        loss, named = self._loss, dict(self._named)
        operands: Any = loss._operands(self._inputs, named, named.pop(WEIGHT), named.pop(MASK))
        given = loss._spec.named(execution.as_tensors(loss._spec, operands))
        count = len(operands[0])
        for name, x in given.items():
            if name in (WEIGHT, MASK):
                x = torch.as_tensor(x, device=self._device)
                x = x.expand(count, *x.shape[1:])
            if name not in loss._spec.parameters:
                if not x.ndim or len(x) < count:
                    raise ValueError(
                        f"{loss._spec.name}: {name} has shape {tuple(x.shape)}, but this rank has "
                        f"{count} samples."
                    )
                arrays[name] = x
        return {name: (tuple(x.shape), x.dtype, x.requires_grad) for name, x in arrays.items()}

    def _from_all_ranks(self, function: Callable[[], T]) -> list[T]:
        """Each rank's result of the function."""
        found: list[Any] = [None] * dist.get_world_size(self._group)
        try:
            own = function()
        except Exception:
            dist.all_gather_object(found, None, self._group)
            raise
        dist.all_gather_object(found, own, self._group)
        if None in found:
            raise RuntimeError(f"{self._loss._spec.name}: the call failed on another rank.")
        return found
