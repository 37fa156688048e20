"""Computes a request on tensors, by a kernel where one can run. Autograd is not its concern."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from xploss._backends.formulas import Library, plan_for, run_formulas
from xploss._backends.fused import SWITCHED_OFF, Unfused
from xploss._backends.host import as_numpy
from xploss._backends.labelled import paired
from xploss._backends.torch.memory import cpu_memory, holds_data, name_of
from xploss._backends.torch.namespace import xp
from xploss._kernels import switch
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec, named
from xploss._plan.stage import ITEM_SIZES, SCALAR, ArrayInfo
from xploss.typing import Array

_TRACED = Unfused("a torch transform or tracer is active")
_NOT_PLAIN = Unfused("a tensor is not plain memory on the CPU")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")
_HUGE_PAGE_THRESHOLD = 2**22


def is_traced() -> bool:
    """Whether anything but plain autograd watches the operations, so that no kernel may run."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def as_tensors(spec: Spec, operands: Operands) -> Operands:
    """The operands, with lists and other libraries' arrays moved to the prediction's device."""
    for x in operands:
        if x is not None and type(x) is not float and not isinstance(x, Tensor):
            break
    else:
        return operands
    operands, device = paired(spec, operands), operands[0].device
    if operands[0].is_cuda and not is_traced():
        import xploss._backends.torch.cuda as cuda

        operands = cuda.with_resident_parameters(spec, operands)

    def convert(name: str, x: Any) -> Any:
        if x is None or type(x) is float or isinstance(x, Tensor):
            return x
        array = as_numpy(x, f"{spec.name}: {name}")
        if array.dtype.kind not in "biuf" or (device.type == "mps" and array.dtype == np.float64):
            array = array.astype(np.float32)
        # torch takes neither read-only memory nor strides that are not whole steps forward.
        if not array.flags.writeable or any(s < 0 or s % array.itemsize for s in array.strides):
            array = array.copy()
        return torch.as_tensor(array).to(device, non_blocking=device.type == "cuda")

    return tuple(map(convert, spec.operand_names, operands))


def compute(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    """The outputs, with no graph for autograd."""
    call, words = prepare(spec, request, operands)
    # A kernel that met a bad value returns None too, and plain code then says which it was.
    return call.run(words) or run_plain(spec, request, operands, differentiable=is_traced())


def prepare(spec: Spec, request: Request, operands: Operands) -> tuple[Any, list[Any]]:
    """The compiled call for these operands, and its arguments."""
    if not switch.enabled:
        return SWITCHED_OFF, []
    if is_traced():
        return _TRACED, []
    if operands[0].is_cuda:
        import xploss._backends.torch.cuda as cuda

        memory = cuda.memory_on(operands[0])
        return (
            (memory, []) if isinstance(memory, Unfused) else memory.prepare(spec, request, operands)
        )
    return cpu_memory(torch.get_default_dtype()).prepare(spec, request, operands)


def run_plain(
    spec: Spec, request: Request, operands: Operands, *, differentiable: bool
) -> tuple[Array, ...]:
    """The outputs by the formulas, which autograd records like any tensor code."""
    library = library_for(operands, differentiable)
    kind = library.device.type
    autocasts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if autocasts else contextlib.nullcontext():
        return run_formulas(spec, request, operands, library)


def check(spec: Spec, request: Request, operands: Operands) -> None:
    """Raises if the shapes or dtypes are wrong."""
    plan_for(spec, request, operands, library_for(operands, differentiable=False))


def library_for(operands: Operands, differentiable: bool) -> Library:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    return Library(
        xp,
        lambda name: getattr(torch, name),
        name_of,
        name_of(torch.get_default_dtype()),
        tensors[0].device,
        concrete=not is_traced() and all(x.is_cpu and holds_data(x) for x in tensors),
        detach=torch.detach if differentiable else None,
    )


def describe_layouts(spec: Spec, layouts: tuple[Any, ...]) -> dict[str, ArrayInfo]:
    """Each layout is None, `SCALAR`, or a tensor's shape, dtype and strides."""

    def describe(shape: torch.Size, dtype: torch.dtype, strides: tuple[int, ...]) -> ArrayInfo:
        return ArrayInfo(tuple(shape), name_of(dtype), tuple(s * dtype.itemsize for s in strides))

    return {
        name: ArrayInfo((), SCALAR) if layout == SCALAR else describe(*layout)
        for name, layout in named(spec, layouts).items()
    }


def allocator(array: ArrayInfo, device: torch.device = _CPU) -> Callable[[], tuple[Tensor, int]]:
    shape, dtype, item = array.shape, getattr(torch, array.dtype), ITEM_SIZES[array.dtype]
    strides, size = tuple(s // item for s in array.strides), math.prod(shape) * item
    # NumPy asks for huge pages. With torch's small ones, faults take most of the time.
    through_numpy = device == _CPU and size >= _HUGE_PAGE_THRESHOLD

    def allocate() -> tuple[Tensor, int]:
        if through_numpy:
            memory = torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()
            fresh = torch.empty(0, dtype=dtype, device=device).set_(memory, 0, shape, strides)
        else:
            fresh = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return fresh, fresh.data_ptr()

    return allocate
