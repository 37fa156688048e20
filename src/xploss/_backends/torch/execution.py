"""Computes a request on tensors, by a kernel where one can run. Autograd is not its concern."""

import contextlib

import numpy as np
import torch
from torch import Tensor

from xploss._backends.formulas import Library, plan_for, run_formulas
from xploss._backends.fused import Call, Memory
from xploss._backends.host import as_numpy
from xploss._backends.labelled import paired
from xploss._backends.torch.memory import cpu_memory, holds_data, is_traced, name_of
from xploss._backends.torch.namespace import eager_xp, on_device, xp
from xploss._kernels.executable import Argument, Unfused
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec, named
from xploss.typing import Array


def as_tensors(spec: Spec, operands: Operands) -> Operands:
    """The operands, with lists and other libraries' arrays moved to the prediction's device."""
    operands, device = paired(spec, operands), operands[0].device
    if operands[0].is_cuda and not is_traced():
        import xploss._backends.torch.cuda as cuda

        operands = cuda.with_resident_parameters(spec, operands)
    # Autograd would not notice a write through NumPy between the forward and backward passes.
    kept = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands)

    def convert(name: str, x: Array) -> Array:
        if x is None or type(x) is float or isinstance(x, Tensor):
            return x
        array = as_numpy(x, f"{spec.name}: {name}")
        if array.dtype.kind not in "biuf":
            array = array.astype(np.float32)
        # torch takes neither read-only memory nor strides that are not whole steps forward.
        odd = not array.flags.writeable or any(s < 0 or s % array.itemsize for s in array.strides)
        if odd or (kept and device.type == "cpu"):
            array = array.copy(order="K")
        return on_device(torch.from_numpy(array), device, non_blocking=device.type == "cuda")

    return tuple(map(convert, spec.operand_names, operands))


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
    """The compiled call for tensors that nothing traces, and their arguments."""
    memory = memory_for(operands[0])
    return (memory, []) if isinstance(memory, Unfused) else memory.prepare(spec, request, operands)


def compute(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    """The outputs for tensors that nothing traces, with no graph for autograd."""
    call, arguments = prepare(spec, request, operands)
    # If a kernel met a bad value, plain code says which it was.
    results = None if isinstance(call, Unfused) else call.run(arguments)
    return results or run_plain(spec, request, operands, differentiable=False)


def run_plain(
    spec: Spec, request: Request, operands: Operands, *, differentiable: bool, raises: bool = True
) -> tuple[Array, ...]:
    """The outputs by the formulas, which autograd records like any tensor code."""
    library = library_for(spec, operands, differentiable, raises)
    kind = library.device.type
    autocasts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if autocasts else contextlib.nullcontext():
        return run_formulas(spec, request, operands, library)


def check(spec: Spec, request: Request, operands: Operands) -> None:
    """Raises if the shapes or dtypes are wrong."""
    plan_for(spec, request, operands, library_for(spec, operands, differentiable=False))


def nested_error(spec: Spec, name: str) -> TypeError:
    return TypeError(
        f"{spec.name}: {name} is a nested tensor, but must be an ordinary one. Pass its .values(), "
        "or pad it and mask the padding with where=."
    )


def library_for(
    spec: Spec, operands: Operands, differentiable: bool, raises: bool = True
) -> Library:
    tensors = {name: x for name, x in named(spec, operands).items() if isinstance(x, Tensor)}
    for name, x in tensors.items():
        if x.is_nested:
            raise nested_error(spec, name)
    readable = not is_traced() and all(x.is_cpu and holds_data(x) for x in tensors.values())
    return Library(
        xp if differentiable else eager_xp,
        lambda name: getattr(torch, name),
        name_of,
        name_of(torch.get_default_dtype()),
        operands[0].device,
        concrete=raises and readable,
        detach=torch.detach if differentiable else None,
    )
