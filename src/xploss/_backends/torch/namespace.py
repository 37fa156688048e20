"""The array API namespaces for tensors: array-api-compat's, with some functions replaced."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor

from xploss._backends.torch.memory import holds_data, is_traced
from xploss._graph.nodes import FormulaError
from xploss._graph.symbolic import READS_A_TRAINED_TENSOR

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}

WITHOUT_FLOAT64 = {"mps"}
"""The types of device on which making a float64 tensor raises."""


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def on_device(x: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor moved to a device, and rounded first if that device has no float64."""
    x = x.to(widest_float(device)) if x.dtype == torch.float64 else x
    if not x.ndim and x.is_floating_point() and device.type != "cpu":
        # A kernel takes one number by value. A copy would make the host wait, and a CUDA graph
        # could not capture it.
        return torch.zeros((), dtype=x.dtype, device=device) + x
    return x.to(device, non_blocking=device.type == "cuda")


def _sign(x: Tensor, **out: Tensor) -> Tensor:
    """`sign`. array-api-compat's version assigns through a mask, which `vmap` cannot do."""
    return torch.where(x.isnan(), x, torch.sign(x), **out)


def _where(condition: Tensor, x: Any, y: Any, **out: Tensor) -> Tensor:
    """`where`. Given two Python floats, torch's version would round them to float32."""
    if float in (type(x), type(y)) and not (isinstance(x, Tensor) or isinstance(y, Tensor)):
        x = torch.full_like(condition, x, dtype=widest_float(condition.device))
    return torch.where(condition, x, y, **out)


def _blend(condition: Tensor, x: Any, y: Any, out: Tensor | None = None) -> Tensor:
    """`where`, by bit operations if it has an `out`.

    On the CPU, torch's version branches for each element, which is slow if the condition is
    erratic.
    """
    if out is None:
        return _where(condition, x, y)
    if out.dtype not in _BITS or not condition.shape == x.shape == y.shape:
        return _where(condition, x, y, out=out)
    bits = _BITS[out.dtype]
    change = torch.bitwise_xor(x.view(bits), y.view(bits)).mul_(condition)
    torch.bitwise_xor(change, y.view(bits), out=out.view(bits))
    return out


def _any(x: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """`any`, as the maximum of the bytes. On the CPU, torch's own takes twenty times as long."""
    if not x.numel():
        return array_api_compat.torch.any(x, axis=axis, keepdims=keepdims)
    return x.view(torch.uint8).amax(() if axis is None else axis, keepdims).view(torch.bool)


def _below_peak(x: Tensor, peak: Tensor, out: Tensor | None = None) -> Tensor:
    """`x - peak`, where a peak of +∞ is 0 below itself.

    A difference is NaN only if the peak is not finite. It stays NaN unless the peak is +∞.
    """
    invalid = peak.clamp(max=0) * 0
    return torch.sub(x, peak, out=out).nan_to_num_(0, torch.inf, -torch.inf).add_(invalid)


def _without_trained_tensors(
    program: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]], inputs: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """The results of a program that could not be traced.

    It raises if the program read a tensor that needs a gradient and is not among its operands.
    """
    with torch.enable_grad():
        results = program({name: x.detach() for name, x in inputs.items()})
    if any(x.requires_grad for x in results.values()):
        raise FormulaError(f"The loss's formula {READS_A_TRAINED_TENSOR}")
    return results


xp = SimpleNamespace(**vars(array_api_compat.torch))
# With `take_along_dim`, torch.compile would compile anew for every batch size.
xp.take_along_axis = lambda x, indices, *, axis=-1: torch.gather(x, axis, indices)
xp.scatter = lambda shape, index, x, fill: x.new_full(shape, fill).scatter(-1, index, x)
# `torch.jit.trace` cannot record a fill value that is a bool.
xp.full_like = lambda x, fill, **options: torch.full_like(x, fill * 1, **options)
xp.sign = _sign
xp.where = _where
xp.is_readable = lambda x: x.is_cpu and not is_traced() and holds_data(x)

eager_xp = SimpleNamespace(**vars(xp))
"""For code that nothing traces or differentiates."""
eager_xp.any = _any
eager_xp.where = _blend
eager_xp.scatter = lambda shape, index, x, fill: x.new_full(shape, fill).scatter_(-1, index, x)
eager_xp.takes_out = True
eager_xp.without_trained_tensors = _without_trained_tensors
eager_xp.natives = {
    "relu": lambda x, **out: torch.clamp_min(x, 0, **out),
    "_below_peak": _below_peak,
    "magnitude": torch.abs,
    "clamp": lambda x, limit, **out: torch.clamp(x, -limit, limit, **out),
    "sigmoid": torch.sigmoid,
    "sigmoid_complement": lambda x, **out: torch.neg(x, **out).sigmoid_(),
}
