"""CUDA tensors as memory for the kernels, which go to torch's current stream on their GPU."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xploss._backends.fused import Allocate, Call, Memory
from xploss._backends.gpu import check_same_gpu, resident, tried
from xploss._backends.host import is_constant
from xploss._backends.torch.memory import TensorMemory, holds_data
from xploss._internals import torch as internals
from xploss._kernels.cuda.executable import Kernel, executable_on
from xploss._kernels.executable import Argument, Unfused
from xploss._plan import ITEM_SIZES, SCALAR, ArrayInfo, Operands, Request, Spec

_ROCM = Unfused("there are no kernels for ROCm")


def memory_on(pred: Tensor) -> Memory | Unfused:
    """The memory of the GPU that a tensor is on."""
    if torch.version.hip:
        return _ROCM
    return _memory_on(pred.device, pred.get_device(), torch.get_default_dtype())


class _CudaMemory(TensorMemory):
    def __init__(self, place: torch.device, gpu: int, default_float: torch.dtype) -> None:
        super().__init__(default_float)
        self.device = executable_on(gpu, _load)
        self._place, self._gpu = place, gpu

    def prepare(
        self, spec: Spec, request: Request, operands: Operands
    ) -> tuple[Call | Unfused, list[Argument]]:
        call, arguments = super().prepare(spec, request, operands)
        if isinstance(call, Unfused):
            pairs = zip(spec.operand_names, operands, strict=False)
            check_same_gpu(
                spec, {k: x.get_device() for k, x in pairs if getattr(x, "is_cuda", False)}
            )
        return call, arguments

    def locate(self, x: Tensor) -> tuple[Hashable, Argument] | None:
        if not holds_data(x) or x.is_neg():
            return None
        if x.is_cuda and x.get_device() == self._gpu:
            return (x.shape, x.dtype, x.stride()), x.data_ptr()
        if x.is_cpu and x.ndim == 0 and x.is_floating_point():  # torch lets these mix too
            return SCALAR, x.item()
        return None

    def allocator(self, array: ArrayInfo) -> Allocate:
        shape, dtype, item = array.shape, getattr(torch, array.dtype), ITEM_SIZES[array.dtype]
        strides, place = tuple([stride // item for stride in array.strides]), self._place

        def allocate() -> tuple[Tensor, int]:
            fresh = torch.empty_strided(shape, strides, dtype=dtype, device=place)
            return fresh, fresh.data_ptr()

        return allocate

    def context(self) -> Any:
        return internals.raw_stream(self._gpu)


@cache
def _memory_on(place: torch.device, gpu: int, default_float: torch.dtype) -> Memory | Unfused:
    def upload(x: np.ndarray) -> tuple[Tensor, int]:
        return (copy := torch.tensor(x, device=place)), copy.data_ptr()

    memory = _CudaMemory(place, gpu, default_float)
    return tried(memory, nullcontext(), upload, lambda x: x.numpy(force=True))


def _load(source: str, names: Sequence[str], gpu: int) -> list[Kernel]:
    # The import is here so that, if it fails, the call falls back to the formulas.
    import xploss._kernels.cuda.driver as driver

    return driver.load(source, names, gpu)


def with_resident_parameters(spec: Spec, operands: Operands) -> Operands:
    """The operands, with the loss's NumPy parameters as their lasting copies on the GPU."""
    device = operands[0].device

    def upload(x: Any) -> Tensor:
        with torch.inference_mode(False):  # a later call may be differentiated
            return torch.tensor(x, device=device)

    return tuple(
        resident(x, device, upload) if is_constant(x) and name in spec.parameters else x
        for name, x in zip(spec.operand_names, operands, strict=True)
    )
