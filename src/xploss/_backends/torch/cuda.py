"""Eager CUDA tensors: CuPy launches the kernels, on torch's memory and torch's stream."""

from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xploss._backends.fused import Unfused
from xploss._backends.torch.execution import allocator, describe_layouts, holds_data, name_of
from xploss._kernels.cuda.parameters import is_constant, resident
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec
from xploss._plan.stage import SCALAR

_NOT_PLAIN = Unfused("a tensor is not plain memory on the GPU")


class _OnTorchStream(NamedTuple):
    """A compiled call that runs on whichever stream is current in torch."""

    call: Any
    device: int

    def run(self, words: list[Any]) -> tuple[Tensor, ...]:
        from xploss._backends.cupy import launching_on

        device, stream = launching_on(self.device, torch.cuda.current_stream(self.device))
        with device, stream:
            return self.call.run(words)

    def __str__(self) -> str:
        return str(self.call)


def prepare(spec: Spec, request: Request, operands: Operands) -> tuple[Any, list[Any]]:
    """The compiled call for these operands, and its arguments."""
    if obstacle := _obstacle():
        return obstacle, []
    from xploss._backends.cupy import check_same_gpu

    pred: Any = operands[0]
    layouts: list[Any] = []
    words: list[Any] = []
    x: Any
    for index, x in enumerate(operands):
        if x is None or type(x) is float:
            layouts.append(x if x is None else SCALAR)
            words.append(x)
        elif not holds_data(x) or x.is_neg():
            return _NOT_PLAIN, []
        elif x.is_cuda:
            check_same_gpu(spec, index, x.get_device(), pred.get_device())
            layouts.append((x.shape, x.dtype, x.stride()))
            words.append(x.data_ptr())
        elif x.is_cpu and x.ndim == 0 and x.is_floating_point():  # torch lets these mix too
            layouts.append(SCALAR)
            words.append(x.item())
        else:
            return _NOT_PLAIN, []
    default_float = torch.get_default_dtype()
    return _compile(spec, request, default_float, pred.device, pred.get_device(), *layouts), words


def with_resident_parameters(spec: Any, operands: Operands) -> Operands:
    """The operands, with the loss's NumPy parameters as their lasting copies on the GPU."""
    device = operands[0].device

    def upload(x: Any) -> Tensor:
        with torch.inference_mode(False):  # a later call may be differentiated
            return torch.tensor(x, device=device)

    return tuple(
        resident(x, device, upload) if is_constant(x) and name in spec.parameters else x
        for name, x in zip(spec.operand_names, operands, strict=True)
    )


@cache
def _obstacle() -> Unfused | None:
    if torch.version.hip:
        return Unfused("there are no kernels for ROCm")
    try:
        import xploss._backends.cupy  # noqa: F401
    except ImportError:
        return Unfused("the CUDA kernels need CuPy, which cannot be imported")
    return None


@lru_cache(maxsize=2048)
def _compile(
    spec: Spec,
    request: Request,
    default_float: torch.dtype,
    device: torch.device,
    device_index: int,
    *layouts: Any,
) -> Any:
    from xploss._backends.cupy import compile_for_cuda

    given, allocate = describe_layouts(spec, layouts), partial(allocator, device=device)
    call = compile_for_cuda(spec, request, given, name_of(default_float), allocate, device_index)
    return call if isinstance(call, Unfused) else _OnTorchStream(call, device_index)
