"""DTensors: each rank runs the loss on its own units, and only sums cross between ranks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from xploss._backends.torch import autograd, execution
from xploss._backends.torch.class_shards import ClassShard, over_ranks
from xploss._backends.torch.collectives import shared, summed
from xploss._graph.nodes import Level
from xploss._plan import (
    TOTAL_WEIGHT,
    UPSTREAM,
    VALUE,
    Operands,
    Plan,
    Request,
    Slot,
    Spec,
    operand_of,
)
from xploss._plan.programs import as_divisor
from xploss.typing import Array


def run(spec: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    # Shapes are checked whole, so every rank raises the same error or none.
    plan = _plan(spec, (VALUE,) if request == (TOTAL_WEIGHT,) else request, operands)
    split = _Split(spec, plan, operands[0])
    local = tuple(map(split.to_local, spec.operand_names, operands))
    if not split.is_sharded:
        outputs = autograd.run(split.over_classes(spec), request, local)
        return tuple(map(split.from_local, request, outputs))

    if request == (TOTAL_WEIGHT,):
        return (_total_weight(spec, split, operands, local),)
    divisor = None
    if spec.reduction in ("mean", "batchmean"):
        divisor = as_divisor(torch, _total_weight(spec, split, operands, local))
        spec = spec.summing()

    results = {}
    if VALUE in request:
        value = split.from_local(VALUE, autograd.run(split.over_classes(spec), (VALUE,), local)[0])
        results[VALUE] = value if divisor is None else value / divisor
    if derivatives := tuple(output for output in request if output != VALUE):
        if divisor is not None:
            upstream = spec.named(local).get(UPSTREAM, 1) / split.to_local(TOTAL_WEIGHT, divisor)
            local = spec.replacing(local, {UPSTREAM: upstream})
        outputs = autograd.run(split.over_classes(spec), derivatives, local)
        results |= zip(derivatives, map(split.from_local, derivatives, outputs), strict=True)
    return tuple(results[output] for output in request)


def run_blocks(spec: Any, request: Request, operands: Operands, run: Any) -> tuple[Array, ...]:
    """A loss of a matrix product whose weight may be sharded by classes. `run` takes tensors."""
    arrays, first, weight = spec.named(operands), operands[0], operands[1]
    axes = {x.name: x.axes for x in spec.inputs} | spec.axes(arrays)
    of_classes = [name for name in arrays if axes.get(name, ())[:1] == ("classes",)]
    if not (of_classes and isinstance(first, DTensor) and isinstance(weight, DTensor)):
        name = next(name for name, x in arrays.items() if isinstance(x, DTensor))
        of_a_head = (
            "That needs a weight that is sharded by classes, beside a replicated DTensor of hidden "
            "states. Under FSDP, where each rank has other tokens, use xploss.torch.fuse_head. "
        )
        raise TypeError(
            f"{spec.name}: {name} is a DTensor. {of_a_head * bool(of_classes)}For rows that are "
            "sharded, give their .to_local() to xploss.torch.across_ranks."
        )
    mesh, placements = weight.device_mesh, weight.placements
    cuts = [index for index, p in enumerate(placements) if p != Replicate()]
    others = [p for index, p in enumerate(first.placements) if index not in cuts]
    if [placements[index] for index in cuts] != [Shard(0)] or any(p != Replicate() for p in others):
        raise ValueError(
            f"{spec.name}: the placements are {first.placements} and {placements}, but one "
            "dimension of the mesh must cut the weight by Shard(0), and any other must replicate "
            "both. Use the mesh of the tensor-parallel ranks alone."
        )
    shard, whole = ClassShard.of(weight, cuts[0], axis=1), [Replicate()] * mesh.ndim
    # Each rank uses these with its own classes, so it has only a part of their gradients.
    in_parts = spec.factors(arrays).difference(of_classes)

    def to_local(name: str, x: Any) -> Any:
        if name in of_classes and not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, whole)
        if isinstance(x, DTensor):
            x = x.redistribute(mesh, placements if name in of_classes else whole).to_local()
        return shared(x, shard.group) if name in in_parts else x

    def from_local(output: str, x: Tensor) -> Tensor:
        if (name := operand_of(output)) in of_classes:
            return _joined(x, mesh, placements, arrays[name].shape)
        return DTensor.from_local(summed(x, shard.group) if name in in_parts else x, mesh, whole)

    for name in of_classes:
        if arrays[name].shape[:1] != weight.shape[:1]:  # which each rank would see differently
            raise ValueError(
                f"{spec.name}: {name} has shape {tuple(arrays[name].shape)}, but there are "
                f"{shard.total} classes."
            )
    local = spec.ordered({name: to_local(name, x) for name, x in arrays.items()})
    return tuple(map(from_local, request, run(over_ranks(spec, shard), request, local)))


def _joined(x: Tensor, mesh: Any, placements: Any, shape: Any) -> DTensor:
    """The DTensor of this shape, from this rank's part of it."""
    stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    shape = torch.Size(shape)
    return DTensor.from_local(x.contiguous(), mesh, placements, shape=shape, stride=stride)


