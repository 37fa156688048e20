"""Computes a request on tensors, by a kernel where one can run. `autograd.py` differentiates it."""

import contextlib
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from xploss._backends.fused import Call, Memory
from xploss._backends.host import as_numpy
from xploss._backends.labelled import converted, paired
from xploss._backends.library import Library, dtype_name
from xploss._backends.torch.memory import cpu_memory, holds_data, is_traced
from xploss._backends.torch.namespace import eager_xp, on_device, widest_float, xp
from xploss._cache import cached
from xploss._internals.torch import transforms_active
from xploss._kernels.executable import Argument, Unfused
from xploss._kernels.halves import BACKWARD, FORWARD
from xploss._plan import UPSTREAM, VALUE, Operands, Request, Spec, gradient_of
from xploss.typing import Array


def as_tensors(spec: Spec, operands: Operands) -> Operands:
    """The operands, with lists and other libraries' arrays moved to the prediction's device."""
    device = operands[0].device
    if operands[0].is_cuda and not is_traced():
        import xploss._backends.torch.cuda as cuda

        operands = cuda.with_resident_parameters(spec, paired(spec, operands))
    # Autograd would not notice a write through NumPy between the forward and backward passes.
    kept = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands)

    def convert(x: Array, label: str) -> Array:
        if isinstance(x, Tensor):
            return x
        array = as_numpy(x, label)
        if array.dtype.kind not in "biuf":
            array = array.astype(np.float32)
        # torch takes neither read-only memory nor strides that are not whole steps forward.
        odd = not array.flags.writeable or any(s < 0 or s % array.itemsize for s in array.strides)
        if odd or (kept and device.type == "cpu"):
            array = array.copy(order="K")
        return on_device(torch.from_numpy(array), device)

    narrows = widest_float(device) != torch.float64 and not is_traced()
    return converted(spec, operands, convert, _is_foreign if narrows else None)


def _is_foreign(x: Array) -> bool:
    return not isinstance(x, Tensor)


def memory_for(pred: Tensor) -> Memory | Unfused:
    """The memory of the prediction's device."""
    if pred.is_cuda:
        import xploss._backends.torch.cuda as cuda

        return cuda.memory_on(pred)
    if pred.is_cpu:
        return cpu_memory(torch.get_default_dtype())
    return Unfused(f"there are no kernels for the device {pred.device.type}")


def prepare(
    spec: Spec, request: Request, operands: Operands
) -> tuple[Call | Unfused, list[Argument]]:
    """The compiled call for tensors that nothing traces, and its arguments."""
    memory = memory_for(operands[0])
    return (memory, []) if isinstance(memory, Unfused) else memory.prepare(spec, request, operands)


def compute(
    spec: Spec, request: Request, operands: Operands, raises: bool = True
) -> tuple[Array, ...]:
    """The outputs for tensors that nothing traces, with no graph for autograd.

    If `raises` is false, a value outside its domain gives NaN.
    """
    call, arguments = prepare(spec, request, operands)
    if isinstance(call, Call) and (results := call.run(arguments, None, raises)):
        return results
    if request[0] == FORWARD:  # then nothing is kept, and the backward pass starts afresh
        return compute(spec, (VALUE,), operands, raises)
    # If a kernel met a bad value, plain code says which it was.
    return run_plain(spec, request, operands, differentiable=False, raises=raises)


# The two passes of a training step


def forward_request(spec: Spec, operands: Operands, wanted: Sequence[int]) -> Request:
    """What the forward pass computes, if the operands at these indices need a gradient.

    Its first output is the value. The others are kept for `finish`: the gradients themselves, or
    else each row's reductions, which spare the backward pass one reading of the row.
    """
    dtypes = [operands[index].dtype for index in wanted]
    return _forward_request(spec, wanted, operands[0].is_cpu, operands[0].dtype, *dtypes)


@cached(500)
def _forward_request(
    spec: Spec, wanted: Sequence[int], on_cpu: bool, *dtypes: torch.dtype
) -> Request:
    names, (first, *others) = [spec.operand_names[i] for i in wanted], map(dtype_name, dtypes)
    if early := spec.early_gradients(dict(zip(names, others, strict=True)), first, not on_cpu):
        return VALUE, *early
    has_halves = names and spec.has_plan and spec.closed_forms.issuperset(names)
    return (FORWARD, VALUE, *map(gradient_of, names)) if has_halves else (VALUE,)


def finish(
    spec: Spec, forward: Request, operands: Operands, kept: Sequence[Tensor], upstream: Tensor
) -> Sequence[Tensor] | None:
    """The gradients from the reductions that a forward pass kept, or None if no kernel runs."""
    operands = (*spec.replacing(operands, {UPSTREAM: upstream}), *kept)
    call, arguments = prepare(spec, (BACKWARD, *forward[1:]), operands)
    return call.run(arguments) if isinstance(call, Call) else None


