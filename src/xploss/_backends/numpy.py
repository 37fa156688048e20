"""NumPy arrays, and whatever converts to one: fused CPU kernels, or else plain code."""

import ctypes
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from xploss._backends.formulas import Library, run_formulas
from xploss._backends.fused import SWITCHED_OFF, Unfused, compile_for_cpu, describe
from xploss._backends.host import as_numpy
from xploss._kernels import switch
from xploss._kernels.cpu.threads import openmp_limit
from xploss._plan.request import Operands, Request
from xploss._plan.spec import Spec, named
from xploss._plan.stage import SCALAR, ArrayInfo
from xploss.typing import Array

to_numpy = as_numpy

_READY_DTYPES = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefd")

# The data pointer follows the object header in NumPy's C ABI. Reading it there is ten times as fast
# as `array.ctypes.data`, which would be the largest cost of a small call.
_DATA_OFFSET = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def run(loss: Any, request: Request, operands: Operands) -> tuple[Array, ...]:
    operands, call, words = _prepare(loss._spec, request, operands)
    # A kernel that met a bad value returns None too, and plain code then says which it was.
    return call.run(words) or _run_plain(loss._spec, request, operands)


def run_reusing(
    loss: Any, request: Request, operands: Operands, out: Mapping[str, Any]
) -> tuple[Array, ...]:
    """As `run`, but a kernel writes into each array of `out` that is as good as a fresh one."""
    operands, call, words = _prepare(loss._spec, request, operands)
    if isinstance(call, Unfused):
        return _run_plain(loss._spec, request, operands)
    arrays = [x for x in (*operands, *out.values()) if isinstance(x, np.ndarray)]
    reused = {
        name: (x, _pointer_at(id(x) + _DATA_OFFSET).value)
        for name, x in out.items()
        if type(x) is np.ndarray
        and x.flags.writeable
        and (x.shape, x.dtype, x.strides) == call.results[name]
        and sum(np.may_share_memory(x, other) for other in arrays) == 1
    }
    return call.run(words, reused) or _run_plain(loss._spec, request, operands)


def explain(loss: Any, request: Request, operands: Operands) -> str:
    return describe(_prepare(loss._spec, request, operands)[1], "NumPy")


def _prepare(
    spec: Spec, request: Request, operands: Operands, converted: bool = False
) -> tuple[Operands, Any, list[Any]]:
    """The operands as arrays, their compiled call, and its arguments."""
    layouts: list[Any] = []
    words: list[Any] = []
    for x in operands:
        if x is None:
            layouts.append(None)
            words.append(None)
        elif type(x) is float:
            layouts.append(((), SCALAR, ()))
            words.append(x)
        elif type(x) is np.ndarray and (converted or x.dtype in _READY_DTYPES):
            layouts.append((x.shape, x.dtype, x.strides))
            words.append(_pointer_at(id(x) + _DATA_OFFSET).value)
        else:
            return _prepare(spec, request, _convert(spec, operands), converted=True)
    return operands, _compile(spec, request, *layouts) if switch.enabled else SWITCHED_OFF, words


def _convert(spec: Spec, operands: Operands) -> Operands:
    return tuple(
        x if x is None or type(x) is float else as_numpy(x, f"{spec.name}: {name}")
        for name, x in zip(spec.operand_names, operands, strict=True)
    )


@lru_cache(maxsize=2048)
def _compile(spec: Spec, request: Request, *layouts: Any) -> Any:
    given = {
        name: ArrayInfo(shape, str(dtype), strides)
        for name, (shape, dtype, strides) in named(spec, layouts).items()
    }
    return compile_for_cpu(spec, request, given, "float64", allocator, _scalar_type, openmp_limit)


def allocator(array: ArrayInfo) -> Callable[[], tuple[np.ndarray, int]]:
    shape, dtype, strides = array.shape, np.dtype(array.dtype), array.strides

    def allocate() -> tuple[np.ndarray, int]:
        fresh: np.ndarray = np.ndarray(shape, dtype, None, 0, strides)
        return fresh, _pointer_at(id(fresh) + _DATA_OFFSET).value

    return allocate


def _scalar_type(dtype: str) -> Callable[[float], Any]:
    return np.dtype(dtype).type


def _run_plain(spec: Spec, request: Request, operands: Operands) -> tuple[Array, ...]:
    library = Library(np, np.dtype, str, "float64", concrete=True, sums_in_memory_order=True)
    with np.errstate(all="ignore"):  # from the unused branch of a `where`, or a masked unit
        return run_formulas(spec, request, operands, library)
