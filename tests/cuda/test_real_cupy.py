"""The backend on the real CuPy, with only what needs a driver replaced.

Arrays, pointers, streams and the compiler are CuPy's. The memory is the host's, and the source that
CuPy compiled runs under the shim.
"""

import contextlib
import importlib
import importlib.util
import inspect
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from tests.cuda import emulator, nvrtc, toolchain
from tests.cuda.layouts import CE, classes
from tests.support.backends import why_no_gpu
from tests.support.compare import assert_close


@pytest.fixture
def cupy(monkeypatch):
    if not importlib.util.find_spec("cupy"):
        toolchain.unavailable("CuPy is not installed")
    if not why_no_gpu():
        pytest.skip("there is a GPU, on which the whole suite runs")
    nvrtc.require()
    toolchain.require_compiler()
    cupy = importlib.import_module("cupy")
    compiler, sources = cupy.cuda.compiler, {}
    real_compile = compiler.compile_using_nvrtc

    def compile_and_remember(source, *arguments):
        compiled = real_compile(source, *arguments)
        sources[compiled[0].rstrip(b"\0")] = source
        return compiled

    class Module(emulator.Module):
        def load(self, cubin):
            assert nvrtc.elf_size(cubin) <= len(cubin)
            super().load(sources[cubin.rstrip(b"\0")].encode())

    def allocate(size):
        memory = emulator.Memory(size)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.ptr, size, memory, 0), 0)

    monkeypatch.setattr(
        compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=sm_80", "cubin")
    )
    monkeypatch.setattr(compiler, "compile_using_nvrtc", compile_and_remember)
    monkeypatch.setattr(cupy.cuda, "Module", Module)
    monkeypatch.setattr(cupy.cuda, "Device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr("xploss._backends.cupy.tried", lambda memory, *_: memory)  # which copies
    before = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(allocate)
    yield cupy
    cupy.cuda.set_allocator(before)


def on_host(x):
    """NumPy's view of the memory of a CuPy array."""
    interface = {"version": 3, "shape": x.shape, "strides": x.strides, "data": (x.data.ptr, False)}
    holder = SimpleNamespace(__array_interface__={**interface, "typestr": f"<u{x.itemsize}"}, x=x)
    return np.asarray(holder).view(x.dtype)


@pytest.mark.parametrize("stored", ["float32", ml_dtypes.bfloat16])
def test_a_call_on_cupys_own_arrays(cupy, stored):
    from xploss._backends import backend_of
    from xploss._plan.request import VALUE

    (logits, labels), _ = classes(71, 5, axis=0, dtype=stored, view=lambda x: x[1:])
    pred, target = cupy.ndarray((71, 5), stored)[1:].T, cupy.ndarray((5,), "int64")
    on_host(pred)[:], on_host(target)[:] = logits.T, labels

    # All of `run` but `with pred.device`, which needs the driver.
    request, operands = (VALUE, "_grad_pred"), CE._operands((pred, target), {}, None, None)
    _, call, words = backend_of(pred)._prepare(CE._spec, request, operands)
    value, grad = call.run(words)
    assert isinstance(pred.device, contextlib.AbstractContextManager)
    assert (type(value), value.shape, grad.dtype) == (cupy.ndarray, (), stored)
    assert grad.flags.f_contiguous
    assert_close((on_host(value), on_host(grad)), CE.value_and_grad(logits.T, labels), ulps=2)


def test_cupy_takes_the_arguments_that_the_stand_in_does():
    if not importlib.util.find_spec("cupy"):
        toolchain.unavailable("CuPy is not installed")
    cupy = importlib.import_module("cupy")
    assert "blocking" in inspect.signature(cupy.asarray).parameters
    assert {"load", "get_function"} <= set(dir(cupy.cuda.Module()))
