"""Lets XLA call a CPU executable through its foreign function interface, with no Python.

The structs are those of jaxlib's `xla/ffi/api/c_api.h`, as words of eight bytes.
"""

import contextlib
import ctypes
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from xploss._graph.nodes import NotFusableError
from xploss._kernels.cpu import runtime
from xploss._kernels.cpu.executable import CpuExecutable
from xploss._kernels.cpu.ir import Function, Value, Words
from xploss._kernels.cpu.jit import Code
from xploss._kernels.executable import Unfused
from xploss._kernels.switch import giving_way
from xploss._locking import lock, once
from xploss._plan.stage import ArrayInfo
from xploss.typing import Array

_LIST = ("struct_size", "extension", "count", "types", "buffers")
_FRAME = ("struct_size", "extension", "api", "context", "stage")
"""A `_LIST` of the arguments follows, and one of the results."""
_BUFFER = ("struct_size", "extension", "dtype", "data")
_EXTENSION = ("struct_size", "type", "next", "metadata")
_METADATA = ("struct_size", "version_size", "version_extension", "version", "traits")
_METADATA_QUERY = 1
_MINOR_VERSIONS = (6, 5, 4, 3)
"""The versions 0.x of the interface in which these structs are known to be laid out like this.

XLA refuses a version newer than its own, and keeps an older one for at least a year. So a handler
declares the newest that XLA takes."""
_DESTROY_ERROR, _SCHEDULE, _COUNT_THREADS = 8, 17, 18
"""Where these functions are in `XLA_FFI_Api`."""

_ENVIRONMENT_BYTES = 128
"""Enough for a `fenv_t` on any system."""

_registered: dict[str, object] = {}
"""Each handler's program, by name. XLA never forgets a handler, so its kernels must stay alive."""


def refusal() -> Unfused | None:
    """Why XLA cannot call any kernel, if it cannot."""
    return found if isinstance(found := _minor_version(), Unfused) else None


def caller(executable: CpuExecutable) -> Callable[..., list[Array]]:
    """A function of the operands that gives the outputs, and whether one was outside its domain."""
    buffers = executable.outputs + executable.scratch
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*buffers, ArrayInfo((), "bool"))]
    layouts = [sorted(range(len(x.shape)), key=lambda axis: -x.strides[axis]) for x in buffers]
    run = jax.ffi.ffi_call(_handler(executable), types, output_layouts=[*layouts, ()])

    def call(*arrays: Array) -> list[Array]:
        *results, fault = run(np.frombuffer(executable.table, np.uint32), *arrays)
        return [*results[: len(executable.outputs)], fault]

    return call


def _handler(executable: CpuExecutable) -> str:
    """The name of an executable's handler, which is registered with XLA on first use.

    The name is a hash of the kernels' code, so a cached program finds the handler in any process.
    """
    program = executable.program
    digest = hashlib.sha256("".join(x.digest for x in (runtime.code(), *program.kernels)).encode())
    name = f"xploss_{digest.hexdigest()[:24]}"
    with lock, _registering():
        if name not in _registered:
            _register(name, ctypes.addressof(program.addresses), _minor_version())
            _registered[name] = program
    return name


@once
def _minor_version() -> Any:
    """The minor version of XLA's interface that handlers declare, or an `Unfused` if none works.

    It is found by registering handlers that have no kernels.
    """

    def offer(minor: int) -> int:
        _register(f"xploss_version_{minor}", 0, minor)
        return minor

    try:
        with _registering():
            # Until its CPU backend starts, JAX defers registration, and a refused version would
            # then make the start fail.
            jax.devices("cpu")
            for minor in _MINOR_VERSIONS[:-1]:
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    return offer(minor)
            return offer(_MINOR_VERSIONS[-1])
    except NotFusableError as error:
        return Unfused(str(error))


def _registering() -> contextlib.AbstractContextManager[None]:
    return giving_way("CPU kernels", "cannot be registered with XLA")


def _register(name: str, kernels: int, minor: int) -> None:
    f = Function("handler", ["frame"])
    code = Code([f.finish(f.invoke(_shared()["handle"], f.arguments[0], kernels, minor))])
    pointer = ctypes.CFUNCTYPE(None)(code["handler"])
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(pointer), platform="cpu")


@once
def _shared() -> Code:
    return Code([_handle(), _start_helpers(), _task()])


@once
def _environment() -> list[int]:
    """The floating-point settings of this thread, as the words of a `fenv_t`."""
    f, words = Function("capture", ["into"]), (ctypes.c_int64 * (_ENVIRONMENT_BYTES // 8))()
    f.invoke("fegetenv", f.arguments[0])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(Code([f.finish()])["capture"])(words)
    return list(words)


def _in_our_environment(f: Function, callee: int, *arguments: Value) -> Value:
    """Calls `callee` with Python's floating-point settings, and then restores XLA's.

    XLA's threads flush subnormal numbers to 0, which Python's do not.
    """
    theirs = f.allocate(_ENVIRONMENT_BYTES)
    f.invoke("fegetenv", theirs)
    f.invoke("fesetenv", f.words(_environment()).base)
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
    """The native function that serves every call from XLA.

    XLA's arguments are the executable's table and the operands. Its last result is the fault flag,
    which says whether an input was outside its domain.
    """
    f = Function("handle", ["frame", "kernels", "minor"])
    frame, (kernels, minor) = Words(f.arguments[0], _FRAME), f.arguments[1:]
    extension = Words(frame["extension"], _EXTENSION)
    (kind,) = f.when(
        extension.base.compare("ne", 0), [kernels.like(0)], lambda _: [extension["type"] & 0xFFFF]
    )
    with f.only_if(kind.compare("eq", _METADATA_QUERY)):
        metadata = Words(extension["metadata"], _METADATA)
        metadata.put("version", minor << 32)  # the major version, 0, is the lower half
        f.store(kind.like(0).to("int32"), metadata.address("traits"))
    with f.only_if(kind.compare("ne", _METADATA_QUERY)):
        arguments = Words(frame.rest.base, _LIST)
        results = Words(arguments.rest.base, _LIST)
        operands, outputs = arguments["count"] - 1, results["count"] - 1

        def data(buffers: Words, index: Value | int) -> Value:
            return Words(Words(buffers["buffers"])[index], _BUFFER)["data"]

        call = Words(f.stack(operands + outputs + len(runtime.CALL)).base, runtime.CALL)
        start: list[Value | int] = [kernels, f.address_of("start_helpers", 3), frame.base, 1]
        for name, value in zip(runtime.CALL, start, strict=True):
            call.put(name, value)
        _ask(frame, _COUNT_THREADS, call.address("threads"))
        f.each(operands, lambda index: call.rest.put(index, data(arguments, index + 1)))
        f.each(outputs, lambda index: call.rest.put(operands + index, data(results, index)))
        fault = _in_our_environment(f, runtime.code()["enter"], data(arguments, 0), call.base)
        f.store(fault.to("int8"), data(results, outputs))
    return f.finish()


def _start_helpers() -> Function:
    f = Function("start_helpers", ["frame", "job", "threads"])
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
