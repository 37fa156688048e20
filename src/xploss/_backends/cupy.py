"""CuPy arrays: fused CUDA kernels, or else plain code. The only module that imports CuPy."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import array_api_compat.cupy as xp
import cupy
import numpy as np

from xploss._backends.formulas import Library, plan_for, run_formulas
from xploss._backends.fused import SWITCHED_OFF, Unfused, describe
from xploss._backends.host import as_numpy
from xploss._backends.labelled import paired
from xploss._graph.nodes import NotFusableError
from xploss._kernels import switch
from xploss._kernels.cuda.emit import OPTIONS
from xploss._kernels.cuda.launch import CompiledCall, Gpu, Kernel
from xploss._kernels.cuda.parameters import is_constant, resident
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec, named
from xploss._plan.stage import ITEM_SIZES, SCALAR, ArrayInfo
from xploss.typing import Array

_LIBRARY = Library(xp, np.dtype, str, "float64", sums_in_memory_order=True)


def run(loss: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    # CuPy allocates and launches on the current device, which need not be the array's.
    with operands[0].device:
        operands, call, words = _prepare(loss._spec, request, operands)
        return call.run(words) or run_formulas(loss._spec, request, operands, _LIBRARY)


def explain(loss: Any, request: Request, operands: Operands) -> str:
    with operands[0].device:
        operands, call, _ = _prepare(loss._spec, request, operands)
    plan_for(loss._spec, request, operands, _LIBRARY)
    return describe(call, "CuPy")


def to_numpy(x: Array, label: str) -> np.ndarray:
    return as_numpy(x.get(), label)


def check_same_gpu(spec: Spec, index: int, device: int, first_device: int) -> None:
    """Raises unless the operand at `index` is on the prediction's GPU."""
    if device != first_device:
        first, name = spec.operand_names[0], spec.operand_names[index]
        raise ValueError(
            f"{spec.name}: {first} is on GPU {first_device} but {name} is on GPU {device}. "
            "They must be on one; move one of them."
        )


def compile_for_cuda(
    spec: Spec,
    request: Request,
    given: Mapping[str, ArrayInfo],
    default_float: str,
    allocator: Callable[[ArrayInfo], Callable[[], tuple[Any, int]]],
    device: int,
) -> Any:
    """A `CompiledCall` for a device, or `Unfused`."""
    # To raise for a bad value, the host would have to wait. The kernel gives NaN instead.
    plan = spec.plan(request, given, default_float, flag_faults=False)
    try:
        return CompiledCall(plan, spec.operand_names, given, Gpu(allocator, partial(_load, device)))
    except NotFusableError as error:
        return Unfused(str(error))


def launching_on(device: int, stream: Any) -> tuple[Any, Any]:
    """The two contexts, in order, in which kernels go to another library's stream."""
    return cupy.cuda.Device(device), cupy.cuda.Stream.from_external(stream)


@lru_cache(maxsize=4096)
def _load(device: int, source: str, names: tuple[str, ...]) -> list[Kernel]:
    # Given source, RawKernel always adds -ftz=true, and log(1e-40) would be −∞.
    with cupy.cuda.Device(device):
        binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, OPTIONS)
        module = cupy.cuda.Module()
        module.load(binary + b"\0")  # CuPy takes a binary's last byte for the end of a string
        return [module.get_function(name) for name in names]


def _prepare(spec: Spec, request: Request, operands: Operands) -> tuple[Operands, Any, list[Any]]:
    """The operands on the current device, their compiled call, and its arguments."""
    device = operands[0].data.device_id
    arrays, layouts, words = [], [], []
    x: Any
    for index, x in enumerate(paired(spec, operands)):
        if x is None or type(x) is float:
            layouts.append(x if x is None else ((), SCALAR, ()))
            words.append(x)
        else:
            if not isinstance(x, cupy.ndarray):
                x = _upload(spec, index, x, device)
            check_same_gpu(spec, index, x.data.device_id, device)
            layouts.append((x.shape, x.dtype, x.strides))
            words.append(x.data.ptr)
        arrays.append(x)
    call = _compile(spec, request, device, *layouts) if switch.enabled else SWITCHED_OFF
    return tuple(arrays), call, words


def _upload(spec: Any, index: int, x: Any, device: int) -> Array:
    name = spec.operand_names[index]
    if name in spec.parameters and is_constant(x):
        return resident(x, ("cupy", device), partial(cupy.asarray, blocking=True))
    array = as_numpy(x, f"{spec.name}: {name}")
    return cupy.asarray(array if array.dtype.name in ITEM_SIZES else array.astype(np.float64))


@lru_cache(maxsize=2048)
def _compile(spec: Spec, request: Request, device: int, *layouts: Any) -> Any:
    given = {
        name: ArrayInfo(shape, str(dtype), strides)
        for name, (shape, dtype, strides) in named(spec, layouts).items()
    }
    return compile_for_cuda(spec, request, given, "float64", _allocator, device)


def _allocator(array: ArrayInfo) -> Callable[[], tuple[Array, int]]:
    shape, dtype, strides = array.shape, np.dtype(array.dtype), array.strides
    size = math.prod(shape) * dtype.itemsize

    def allocate() -> tuple[Array, int]:
        memory = cupy.cuda.alloc(size)
        return cupy.ndarray(shape, dtype, memory, strides), memory.ptr

    return allocate
