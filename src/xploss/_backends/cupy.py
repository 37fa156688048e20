"""CuPy arrays: fused CUDA kernels, or else plain code. The only module that imports CuPy."""

import math
from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any

import array_api_compat.cupy as xp
import cupy
import numpy as np

from xploss._backends.fused import Allocate, Call, Memory, describe
from xploss._backends.gpu import check_same_gpu, resident, tried
from xploss._backends.host import as_numpy, is_constant
from xploss._backends.labelled import paired
from xploss._backends.library import Library
from xploss._kernels.cuda.emit import OPTIONS
from xploss._kernels.cuda.executable import Kernel, executable_on
from xploss._kernels.executable import Argument, Unfused
from xploss._plan import ITEM_SIZES, ArrayInfo, Definition, Operands, Request, Spec
from xploss.typing import Array

_LIBRARY = Library(
    xp, on_gpu=True, in_place=True, fused=lambda spec, *call: run(spec.template, *call)
)


def run(loss: Definition, request: Request, operands: Operands) -> tuple[Array, ...]:
    # CuPy allocates and launches on the current device, which need not be the array's.
    with operands[0].device:
        operands, call, arguments = _prepare(loss._spec, request, operands)
        results = call.run(arguments) if isinstance(call, Call) else None
        return results or loss._spec.run(_LIBRARY, request, operands)


def explain(loss: Definition, request: Request, operands: Operands) -> str:
    with operands[0].device:
        operands, call, _ = _prepare(loss._spec, request, operands)
    _LIBRARY.plan(loss._spec, request, operands)
    return describe(call, "CuPy")


def to_numpy(x: Array, label: str) -> np.ndarray:
    return as_numpy(x.get(), label)


class _CupyMemory(Memory):
    """CuPy's arrays on one GPU, which must be the current one."""

    default_float = "float64"

    def __init__(self, gpu: int) -> None:
        self.device = executable_on(gpu, _load)
        self._gpu = gpu

    def locate(self, x: Array) -> tuple[Hashable, Argument] | None:
        if not isinstance(x, cupy.ndarray) or x.data.device_id != self._gpu:
            return None
        return (x.shape, x.dtype, x.strides), x.data.ptr

    def describe(self, layout: Any) -> ArrayInfo:
        return ArrayInfo(layout[0], layout[1].name, layout[2])

    def allocator(self, array: ArrayInfo) -> Allocate:
        shape, dtype, strides = array.shape, np.dtype(array.dtype), array.strides
        size = math.prod(shape) * dtype.itemsize

        def allocate() -> tuple[Array, int]:
            memory = cupy.cuda.alloc(size)
            return cupy.ndarray(shape, dtype, memory, strides), memory.ptr

        return allocate

    def context(self) -> int:
        return 0  # CuPy launches on its current stream by itself


@cache
def _memory_on(gpu: int) -> Memory | Unfused:
    def upload(x: np.ndarray) -> tuple[Array, int]:
        return (copy := cupy.asarray(x)), copy.data.ptr

    return tried(_CupyMemory(gpu), cupy.cuda.Device(gpu), upload, lambda x: x.get())


def _load(source: str, names: Sequence[str], gpu: int) -> list[Kernel]:
    # Given source, RawKernel always adds -ftz=true, and log(1e-40) would be −∞.
    binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, OPTIONS)
    module = cupy.cuda.Module()
    module.load(binary + b"\0")  # CuPy takes a binary's last byte for the end of a string
    return [partial(_launch, module.get_function(name)) for name in names]


def _launch(function: Any, blocks: int, threads: int, arguments: bytes, stream: int) -> None:
    # CuPy passes a NumPy array of one element by value.
    function((blocks,), (threads,), (np.frombuffer(arguments, f"V{len(arguments)}"),))


def _prepare(
    spec: Spec, request: Request, operands: Operands
) -> tuple[Operands, Call | Unfused, list[Argument]]:
    """The operands on the current device, their compiled call, and its arguments."""
    gpu = operands[0].data.device_id
    memory = _memory_on(gpu)

    def prepare(operands: Operands) -> tuple[Call | Unfused, list[Argument]]:
        if isinstance(memory, Unfused):
            return memory, []
        return memory.prepare(spec, request, operands)

    call, arguments = prepare(operands)
    if isinstance(call, Unfused):
        operands = tuple(
            map(partial(_on_gpu, spec, gpu), spec.operand_names, paired(spec, operands))
        )
        arrays = {k: x for k, x in spec.named(operands).items() if isinstance(x, cupy.ndarray)}
        check_same_gpu(spec, {name: x.data.device_id for name, x in arrays.items()})
        call, arguments = prepare(operands)
    return operands, call, arguments


def _on_gpu(spec: Spec, gpu: int, name: str, x: Any) -> Any:
    if x is None or type(x) is float or isinstance(x, cupy.ndarray):
        return x
    if name in spec.parameters and is_constant(x):
        return resident(x, (cupy, gpu), partial(cupy.asarray, blocking=True))
    array = as_numpy(x, f"{spec.name}: {name}")
    return cupy.asarray(array if array.dtype.name in ITEM_SIZES else array.astype(np.float64))
