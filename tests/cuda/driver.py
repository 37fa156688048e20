"""A stand-in for NVIDIA's driver library, below the real `cuda.bindings` and beside the real NVRTC.

It refuses what the driver's documentation says is an error, and runs the emulator. A process can
load only one `libcuda.so.1`, so this needs a process of its own.
"""

import ctypes
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from typing import NamedTuple

from tests.cuda import emulator, nvrtc, toolchain

INVALID_CONTEXT, NO_BINARY_FOR_GPU, INVALID_HANDLE, NOT_FOUND = 201, 209, 400, 500
INVALID_DEVICE, NOT_INITIALIZED, UNKNOWN = 101, 3, 999
_MAJOR, _MINOR = 75, 76
_FIRST_CONTEXT = 0x1000


class Loaded(NamedTuple):
    source: str
    image: bytes
    gpu: int


class _Thread(threading.local):
    gpu = None
    """That of the current context."""


class Driver:
    """Its methods are the driver's functions. Their annotations are the types in `cuda.h`.

    Attributes:
        architectures: Those of its GPUs, such as 90.
        retained: The GPUs on which there is a context, which would take about 500 MB of each.
        failures: An error to return, by the name of a function.
    """

    def __init__(self, architectures):
        self.architectures = architectures
        self.retained, self.failures = set(), {}
        self.modules, self.functions = [], []
        self.thread, self._started = _Thread(), False
        self._watch_nvrtc()

        path = toolchain.build("-shared", "-Wl,-soname,libcuda.so.1", toolchain.SHIM / "driver.cpp")
        self._exported = {n: self._export(n) for n in vars(Driver) if n.startswith("cu")}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._address_of)
        c_void_p.in_dll(ctypes.CDLL(path), "shim_find").value = _address(self._find)

    def _watch_nvrtc(self):
        """The emulator needs the source of the binary that is loaded."""
        bindings = nvrtc.require()
        create = bindings.nvrtcCreateProgram

        def create_and_remember(source, *arguments):
            self._source = source.decode()
            return create(source, *arguments)

        def remembering(get):
            def get_and_remember(program, buffer):
                status, self._compiled = get(program, buffer), buffer
                return status

            return get_and_remember

        bindings.nvrtcCreateProgram = create_and_remember
        bindings.nvrtcGetCUBIN = remembering(bindings.nvrtcGetCUBIN)
        bindings.nvrtcGetPTX = remembering(bindings.nvrtcGetPTX)

    def _address_of(self, name):
        found = self._exported.get(name.decode())
        return found and _address(found)

    def _export(self, name):
        method = getattr(self, name)

        def call(*arguments):
            if not self._started and name != "cuInit":
                return NOT_INITIALIZED
            try:
                return self.failures.get(name) or method(*arguments) or 0
            except Exception:  # which cannot pass through C
                traceback.print_exc()
                return UNKNOWN

        return ctypes.CFUNCTYPE(c_int, *method.__annotations__.values())(call)

    def cuInit(self, flags: c_uint):
        self._started = flags == 0

    def cuDeviceGet(self, device: POINTER(c_int), ordinal: c_int):
        device[0] = ordinal
        return 0 if ordinal in range(len(self.architectures)) else INVALID_DEVICE

    def cuDeviceGetAttribute(self, value: POINTER(c_int), attribute: c_int, device: c_int):
        major, minor = divmod(self.architectures[device], 10)
        value[0] = {_MAJOR: major, _MINOR: minor}[attribute]

    def cuDevicePrimaryCtxRetain(self, context: POINTER(c_void_p), device: c_int):
        self.retained.add(device)
        context[0] = _FIRST_CONTEXT + device

    def cuCtxGetCurrent(self, context: POINTER(c_void_p)):
        context[0] = None if self.thread.gpu is None else _FIRST_CONTEXT + self.thread.gpu

    def cuCtxSetCurrent(self, context: c_void_p):
        self.thread.gpu = context and context - _FIRST_CONTEXT
        return 0 if self.thread.gpu in {None, *self.retained} else INVALID_CONTEXT

    def cuModuleLoadData(self, module: POINTER(c_void_p), address: c_void_p):
        if (gpu := self.thread.gpu) is None:
            return INVALID_CONTEXT
        if ctypes.string_at(address, 4) == b"\x7fELF":
            image = ctypes.string_at(address, nvrtc.elf_size(ctypes.string_at(address, 64)))
            fits = nvrtc.architecture(image) == self.architectures[gpu]
        else:
            image = ctypes.string_at(address) + b"\0"
            fits = int(image.split(b".target sm_")[1].split()[0]) <= self.architectures[gpu]
        assert image == self._compiled
        self.modules.append(Loaded(self._source, image, gpu))
        module[0] = len(self.modules)
        return 0 if fits else NO_BINARY_FOR_GPU

    def cuModuleGetFunction(self, function: POINTER(c_void_p), module: c_void_p, name: c_char_p):
        loaded = self.modules[module - 1]
        size = nvrtc.argument_size(loaded.image, name.decode())
        self.functions.append((loaded, name.decode(), size))
        function[0] = len(self.functions)
        return 0 if size else NOT_FOUND

    def cuLaunchKernel(
        self,
        function: c_void_p,
        blocks: c_uint,
        blocks_y: c_uint,
        blocks_z: c_uint,
        threads: c_uint,
        threads_y: c_uint,
        threads_z: c_uint,
        shared_bytes: c_uint,
        stream: c_void_p,
        arguments: POINTER(c_void_p),
        extra: c_void_p,
    ):
        loaded, name, size = self.functions[function - 1]
        if self.thread.gpu != loaded.gpu:
            return INVALID_CONTEXT if self.thread.gpu is None else INVALID_HANDLE
        assert (blocks_y, blocks_z, threads_y, threads_z) == (1, 1, 1, 1)
        assert (shared_bytes, extra) == (0, None)
        packed = ctypes.string_at(arguments[0], size)
        return emulator.launch(loaded.source, name, loaded.gpu, blocks, threads, packed, stream)


def _address(function):
    return ctypes.cast(function, c_void_p).value
