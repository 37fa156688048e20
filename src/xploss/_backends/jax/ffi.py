"""Lets XLA call a CPU executable through its foreign function interface, with no Python.

The structs are those of jaxlib's `xla/ffi/api/c_api.h`, as words of eight bytes.
"""

import ctypes
import hashlib
from collections.abc import Sequence

import jax
import numpy as np

from xploss._kernels.cpu import runtime
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.cpu.ir import Function, Value, Words
from xploss._kernels.cpu.jit import Code
from xploss._locking import lock, once
from xploss._plan.stage import ArrayInfo
from xploss.typing import Array

_LIST = ("struct_size", "extension", "count", "types", "buffers")
_FRAME = ("struct_size", "extension", "api", "context", "stage")
"""A `_LIST` of the arguments follows, and one of the results."""
_BUFFER = ("struct_size", "extension", "dtype", "data")
_EXTENSION = ("struct_size", "type", "next", "metadata")
_METADATA = ("struct_size", "version_size", "version_extension", "version", "traits")
_METADATA_QUERY, _VERSION = 1, 1 << 32  # major 0 and minor 1
_DESTROY_ERROR, _SCHEDULE, _COUNT_THREADS = 8, 17, 18
"""Where these functions are in `XLA_FFI_Api`."""

# XLA's threads flush subnormal numbers to 0, so each kernel runs in the environment of this one.
_environment = (ctypes.c_int64 * 16)()

_registered: dict[str, object] = {}
"""XLA never forgets a handler, so the kernels that it calls stay."""


def call(executable: CpuExecutable, arrays: Sequence[Array]) -> list[Array]:
    """The outputs, and whether an input was outside its domain."""
    buffers = executable.outputs + executable.scratch
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*buffers, ArrayInfo((), "bool"))]
    layouts = [sorted(range(len(x.shape)), key=lambda axis: -x.strides[axis]) for x in buffers]
    run = jax.ffi.ffi_call(_handler(executable), types, output_layouts=[*layouts, ()])
    *results, fault = run(np.frombuffer(executable.table, np.uint32), *arrays)
    return [*results[: len(executable.outputs)], fault]


def _handler(executable: CpuExecutable) -> str:
    """Its name comes from its kernels' code, so a cached program finds it in any process."""
    program = executable.program
    digest = hashlib.sha256("".join(x.digest for x in (runtime.code(), *program.kernels)).encode())
    name = f"xploss_{digest.hexdigest()[:24]}"
    with lock:
        if name not in _registered:
            f = Function("handler", ["frame"])
            kernels = ctypes.addressof(program.addresses)
            code = Code([f.finish(f.invoke(_shared()["handle"], f.arguments[0], kernels))])
            pointer = ctypes.CFUNCTYPE(None)(code["handler"])
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(pointer), platform="cpu")
            _registered[name] = program
    return name


@once
def _shared() -> Code:
    capture = Function("capture", [])
    capture.invoke("fegetenv", ctypes.addressof(_environment))
    code = Code([capture.finish(), _handle(), _recruit(), _task()])
    ctypes.CFUNCTYPE(None)(code["capture"])()
    return code


def _in_our_environment(f: Function, callee: int, *arguments: Value) -> Value:
    theirs = f.allocate(ctypes.sizeof(_environment))
    f.invoke("fegetenv", theirs)
    f.invoke("fesetenv", ctypes.addressof(_environment))
    result = f.invoke(callee, *arguments)
    f.invoke("fesetenv", theirs)
    return result


def _ask(frame: Words, function: int, *arguments: Value) -> Value:
    """Calls a function of XLA's about this call's context, and says whether that failed."""
    f = frame.base.function

    def invoke(function: int, *members: Value) -> Value:
        struct = f.words([8 * (len(members) + 2), 0, *members])
        return f.invoke(Words(frame["api"])[function], struct.base)

    error = invoke(function, frame["context"], *arguments)
    with f.only_if(error.compare("ne", 0)):
        invoke(_DESTROY_ERROR, error)
    return error.compare("ne", 0)


def _handle() -> Function:
    """The arguments are the table and the operands. The last result is the fault flag."""
    f = Function("handle", ["frame", "kernels"])
    frame, kernels = Words(f.arguments[0], _FRAME), f.arguments[1]
    extension = Words(frame["extension"], _EXTENSION)
    (kind,) = f.when(
        extension.base.compare("ne", 0), [kernels.like(0)], lambda _: [extension["type"] & 0xFFFF]
    )
    with f.only_if(kind.compare("eq", _METADATA_QUERY)):
        metadata = Words(extension["metadata"], _METADATA)
        metadata.put("version", _VERSION)
        f.store(kind.like(0).to("int32"), metadata.address("traits"))
    with f.only_if(kind.compare("ne", _METADATA_QUERY)):
        arguments = Words(frame.rest.base, _LIST)
        results = Words(arguments.rest.base, _LIST)
        operands, outputs = arguments["count"] - 1, results["count"] - 1

        def data(buffers: Words, index: Value | int) -> Value:
            return Words(Words(buffers["buffers"])[index], _BUFFER)["data"]

        call = Words(f.stack(operands + outputs + len(runtime.CALL)).base, runtime.CALL)
        start: list[Value | int] = [kernels, f.address_of("recruit", 3), frame.base, 1]
        for name, value in zip(runtime.CALL, start, strict=True):
            call.put(name, value)
        _ask(frame, _COUNT_THREADS, call.address("threads"))
        f.each(operands, lambda index: call.rest.put(index, data(arguments, index + 1)))
        f.each(outputs, lambda index: call.rest.put(operands + index, data(results, index)))
        fault = _in_our_environment(f, runtime.code()["enter"], data(arguments, 0), call.base)
        f.store(fault.to("int8"), data(results, outputs))
    return f.finish()


def _recruit() -> Function:
    f = Function("recruit", ["frame", "job", "threads"])
    frame, job, threads = Words(f.arguments[0], _FRAME), *f.arguments[1:]

    def schedule(_: Value) -> None:
        runtime.add_user(job)
        with f.only_if(_ask(frame, _SCHEDULE, f.address_of("task", 1), job)):
            f.invoke(runtime.code()["leave"], job)

    f.each(threads - 1, schedule)
    return f.finish()


def _task() -> Function:
    f = Function("task", ["job"])
    return f.finish(_in_our_environment(f, runtime.code()["help"], f.arguments[0]))
