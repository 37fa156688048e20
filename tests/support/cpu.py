"""Steering and watching the CPU compiler."""

import contextlib
import platform
from unittest import mock

import pytest

from xploss._backends import numpy as numpy_backend
from xploss._kernels.cpu import jit, launch

X86_TARGETS = ["x86-64", "haswell"]
"""Baseline SSE2 without FMA, and AVX2."""


@contextlib.contextmanager
def _planning_afresh():
    numpy_backend._compile.cache_clear()
    yield
    numpy_backend._compile.cache_clear()


@contextlib.contextmanager
def compiling_for(cpu):
    """Makes NumPy calls run code for that x86 CPU, or for this machine if `cpu` is None."""
    host = jit.host()
    if cpu and (platform.machine() not in ("x86_64", "AMD64") or "+avx2" not in host.features):
        pytest.skip("this machine cannot run that code")
    target = jit.Target(host.triple, cpu, "") if cpu else host
    with mock.patch.object(jit, "host", return_value=target), _planning_afresh():
        yield


@contextlib.contextmanager
def compiled_signatures():
    """A list of the signature of each kernel that NumPy calls plan to launch."""
    signatures = []

    def record(signature):
        signatures.append(signature)
        return jit.compile_kernel(signature)

    with mock.patch.object(launch, "compile_kernel", record), _planning_afresh():
        yield signatures
