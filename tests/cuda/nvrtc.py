"""NVRTC, which needs no driver and no GPU."""

import functools
import re
import struct
from typing import NamedTuple

from tests.cuda.toolchain import unavailable
from xploss._kernels.cuda.emit import OPTIONS

_PARAMETER_SIZE = b"\x03\x19"
"""Begins EIATTR_CBANK_PARAM_SIZE among the attributes of a kernel in a cubin."""


class Compiled(NamedTuple):
    ptx: str
    log: str
    cubin: bytes

    @property
    def spilled_bytes(self):
        """For each function."""
        return [int(count) for count in re.findall(r"(\d+) bytes spill stores", self.log)]


@functools.cache
def _bindings():
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return None
    return nvrtc


def require():
    return _bindings() or unavailable(
        "NVRTC is missing: install cuda-bindings and nvidia-cuda-nvrtc"
    )


def compile_for(arch, source, options=OPTIONS):
    """Compiles to machine code, which must give no warning."""
    nvrtc = require()
    flags = [flag.encode() for flag in (*options, f"-arch={arch}", "--ptxas-options=-v")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

    def read(get_size, get):
        buffer = bytearray(get_size(program)[1])
        get(program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
        assert "warning" not in log, log
        ptx = read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
        return Compiled(ptx, log, read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def elf_size(binary):
    """How many bytes a 64-bit ELF file has, by its header. Its two tables come last."""
    assert binary.startswith(b"\x7fELF\x02")
    segments_at, sections_at = struct.unpack_from("<QQ", binary, 32)
    segment_size, segments, section_size, sections = struct.unpack_from("<4H", binary, 54)
    return max(segments_at + segments * segment_size, sections_at + sections * section_size)


def architecture(cubin):
    """A number such as 90. Its place among the ELF flags moved with version 8 of the format."""
    return cubin[49 if cubin[8] >= 8 else 48]


def argument_size(image, kernel):
    """How many bytes a kernel in a cubin or in PTX takes as arguments, or None if it is absent."""
    if not image.startswith(b"\x7fELF"):
        found = re.search(rf"{kernel}_param_0\[(\d+)\]".encode(), image)
        return found and int(found[1])
    (sections_at,), (size, count, names) = (
        struct.unpack_from("<Q", image, 40),
        struct.unpack_from("<3H", image, 58),
    )
    sections = [struct.unpack_from("<I20xQQ", image, sections_at + i * size) for i in range(count)]
    for name_at, start, length in sections:
        if image.startswith(f".nv.info.{kernel}\0".encode(), sections[names][1] + name_at):
            attribute = image.index(_PARAMETER_SIZE, start, start + length)
            return struct.unpack_from("<H", image, attribute + 2)[0]
    return None