def scaled(grads: Sequence[Tensor], upstream: Tensor, owned: bool) -> Sequence[Tensor] | None:
    """The gradients from the forward pass times the upstream one, in place if they are `owned`.

    The result is None if they must be computed again, as for an infinite loss scale: its product
    with the 0 of a masked element would be NaN.
    """
    if not holds_data(upstream):
        return None
    scale: Array = upstream  # on a GPU, reading it would make the host wait
    if upstream.is_cpu or upstream.ndim:
        # Under `vmap` each example has its own upstream gradient, and all must be the same.
        scales = set(upstream.flatten().tolist()) if upstream.ndim else {upstream.item()}
        if len(scales) != 1 or not math.isfinite(scale := scales.pop()):
            return None
        if owned and scale == 1:
            return grads
    return [grad.mul_(scale) if owned else grad * scale for grad in grads]


# Array code


def run_plain(
    spec: Spec, request: Request, operands: Operands, *, differentiable: bool, raises: bool = True
) -> tuple[Array, ...]:
    """The outputs by array code, which autograd records like any other."""
    refuse_nested(spec, operands)
    library = library_for(operands, differentiable, raises)
    off = autocast_dtype(library.device) and torch.autocast(library.device.type, enabled=False)
    with off or contextlib.nullcontext():
        return spec.run(library, request, operands)


def differentiate(
    spec: Spec, request: Request, operands: Operands, wanted: Sequence[str], *upstream: Array
) -> Sequence[Tensor]:
    """The gradients for the `wanted` operands by autograd, given one for each output."""

    def outputs(*changed: Tensor) -> tuple[Tensor, ...]:
        current = spec.replacing(operands, dict(zip(wanted, changed, strict=True)))
        return run_plain(spec, request, current, differentiable=True)

    results, pull_back, *_ = torch.func.vjp(outputs, *map(spec.named(operands).get, wanted))
    pairs = zip(results, upstream, strict=True)
    return pull_back(tuple((torch.ones_like(x) * pull).to(x.dtype) for x, pull in pairs))


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of matrix products under autocast, or None if that is off."""
    on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if on else None


def refuse_nested(spec: Spec, operands: Operands) -> None:
    for name, x in zip(spec.operand_names, operands, strict=True):
        if isinstance(x, Tensor) and x.is_nested:
            raise TypeError(
                f"{spec.name}: {name} is a nested tensor, but must be an ordinary one. Pass its "
                ".values(), or pad it and mask the padding with where=."
            )


def library_for(operands: Operands, differentiable: bool = False, raises: bool = True) -> Library:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    real = not is_traced() and all(map(holds_data, tensors))
    unwatched = real and not differentiable
    return _Torch(
        xp if differentiable or transforms_active() else eager_xp,
        dtype_name(torch.get_default_dtype()),
        partial(getattr, torch),
        device=operands[0].device,
        on_gpu=not operands[0].is_cpu,
        concrete=raises and real and all(x.is_cpu for x in tensors),
        in_place=unwatched,
        detach=torch.detach if differentiable else None,
        sums_in_memory_order=False,
        fused=partial(compute, raises=raises) if unwatched else None,
    )


def _adds_in_float32(half: Tensor) -> bool:
    """Whether cuBLAS can add a product of such matrices to a float32 one, without rounding it."""
    if not half.is_cuda or torch.version.hip or half.itemsize != 2:
        return False
    return half.dtype == torch.float16 or torch.cuda.get_device_capability(half.device) >= (8, 0)


class _Torch(Library):
    pull_back = staticmethod(differentiate)

    def product_dtype(self, left: Array, right: Array) -> torch.dtype:
        dtype = torch.promote_types(left.dtype, right.dtype)
        return dtype if dtype.is_floating_point else torch.get_default_dtype()

    def product(self, left: Array, right: Array, bias: Array | None, spare: Array | None) -> Array:
        out = {} if spare is None else {"out": spare}
        if bias is None:
            return torch.mm(left, right.T, **out)
        return torch.addmm(bias, left, right.T, **out)

    def add_product(self, total: Array, grad: Array, left: Array) -> Array:
        if self.in_place and total.dtype == grad.dtype:
            return total.addmm_(grad.T, left)
        if self.in_place and _adds_in_float32(grad):
            return torch.addmm(total, grad.T, left, out_dtype=total.dtype, out=total)
        return super().add_product(total, grad, left)

    def nonzero(self, mask: Array) -> Array | None:
        """As `Library.nonzero`, but None while a CUDA graph is being captured.

        On a GPU the host must wait for the indices, which it cannot do during a capture.
        """
        capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        return None if capturing else super().nonzero(mask)

    def blank(self, like: Array, count: int) -> Array:
        # Under `vmap`, `new_zeros` gives each example its own rows.
        return like.new_zeros((count, *like.shape[1:]))
