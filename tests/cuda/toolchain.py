"""The host's C++ compiler, and what it builds from the shim. Builds are kept by their content."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from xploss._kernels.cuda.emit import prelude

SHIM = Path(__file__).with_name("shim")
_CACHE = Path(__file__).parents[2] / ".pytest_cache" / "emulated-cuda"
_COMPILER = os.environ.get("CXX", "c++")
_FLAGS = ("-std=c++20", "-pipe", "-fPIC", "-ffp-contract=off", f"-I{SHIM}")


def unavailable(reason):
    """Skips the test, or fails it where the CUDA checks must not go missing."""
    if os.environ.get("XPLOSS_REQUIRE_EMULATION") == "1":
        pytest.fail(f"{reason}, and XPLOSS_REQUIRE_EMULATION=1", pytrace=False)
    pytest.skip(reason)


def require_compiler():
    if not _has_compiler(_COMPILER):
        unavailable(f"emulating CUDA needs Linux and a C++20 compiler, which {_COMPILER} is not")


@functools.cache
def _has_compiler(compiler):
    if sys.platform != "linux" or not shutil.which(compiler):
        return False
    command = [compiler, "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    probe = b"static_assert(__builtin_bit_cast(int, 0.0f) == 0);"
    return not subprocess.run(command, input=probe, capture_output=True).returncode


@functools.cache
def _fingerprint():
    version = subprocess.run([_COMPILER, "--version"], capture_output=True, check=True).stdout
    return version + b"".join(path.read_bytes() for path in sorted(SHIM.iterdir()))


def _path_for(*content):
    _CACHE.mkdir(parents=True, exist_ok=True)
    return _CACHE / hashlib.sha256(_fingerprint() + repr(content).encode()).hexdigest()[:32]


def build(*arguments, source="", target=None):
    """The file that the compiler makes from these arguments, with `source` as its input `-`."""
    target = target or _path_for(_FLAGS, arguments, source)
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:  # other processes build here too
            command = [_COMPILER, *_FLAGS, *map(str, arguments), "-o", f"{folder}/built"]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            os.replace(f"{folder}/built", target)
    return target


@functools.cache
def _header(level):
    """The shim and the prelude, precompiled."""
    text = f'#include "cuda.h"\n{prelude()}'
    header = _path_for(_FLAGS, level, text).with_suffix(".h")
    if not header.exists():
        draft = header.with_suffix(f".{os.getpid()}")
        draft.write_text(text)
        draft.replace(header)
    build(level, "-xc++-header", header, target=header.with_suffix(".h.gch"))
    return header


def without_prelude(source):
    assert source.startswith(prelude())
    return source.removeprefix(prelude())


def entry(name):
    """A function of type `Entry` that calls a kernel."""
    return f"[](const void* bytes, long size) {{ call({name}, bytes, size); }}"


def kernel_library(source, names, *, optimise):
    """A shared library with a pointer `<name>_entry` for each kernel."""
    level = "-O1" if optimise else "-O0"
    entries = "".join(f'extern "C" const Entry {name}_entry = {entry(name)};\n' for name in names)
    options = (level, "-include", _header(level), "-shared", "-nostdlib", "-Wl,-Bsymbolic")
    return build(*options, "-xc++", "-", source=without_prelude(source) + entries)


def fiber_library():
    return build("-O1", "-shared", SHIM / "fibers.cpp", SHIM / "float16.cpp")
