"""Compiles LLVM IR for this machine. The only module that imports llvmlite."""

import hashlib
import itertools
import os
import threading
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from xploss._cache import cached
from xploss._kernels.cpu.emit import emit
from xploss._kernels.cpu.ir import Function, module_text
from xploss._kernels.cpu.signature import Signature
from xploss._plan.stage import ITEM_SIZES, POSITION

_LIBRARY_BYTES = 100_000
"""What the linker keeps for each library, beside its code."""

# LLVM is not thread-safe, and a forked child must not find it in the middle of a compilation.
# A signal handler may enter again, since it runs only between two calls into LLVM.
_lock = threading.RLock()
if os.name == "posix":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
_library_numbers = itertools.count()


class Target(NamedTuple):
    """A CPU, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        """Narrower registers are used in pairs, which hides their latency."""
        return 64 if "+avx512dq" in self.features else 32

    @property
    def has_float16(self) -> bool:
        """Whether it converts half precision without a library, which the process may lack."""
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    def tuned_for(self, signature: Signature) -> "Target":
        """With AVX-512BW, LLVM joins the masks of a pair of registers and keeps splitting them.

        Only masked access to narrow types gains from that extension.
        """
        narrow = any(ITEM_SIZES[a.storage] < 4 and a.storage != POSITION for a in signature.walked)
        unchanged = narrow or "+avx512bw" not in self.features
        return self if unchanged else self._replace(features=self.features + ",-avx512bw")

    @cache  # noqa: B019  # there are one or two, and each keeps 700 KB
    def machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)

    def module(self, text: str) -> Any:
        module = llvm.parse_assembly(text, llvm.create_context())  # which keeps its constants
        module.triple = self.triple
        module.verify()
        return module


@cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler()


class Code:
    """Functions in machine code, which is freed with this object.

    Attributes:
        digest: The same in any process for the same IR.
        size: The bytes that it keeps.
    """

    def __init__(self, functions: list[Function], target: Target | None = None) -> None:
        text = module_text(functions)
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        with _lock:
            target = target or host()
            with target.module(text) as module:
                image = target.machine().emit_object(module)
            builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
            for function in functions:
                builder.export_symbol(function.name)
            self._library = builder.link(_linker(), f"xploss{next(_library_numbers)}")
        self.size = len(image) + _LIBRARY_BYTES

    def __getitem__(self, name: str) -> int:
        """The address of a function."""
        return self._library[name]


@cached(lambda code: code.size)
def compile_kernel(signature: Signature) -> Code:
    """The code with the function `KERNEL_NAME`."""
    target = host()
    kernel = emit(signature, target.vector_bytes, has_float16=target.has_float16)
    return Code([kernel], target.tuned_for(signature))
