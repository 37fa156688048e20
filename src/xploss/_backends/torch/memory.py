"""Whether tensors can be memory for the kernels, and torch's own threads to run them on the CPU."""

import ctypes
import sys
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from xploss._backends.fused import Allocate, Memory
from xploss._backends.library import dtype_name
from xploss._graph.nodes import NotFusableError
from xploss._internals.torch import (
    EXTENSION_PATH,
    dispatch_modes,
    empty_on_cpu,
    in_forward_mode,
    transforms_active,
)
from xploss._kernels.cpu import runtime
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.cpu.ir import Function, Words
from xploss._kernels.cpu.jit import Code
from xploss._kernels.cpu.threads import ALONE, Threads
from xploss._kernels.executable import Argument, Executable
from xploss._kernels.switch import giving_way
from xploss._locking import once
from xploss._plan.stage import ITEM_SIZES, ArrayInfo

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# `torch.jit` is deprecated, and once it is gone nothing can be tracing with it.
is_jit_tracing = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)


def holds_data(x: Tensor) -> bool:
    """Whether a tensor is numbers in memory, and not a wrapper or a placeholder."""
    try:
        return type(x) in PLAIN_TYPES and not x.is_meta and bool(x.data_ptr() or not x.numel())
    except RuntimeError:  # it is sparse, or a wrapper of `torch.func`
        return False


def is_traced() -> bool:
    """Whether anything but plain autograd watches the operations, and would miss a kernel's."""
    return transforms_active() or is_intercepted()


def is_intercepted() -> bool:
    """Whether forward mode, a dispatch mode or `torch.jit.trace` watches the operations."""
    return in_forward_mode() or dispatch_modes() > 0 or is_jit_tracing()


class TensorMemory(Memory):
    """Tensors on the CPU. A layout is a tensor's shape, dtype and strides."""

    device: type[Executable] = CpuExecutable

    def __init__(self, default_float: torch.dtype) -> None:
        self.default_float = dtype_name(default_float)

    def locate(self, x: Tensor) -> tuple[Hashable, Argument] | None:
        if type(x) not in PLAIN_TYPES or not x.is_cpu or x.is_neg():
            return None
        try:
            layout, address = (x.shape, x.dtype, x.stride()), x.data_ptr()
        except RuntimeError:  # it is sparse, nested or a wrapper
            return None
        return (layout, address) if address or not x.numel() else None  # a symbolic zero has none

    def describe(self, layout: Any) -> ArrayInfo:
        shape, dtype, strides = layout
        return ArrayInfo(
            tuple(shape), dtype_name(dtype), tuple(map(dtype.itemsize.__mul__, strides))
        )

    def allocator(self, array: ArrayInfo) -> Allocate:
        shape, dtype, item = array.shape, getattr(torch, array.dtype), ITEM_SIZES[array.dtype]
        strides = tuple(map(item.__rfloordiv__, array.strides))

        def allocate() -> tuple[Tensor, int]:
            fresh = empty_on_cpu(shape, strides, dtype)
            return fresh, fresh.data_ptr()

        return allocate

    def context(self) -> Threads:
        return _torch_threads


cpu_memory = cache(TensorMemory)


def _torch_threads(wanted: int) -> tuple[int, int, int]:
    """The `Threads` that run a kernel on torch's own thread pool.

    After any operation torch's threads spin for a while, and would starve threads of ours.
    """
    start_helpers = _start_helpers()
    return (start_helpers, 0, min(wanted, torch.get_num_threads())) if start_helpers else ALONE


@once
def _start_helpers() -> int | None:
    """The address of the runtime's `start_helpers` for torch's threads, if they can be had."""
    try:
        with giving_way("CPU kernels", "cannot use torch's threads"):
            return _compile_start_helpers()["start_helpers"]
    except NotFusableError:
        return None


def _compile_start_helpers() -> Code:
    # The function is part of torch's stable C interface. Windows looks for it only in the library
    # that is named, and other systems also in those which that library needs.
    library = "torch_cpu.dll" if sys.platform == "win32" else EXTENSION_PATH
    parallel_for = ctypes.CDLL(library).torch_parallel_for

    part = Function("part", ["begin", "end", "shared"])
    begin, _, shared = part.arguments
    job, threads = Words(shared)[0], Words(shared)[1]
    part.invoke(runtime.code()["work"], job, begin, threads)

    f = Function("start_helpers", ["context", "job", "threads"])
    _, job, threads = f.arguments
    address = ctypes.cast(parallel_for, ctypes.c_void_p).value or 0
    f.invoke(address, 0, threads, 1, f.address_of("part", 3), f.words([job, threads]).base)
    return Code([part.finish(), f.finish()])
