"""NumPy arrays, and whatever converts to one: fused CPU kernels, or else plain code."""

import ctypes
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from xploss._backends.fused import Allocate, Call, Memory, describe
from xploss._backends.host import as_numpy
from xploss._backends.labelled import converted
from xploss._backends.library import Library
from xploss._kernels.executable import Argument, Executable, Unfused
from xploss._locking import load
from xploss._plan import TOTAL_WEIGHT, VALUE, ArrayInfo, Definition, Operands, Request, Spec
from xploss.typing import Array

to_numpy = as_numpy

# The data pointer follows the object header in NumPy's C ABI. Reading it there is ten times as fast
# as `array.ctypes.data`, which would be the largest cost of a small call.
_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


class NumpyMemory(Memory):
    default_float = "float64"
    _ready_dtypes = {np.dtype(code) for code in "?bBhHiIlLqQefd"}  # noqa: RUF012
    """The dtypes that `as_numpy` leaves as they are."""

    @property
    def device(self) -> type[Executable]:  # type: ignore[override]
        return load("xploss._kernels.cpu.executable").CpuExecutable

    def locate(self, x: Array) -> tuple[Hashable, Argument] | None:
        if type(x) is not np.ndarray or x.dtype not in self._ready_dtypes:
            return None
        return (x.shape, x.dtype, x.strides), _pointer_at(id(x) + _DATA_OFFSET).value

    def describe(self, layout: Any) -> ArrayInfo:
        return ArrayInfo(layout[0], layout[1].name, layout[2])

    def allocator(self, array: ArrayInfo) -> Allocate:
        shape, dtype, strides = array.shape, np.dtype(array.dtype), array.strides

        def allocate() -> tuple[np.ndarray, int]:
            fresh: np.ndarray = np.ndarray(shape, dtype, None, 0, strides)
            return fresh, _pointer_at(id(fresh) + _DATA_OFFSET).value

        return allocate

    def context(self) -> Any:
        return load("xploss._kernels.cpu.threads").own_threads


class _OnOneThread(NumpyMemory):
    def context(self) -> Any:
        return lambda wanted: load("xploss._kernels.cpu.threads").ALONE


_MEMORY = NumpyMemory()
ON_ONE_THREAD = _OnOneThread()
"""For a caller whose own threads occupy the cores."""


def run(
    loss: Definition,
    request: Request,
    operands: Operands,
    out: Mapping[str, Any] | None = None,
    memory: Memory = _MEMORY,
) -> tuple[Array, ...]:
    """The requested outputs.

    A kernel writes straight into each array of `out` that is writable, has the layout of its
    result, and shares no memory with an operand or another array of `out`.
    """
    call, arguments = memory.prepare(loss._spec, request, operands)
    if type(call) is not Call:
        operands = _convert(loss._spec, operands)
        call, arguments = memory.prepare(loss._spec, request, operands)
        if isinstance(call, Unfused):
            return run_plain(loss._spec, request, operands)
    results = call.run(arguments, _reusable(call, request, operands, out) if out else None)
    if results is None:  # the kernel met a bad value, and plain code says which it was
        return run_plain(loss._spec, request, operands)
    if request[0] in (VALUE, TOTAL_WEIGHT) and not results[0].ndim:
        return results[0][()], *results[1:]
    return results


def explain(loss: Definition, request: Request, operands: Operands) -> str:
    call, _ = _MEMORY.prepare(loss._spec, request, _convert(loss._spec, operands))
    return describe(call, "NumPy")


def _reusable(
    call: Call, request: Request, operands: Operands, out: Mapping[str, Any]
) -> dict[int, Allocate]:
    arrays = [x for x in (*operands, *out.values()) if isinstance(x, np.ndarray)]
    return {
        index: lambda x=x: (x, _pointer_at(id(x) + _DATA_OFFSET).value)  # type: ignore[misc]
        for index, x in enumerate(map(out.get, request))
        if type(x) in (np.ndarray, np.memmap)
        and x is not None
        and x.flags.writeable
        and (x.shape, x.dtype, x.strides) == call.executable.outputs[index]
        and sum(np.may_share_memory(x, other) for other in arrays) == 1
    }


def _convert(spec: Spec, operands: Operands) -> Operands:
    arrays = converted(spec, operands, as_numpy)
    _MEMORY._ready_dtypes.update(x.dtype for x in arrays if isinstance(x, np.ndarray))
    return arrays


_LIBRARY = Library(
    concrete=True, in_place=True, fused=lambda spec, *call: run(spec.template, *call)
)


def run_plain(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    """The outputs by array code, which names any value that is outside its domain."""
    with np.errstate(all="ignore"):  # from the unused branch of a `where`, or a masked unit
        return spec.run(_LIBRARY, request, operands)