def _total_weight(spec: Any, split: "_Split", operands: Operands, local: Operands) -> Tensor:
    request = (TOTAL_WEIGHT,)
    if spec.reduction != "batchmean" or not split.divides_samples:
        return split.from_local(
            TOTAL_WEIGHT, autograd.run(split.over_classes(spec), request, local)[0]
        )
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
    split = _Split(spec, _plan(spec, request, operands), operands[0])
    if split.shard is not None:
        return (
            "passes over each rank's classes, between which a few numbers for each row are merged"
        )
    if split.is_sharded:
        return "an ordinary call on each rank's shard, and a sum over the ranks"
    return "an ordinary call on the whole of the inputs, which every rank holds or gathers"


def _plan(spec: Any, request: Request, operands: Operands) -> Plan:
    return execution.library_for(operands).plan(spec, request, operands)


class _Split:
    """How a call is divided among the ranks.

    It is divided as the prediction is, except that whatever one unit needs is gathered. Only the
    classes of a row may stay apart, as its `shard`.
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
        self.shard: ClassShard | None = None
        self._of_classes, self._space = 0, tuple(pred.shape)
        rows = [axis for axis in range(pred.ndim) if axis not in units and pred.shape[axis] > 1]
        is_plain = spec.cls._has_rows and not (spec.cls.named_axes or spec.inputs[0].components)
        cuts = [i for i, p in enumerate(pred.placements) if p.is_shard() and p.dim not in units]
        is_cut_once = len(cuts) == len(rows) == pred.ndim - len(units) == 1
        if is_plain and is_cut_once and type(pred.placements[cuts[0]]) is Shard and pred.numel():
            self.shard, self._of_classes = ClassShard.of(pred, cuts[0], rows[0]), cuts[0]
        self.is_sharded = any(axis is not None for axis in self._axes)
        self.divides_samples = any(axis in units[1:] for axis in self._axes)

    def over_classes(self, spec: Spec) -> Spec:
        return spec if self.shard is None else over_ranks(spec, self.shard)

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
        whole = _joined(x, self._mesh, self._placements(slot, Partial()), slot.shape)
        return whole.redistribute(placements=self._placements(slot, Replicate()))

    def replicated(self, x: Tensor) -> DTensor:
        return DTensor.from_local(x, self._mesh, [Replicate()] * self._mesh.ndim)

    def _placements(self, slot: Slot, where_constant: Placement) -> list[Placement]:
        """An array's placement on each dimension of the mesh.

        It is `where_constant` if the dimension divides an axis along which the array does not vary.
        """
        own = {axis: index for index, axis in enumerate(slot.axes) if slot.shape[index] != 1}
        placements = [
            Replicate() if axis is None else Shard(own[axis]) if axis in own else where_constant
            for axis in self._axes
        ]
        if self.shard is not None and slot.shape == self._space:
            placements[self._of_classes] = Shard(self.shard.axis)
        return placements
