"""A stand-in for CuPy whose memory is the host's and whose kernels run under the shim.

The real backend runs on it unchanged, with its real source, grids and packed arguments. Like CuPy
it has a current device and stream. Unlike CuPy it raises wherever the host would have to wait.
`test_real_cupy.py` holds it to CuPy's own interface.
"""

import contextlib
import ctypes
import functools
import importlib.util
import re
import sys
import threading
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import array_api_compat
import numpy as np
from numpy.lib.stride_tricks import as_strided

import xploss._backends
from tests.cuda import toolchain

_ALIGNMENT = 256
_THREADS_WORTH_OPTIMISING = 2**15


class Launch(NamedTuple):
    source: str
    name: str
    blocks: int
    threads: int
    arguments: bytes
    device: int
    stream: int


class _State(threading.local):
    device = 0
    stream = 0
    record = None
    captured = None
    """If a list, launches are put into it and do not run."""
    most_blocks = None
    """If set, no more blocks than this of any grid run."""


state = _State()


@contextlib.contextmanager
def recording():
    """Yields the `launches`, and the memory of the `uploads` and other `allocations`, within it."""
    record = SimpleNamespace(launches=[], uploads=[], allocations=[])
    with mock.patch.object(state, "record", record):
        yield record


class Device:
    def __init__(self, id):
        self.id = id

    def __enter__(self):
        self._before, state.device = state.device, self.id

    def __exit__(self, *exception):
        state.device = self._before


class Stream:
    def __init__(self, ptr):
        self.ptr = ptr

    def __enter__(self):
        self._before, state.stream = state.stream, self.ptr

    def __exit__(self, *exception):
        state.stream = self._before


class Memory:
    """Aligned as on a GPU. It starts as NaNs, so that a result that is never written shows."""

    def __init__(self, size, kind="allocations"):
        block = np.full(size + _ALIGNMENT, 0xFF, np.uint8)
        self.bytes = block[-block.ctypes.data % _ALIGNMENT :][:size]
        self.ptr = self.bytes.ctypes.data
        if state.record:
            getattr(state.record, kind).append(self)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, shape, dtype, memptr, strides):
        self._hold(np.ndarray(shape, dtype, memptr.bytes, 0, strides))

    def _hold(self, host):
        self._host, self.device = host, Device(state.device)
        self.shape, self.dtype, self.strides = host.shape, host.dtype, host.strides
        self.ndim, self.size = host.ndim, host.size
        self.data = SimpleNamespace(ptr=host.ctypes.data, device_id=state.device)
        return self

    def get(self):
        return self._host.copy(order="K")

    def astype(self, dtype):
        return wrap(self._host.astype(dtype))

    def __getitem__(self, index):
        return _on_host(np.ndarray.__getitem__)(self, index)

    def __setitem__(self, index, value):
        _on_host(np.ndarray.__setitem__)(self, index, value)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return _on_host(getattr(ufunc, method))(*inputs, **options)

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __bool__(self):
        raise AssertionError("the host waited for the GPU")

    __int__ = __float__ = __bool__


def wrap(host):
    """A NumPy array's own memory, as an array on the current device."""
    return object.__new__(ndarray)._hold(np.asarray(host))


def asarray(a, *, blocking=False):
    """A copy with a view's strides and misalignment, which CuPy's own would not keep."""
    if not a.size or not a.flags.aligned:
        return wrap(a.copy())
    low, high = np.lib.array_utils.byte_bounds(a)
    offset = (low - a.base.ctypes.data) % _ALIGNMENT if isinstance(a.base, np.ndarray) else 0
    memory = Memory(offset + high - low, "uploads")
    copy = np.ndarray(a.shape, a.dtype, memory.bytes, offset + a.ctypes.data - low, a.strides)
    copy[...] = a
    return wrap(copy)


