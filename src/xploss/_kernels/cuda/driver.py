"""Compiles with NVRTC and launches with the driver, through `cuda.bindings` 12 or 13."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from cuda.bindings import driver, nvrtc

from xploss._kernels.cuda.emit import OPTIONS
from xploss._kernels.cuda.executable import Kernel

# The default stream is named explicitly, because the bindings can be configured to read the handle
# 0 as a separate stream for each thread.
_DEFAULT_STREAM = driver.CU_STREAM_LEGACY


def load(source: str, names: Sequence[str], device: int) -> list[Kernel]:
    """The kernels of these names, on the GPU of this number."""
    context, architecture = _open(device)
    image = _compile(source, architecture)
    with _Current(context):
        module = _checked(driver.cuModuleLoadData(image))
        functions = [_checked(driver.cuModuleGetFunction(module, name.encode())) for name in names]
    return [partial(_launch, context, function) for function in functions]


def _launch(
    context: driver.CUcontext,
    function: driver.CUfunction,
    blocks: int,
    threads: int,
    arguments: bytes,
    stream: int,
) -> None:
    # The driver takes an array with the address of each argument. The kernel has one argument, so
    # the memory of this pointer is that array.
    pointers = ctypes.c_char_p(arguments)
    grid = blocks, 1, 1, threads, 1, 1
    with _Current(context):
        _checked(driver.cuLaunchKernel(function, *grid, 0, stream or _DEFAULT_STREAM, pointers, 0))


class _Current:
    """Makes a context current in this thread, and afterwards restores any that it replaced.

    A thread that had no context, such as one of autograd's, keeps this one. CUDA's runtime would
    have done the same, and cuBLAS warns if it finds none.
    """

    def __init__(self, context: driver.CUcontext) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._before = int(_checked(driver.cuCtxGetCurrent()))
        if self._before != int(self._context):
            _checked(driver.cuCtxSetCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        if self._before not in (0, int(self._context)):
            driver.cuCtxSetCurrent(self._before)


@cache
def _open(device: int) -> tuple[driver.CUcontext, int]:
    """The GPU's primary context, and its architecture as a number such as 90.

    Every library that uses CUDA's runtime shares that context.
    """
    _checked(driver.cuInit(0))
    handle, attributes = _checked(driver.cuDeviceGet(device)), driver.CUdevice_attribute
    major, minor = (
        _checked(driver.cuDeviceGetAttribute(attribute, handle))
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return _checked(driver.cuDevicePrimaryCtxRetain(handle)), 10 * major + minor


def _compile(source: str, architecture: int) -> bytes:
    """Compiles source to machine code, which any driver of NVRTC's major version can load.

    For a GPU that NVRTC does not know, it returns PTX for an older GPU, which the driver compiles.
    """
    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    nearest = max((number for number in known if number <= architecture), default=architecture)
    if nearest == architecture:
        target, size_of, copy = "sm", nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
    else:
        target, size_of, copy = "compute", nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    options = [option.encode() for option in (*OPTIONS, f"-arch={target}_{nearest}")]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"xploss.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status):
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{status.name}: {log[:-1].decode(errors='replace').strip()}")
        image = bytearray(_checked(size_of(program)))
        _checked(copy(program, image))
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(returned: tuple[Any, ...]) -> Any:
    """What a function of the bindings returned after its status. Raises if that is an error."""
    if int(returned[0]):
        raise RuntimeError(returned[0].name)
    return returned[-1]
