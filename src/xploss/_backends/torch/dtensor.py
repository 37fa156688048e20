"""DTensors: each rank runs the loss on its own units, and only sums cross between ranks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from xploss._backends.torch import autograd, execution
from xploss._graph.nodes import Level
from xploss._plan import TOTAL_WEIGHT, UPSTREAM, VALUE, Operands, Plan, Request, Slot
from xploss._plan.programs import as_divisor
from xploss.typing import Array


def run(spec: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    # Shapes are checked whole, so every rank raises the same error or none.
    plan = _plan(spec, (VALUE,) if request == (TOTAL_WEIGHT,) else request, operands)
    split = _Split(spec, plan, operands[0])
    local = tuple(map(split.to_local, spec.operand_names, operands))
    if not split.is_sharded:
        return tuple(split.replicated(x) for x in autograd.run(spec, request, local))

    if request == (TOTAL_WEIGHT,):
        return (_total_weight(spec, split, operands, local),)
    divisor = None
    if spec.reduction in ("mean", "batchmean"):
        divisor = as_divisor(torch, _total_weight(spec, split, operands, local))
        spec = spec.summing()

    results = {}
    if VALUE in request:
        value = split.from_local(VALUE, autograd.run(spec, (VALUE,), local)[0])
        results[VALUE] = value if divisor is None else value / divisor
    if derivatives := tuple(output for output in request if output != VALUE):
        if divisor is not None:
            upstream = spec.named(local).get(UPSTREAM, 1) / split.to_local(TOTAL_WEIGHT, divisor)
            local = spec.replacing(local, {UPSTREAM: upstream})
        outputs = autograd.run(spec, derivatives, local)
        results |= zip(derivatives, map(split.from_local, derivatives, outputs), strict=True)
    return tuple(results[output] for output in request)


def _total_weight(spec: Any, split: "_Split", operands: Operands, local: Operands) -> Tensor:
    request = (TOTAL_WEIGHT,)
    if spec.reduction != "batchmean" or not split.divides_samples:
        return split.from_local(TOTAL_WEIGHT, autograd.run(spec, request, local)[0])
    # No rank can tell alone whether a sample is masked entirely, so each rank gathers the operands
    # that the denominator reads.
    (stage,) = _plan(spec, request, operands).stages
    read = {slot.name for slot in stage.operands}

    def whole(name: str, x: Any) -> Any:
        if not isinstance(x, DTensor):
            return x
        return x.full_tensor() if name in read else x.to_local().new_zeros(()).expand(x.shape)

    gathered = tuple(map(whole, spec.operand_names, operands))
    return split.replicated(autograd.run(spec, request, gathered)[0])


def explain(spec: Any, request: Request, operands: Operands) -> str:
    if _Split(spec, _plan(spec, request, operands), operands[0]).is_sharded:
        return "an ordinary call on each rank's shard, and a sum over the ranks"
    return "an ordinary call on the whole of the inputs, which every rank holds or gathers"


def _plan(spec: Any, request: Request, operands: Operands) -> Plan:
    return execution.library_for(spec, operands).plan(spec, request, operands)


class _Split:
    """How a call is divided among the ranks.

    It is divided as the prediction is, except that whatever one unit needs is gathered.
    """

    def __init__(self, spec: Any, plan: Plan, pred: Any) -> None:
        self._mesh = pred.device_mesh
        self._slots = {
            s.name: s for stage in plan.stages for s in (*stage.operands, *stage.results)
        }
        self._slots[TOTAL_WEIGHT] = Slot(TOTAL_WEIGHT, (), (), plan.dtype, Level.FINAL)
        units = spec.unit_axes(pred.ndim)

        classes = [slot.axes[0] for slot in self._slots.values() if slot.name in plan.positions]
        # A stage that reads the mean itself cannot be finished from one rank's sum.
        reads_mean = any(slot.name == VALUE for stage in plan.stages for slot in stage.operands)
        free = [axis for axis in units if axis not in classes and pred.shape[axis] > 1]
        free = [] if reads_mean or pred.numel() == 0 else free
        self._axes = [
            p.dim if type(p) is Shard and p.dim in free else None for p in pred.placements
        ]
        """The axis of the prediction that each dimension of the mesh divides."""
        self.is_sharded = any(axis is not None for axis in self._axes)
        self.divides_samples = any(axis in units[1:] for axis in self._axes)

    def to_local(self, name: str, x: Any) -> Any:
        """This rank's part of an operand. A plain tensor is the whole, the same on every rank."""
        if not isinstance(x, Tensor) or name not in self._slots:
            return x.full_tensor() if isinstance(x, DTensor) else x
        x = x if isinstance(x, DTensor) else self.replicated(x)
        slot = self._slots[name]
        x = x.redistribute(self._mesh, self._placements(slot, Replicate()))
        return x.to_local(grad_placements=self._placements(slot, Partial()))

    def from_local(self, name: str, x: Tensor) -> Tensor:
        """A result, from this rank's part of it."""
        slot = self._slots[name]
        shape = torch.Size(slot.shape)
        whole = DTensor.from_local(
            x.contiguous(),
            self._mesh,
            self._placements(slot, Partial()),
            shape=shape,
            stride=tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))),
        )
        return whole.redistribute(placements=self._placements(slot, Replicate()))

    def replicated(self, x: Tensor) -> DTensor:
        return DTensor.from_local(x, self._mesh, [Replicate()] * self._mesh.ndim)

    def _placements(self, slot: Slot, where_constant: Placement) -> list[Placement]:
        """An array's placement on each dimension of the mesh.

        It is `where_constant` if the dimension divides an axis along which the array does not vary.
        """
        own = {axis: index for index, axis in enumerate(slot.axes) if slot.shape[index] != 1}
        return [
            Replicate() if axis is None else Shard(own[axis]) if axis in own else where_constant
            for axis in self._axes
        ]
