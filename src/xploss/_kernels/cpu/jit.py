"""Compiles kernels for this machine. The only module that imports llvmlite."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from xploss._kernels.cpu.emit import KERNEL_NAME, emit
from xploss._kernels.cpu.signature import Signature
from xploss._plan.stage import ITEM_SIZES, POSITION

Kernel = Callable[[Any, int, int], int]

# A function made by CFUNCTYPE releases the GIL while it runs.
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

# LLVM is not thread-safe, and a forked child must not find it in the middle of a compilation.
_lock = threading.Lock()
if os.name == "posix":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Target(NamedTuple):
    """A CPU, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        """Narrower registers are used in pairs, which hides their latency."""
        return 64 if "+avx512dq" in self.features else 32

    def tuned_for(self, signature: Signature) -> "Target":
        """With AVX-512BW, LLVM joins the masks of a pair of registers and keeps splitting them.

        Only masked access to narrow types gains from that extension.
        """
        narrow = any(ITEM_SIZES[a.storage] < 4 and a.storage != POSITION for a in signature.arrays)
        unchanged = narrow or "+avx512bw" not in self.features
        return self if unchanged else self._replace(features=self.features + ",-avx512bw")

    def machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)

    def module(self, signature: Signature) -> Any:
        module = llvm.parse_assembly(emit(signature, self.vector_bytes))
        module.triple = self.triple
        module.verify()
        return module


@cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def compile_kernel(signature: Signature) -> Kernel:
    with _lock:
        return _compile(signature, host())


@lru_cache(maxsize=4096)
def _compile(signature: Signature, target: Target) -> Kernel:
    engine = llvm.create_mcjit_compiler(
        target.module(signature), target.tuned_for(signature).machine()
    )
    engine.finalize_object()
    kernel = _PROTOTYPE(engine.get_function_address(KERNEL_NAME))
    kernel.engine = engine  # type: ignore[attr-defined]  # it owns the machine code
    return kernel