def _on_host(function):
    """A NumPy function for emulated arrays. As CuPy's do, it refuses NumPy's."""

    def unwrap(x):
        assert not isinstance(x, np.ndarray), "a host array reached a CuPy function"
        if isinstance(x, list | tuple):
            return type(x)(map(unwrap, x))
        return x._host if isinstance(x, ndarray) else x

    def rewrap(x):
        if isinstance(x, list | tuple):
            return type(x)(map(rewrap, x))
        return wrap(x) if isinstance(x, np.ndarray | np.generic) else x

    def call(*args, device=None, **options):
        with np.errstate(all="ignore"):
            return rewrap(function(*unwrap(args), **{k: unwrap(v) for k, v in options.items()}))

    return call


def _array_api(name):
    if name.startswith("_"):
        raise AttributeError(name)
    found = getattr(np, name)
    return _on_host(found) if callable(found) and not isinstance(found, type) else found


@functools.cache
def _fibers():
    # PyDLL keeps the GIL, so that one launch runs at a time.
    launch = ctypes.PyDLL(toolchain.fiber_library(), ctypes.RTLD_GLOBAL).shim_launch
    count, pointer = ctypes.c_uint, ctypes.c_void_p
    launch.argtypes = [pointer, count, count, ctypes.c_char_p, ctypes.c_long, count]
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def _library(source, optimise):
    names = re.findall(r"__launch_bounds__\(.*?\) (\w+)", source)
    return ctypes.CDLL(toolchain.kernel_library(source, names, optimise=optimise))


def launch(source, name, device, blocks, threads, arguments, stream):
    """Runs a kernel of this source."""
    assert threads <= int(re.search(rf"__launch_bounds__\((\d+), \d+\) {name}\(", source)[1])
    event = Launch(source, name, blocks, threads, arguments, device, stream)
    if state.record:
        state.record.launches.append(event)
    if state.captured is None:
        execute(event)
    else:
        state.captured.append(event)


def execute(event):
    source, name, blocks, threads, arguments, _, _ = event
    run = _fibers()
    library = _library(source, blocks * threads >= _THREADS_WORTH_OPTIMISING)
    entry = ctypes.c_void_p.in_dll(library, f"{name}_entry")
    count = min(blocks, state.most_blocks or blocks)
    failure = run(entry, blocks, threads, arguments, len(arguments), count)
    assert failure is None, failure


class Module:
    def load(self, cubin):
        self._source, self._device = cubin.decode().removesuffix("\0"), state.device

    def get_function(self, name):
        def kernel(grid, block, args):
            (blocks,), (threads,), (struct,) = grid, block, args
            assert state.device == self._device
            assert struct.size == 1
            packed = struct.tobytes()
            launch(self._source, name, state.device, blocks, threads, packed, state.stream)

        return kernel


def compile_using_nvrtc(source, options):
    assert "--fmad=false" in options  # as the shim is compiled
    return source.encode("ascii"), None


@functools.cache
def _modules():
    """The stand-in, and a copy of the backend that has imported it in place of CuPy."""
    cupy, namespace = (
        importlib.util.module_from_spec(ModuleSpec(name, None))
        for name in ("cupy", "array_api_compat.cupy")
    )
    compiler = SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc)
    cupy.cuda = SimpleNamespace(Device=Device, Stream=Stream, alloc=Memory, compiler=compiler)
    cupy.ndarray, cupy.asarray, cupy.cuda.Module = ndarray, asarray, Module
    cupy.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_on_host(as_strided)))
    cupy.__getattr__ = namespace.__getattr__ = _array_api

    path = Path(xploss._backends.__file__).with_name("cupy.py")
    spec = importlib.util.spec_from_file_location("xploss._backends.cupy", path)
    backend = importlib.util.module_from_spec(spec)
    with _imported(cupy), _imported(namespace, array_api_compat):
        spec.loader.exec_module(backend)
    return cupy, backend


@contextlib.contextmanager
def _imported(module, parent=None):
    before = sys.modules.get(module.__name__)
    sys.modules[module.__name__] = module
    try:
        with mock.patch.object(parent or SimpleNamespace(), "cupy", module, create=True):
            yield
    finally:
        del sys.modules[module.__name__]
        if before:
            sys.modules[module.__name__] = before


@contextlib.contextmanager
def installed():
    """Within it, xploss takes the emulator for CuPy."""
    toolchain.require_compiler()
    cupy, backend = _modules()
    with _imported(cupy), _imported(backend, xploss._backends):
        yield cupy
