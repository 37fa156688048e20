"""Steering and watching the CPU compiler."""

import contextlib
import functools
import os
import platform
import shutil
import subprocess
import sys
import textwrap
from unittest import mock

import pytest

from xploss._backends import fused
from xploss._kernels import executable as any_device
from xploss._kernels.cpu import executable, jit

_CXX = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
HAS_CXX = bool(shutil.which(os.environ.get("CXX", _CXX)))
"""Whether the compiler that Inductor looks for is there."""

X86_TARGETS = ["x86-64", "haswell"]
"""Baseline SSE2 without FMA, and AVX2."""


@contextlib.contextmanager
def _planning_afresh():
    caches = (fused._compile, any_device._replays)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@contextlib.contextmanager
def compiling_for(cpu):
    """Makes NumPy calls run code for that x86 CPU, or for this machine if `cpu` is None."""
    host = jit.host()
    if cpu and (platform.machine() not in ("x86_64", "AMD64") or "+avx2" not in host.features):
        pytest.skip("this machine cannot run that code")
    target = jit.Target(host.triple, cpu, "") if cpu else host
    kernels = functools.cache(jit.compile_kernel.__wrapped__)
    with (
        mock.patch.object(jit, "host", return_value=target),
        mock.patch.object(executable, "compile_kernel", kernels),
        _planning_afresh(),
    ):
        yield


@contextlib.contextmanager
def compiled_signatures():
    """A list of the signature of each kernel that NumPy calls plan to launch."""
    signatures = []

    def record(signature):
        signatures.append(signature)
        return jit.compile_kernel(signature)

    with mock.patch.object(executable, "compile_kernel", record), _planning_afresh():
        yield signatures


def run_script(body):
    """What it prints, in a new process that has `np`, `xploss`, a large `x` and a `loss`."""
    prelude = "import numpy as np, xploss\nx = np.ones(2**21)\nloss = xploss.MSELoss()\n"
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", prelude + textwrap.dedent(body)]
    return subprocess.check_output(command, text=True, timeout=120, env=environment).strip()
