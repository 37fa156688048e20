"""Tensors as memory for the kernels, and torch's own threads to run them on the CPU."""

import ctypes
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from xploss._backends.fused import Allocate, Memory
from xploss._kernels.cpu import runtime
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.cpu.ir import Function, Words
from xploss._kernels.cpu.jit import Code
from xploss._kernels.cpu.threads import Threads
from xploss._kernels.executable import Executable, Word
from xploss._locking import once
from xploss._plan.stage import ITEM_SIZES, ArrayInfo

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_has_storage = torch._C._has_storage
# What Inductor's own code allocates with. It takes a third of the time of `torch.empty_strided`.
empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


@cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def holds_data(x: Tensor) -> bool:
    """Whether a tensor is numbers in memory, and not a wrapper or a placeholder."""
    return type(x) in PLAIN_TYPES and _has_storage(x) and not (x.is_meta or x._is_zerotensor())


class TensorMemory(Memory):
    """On the CPU. A layout is a tensor's shape, dtype and strides."""

    device: type[Executable] = CpuExecutable

    def __init__(self, default_float: torch.dtype) -> None:
        self.default_float = name_of(default_float)

    def locate(self, x: Tensor) -> tuple[Hashable, Word] | None:
        if type(x) not in PLAIN_TYPES or not x.is_cpu or x.is_neg():
            return None
        try:
            layout, address = (x.shape, x.dtype, x.stride()), x.data_ptr()
        except RuntimeError:  # it is sparse, nested or a wrapper
            return None
        return (layout, address) if address or not x.numel() else None  # a symbolic zero has none

    def describe(self, layout: Any) -> ArrayInfo:
        shape, dtype, strides = layout
        return ArrayInfo(tuple(shape), name_of(dtype), tuple(map(dtype.itemsize.__mul__, strides)))

    def allocator(self, array: ArrayInfo) -> Allocate:
        shape, dtype, item = array.shape, getattr(torch, array.dtype), ITEM_SIZES[array.dtype]
        strides = tuple(map(item.__rfloordiv__, array.strides))

        def allocate() -> tuple[Tensor, int]:
            fresh = empty(shape, strides, dtype)
            return fresh, fresh.data_ptr()

        return allocate

    def context(self) -> Threads:
        return _torch_threads


cpu_memory = cache(TensorMemory)


def _torch_threads(wanted: int) -> tuple[int, int, int]:
    """After any operation torch's threads spin for a while, and would starve threads of ours."""
    return _recruit()["recruit"], 0, min(wanted, torch.get_num_threads())


@once
def _recruit() -> Code:
    # It is part of torch's stable C interface.
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for

    part = Function("part", ["begin", "end", "shared"])
    begin, _, shared = part.arguments
    job, threads = Words(shared)[0], Words(shared)[1]
    part.invoke(runtime.code()["work"], job, begin, threads)

    f = Function("recruit", ["context", "job", "threads"])
    _, job, threads = f.arguments
    address = ctypes.cast(parallel_for, ctypes.c_void_p).value or 0
    f.invoke(address, 0, threads, 1, f.address_of("part", 3), f.words([job, threads]).base)
    return Code([part.finish(), f.finish()])
