"""Compiles LLVM IR for this machine. The only module that uses llvmlite.

One rule keeps every address valid: machine code is never freed, unless it is a `Kernel`. The only
place that keeps a kernel's address is a `CpuExecutable`, which keeps the kernel too.

LLVM is not thread-safe, so it is entered only under the lock.
"""

import hashlib
import itertools
import weakref
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from xploss._cache import cached
from xploss._graph.nodes import NotFusableError
from xploss._kernels.cpu.emit import emit
from xploss._kernels.cpu.ir import Function, module_text
from xploss._kernels.cpu.signature import Signature
from xploss._kernels.switch import giving_way
from xploss._locking import load, lock, may_be_cut_off, once
from xploss._plan.stage import ITEM_SIZES, POSITION

_LIBRARY_BYTES = 100_000
"""The bytes that the linker keeps for each library, in addition to its code."""

_library_numbers = itertools.count()
_unused: list[Any] = []
"""The libraries of dead kernels. The garbage collector runs outside the lock, so it leaves them
for the next compilation to free."""


def _llvm() -> Any:
    """The module `llvmlite.binding`. Raises `NotFusableError` if the process is ending.

    An exit destroys LLVM's global tables, which would abort a thread that was compiling.
    """
    if may_be_cut_off():
        raise NotFusableError("the process is ending")
    return load("llvmlite.binding")


def _compiling() -> AbstractContextManager[None]:
    return giving_way("CPU kernels", "cannot be compiled or linked")


class Target(NamedTuple):
    """A CPU, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        """The size of a vector register.

        Registers narrower than 32 bytes are used in pairs, which hides their latency.
        """
        return 64 if "+avx512dq" in self.features else 32

    @property
    def has_float16(self) -> bool:
        """Whether the CPU converts float16 itself, with no library that the process may lack."""
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    def tuned_for(self, signature: Signature) -> "Target":
        """This target, with AVX-512BW turned off unless the kernel's arrays have narrow dtypes.

        With that extension, LLVM joins the masks of a pair of registers and then keeps splitting
        them again. Only masked access to narrow dtypes gains from it.
        """
        narrow = any(ITEM_SIZES[a.storage] < 4 and a.storage != POSITION for a in signature.walked)
        unchanged = narrow or "+avx512bw" not in self.features
        return self if unchanged else self._replace(features=self.features + ",-avx512bw")

    @once  # a process needs one or two target machines, and each takes 700 KB
    def machine(self) -> Any:
        target = _llvm().Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)

    def compile(self, text: str) -> bytes:
        """The object file for some IR."""
        # A context keeps every constant that it has seen, so each module has its own.
        with (
            lock,
            _llvm().create_context() as context,
            _llvm().parse_assembly(text, context) as module,
        ):
            module.triple = self.triple
            module.verify()
            return self.machine().emit_object(module)


@once
def host() -> Target:
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@once
def _linker() -> Any:
    return _llvm().create_lljit_compiler()


class Code:
    """Functions in machine code. Raises `NotFusableError` if they cannot be compiled or linked.

    Attributes:
        digest: The same in any process for the same IR.
        size: The bytes that it keeps.
    """

    def __init__(self, functions: list[Function], target: Target | None = None) -> None:
        text, names = module_text(functions), [function.name for function in functions]
        with _compiling(), lock:
            self.digest = hashlib.sha256(text.encode()).hexdigest()
            image = (target or host()).compile(text)
            while _unused:
                _unused.pop().close()
            builder = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
            for name in names:
                builder.export_symbol(name)
            library = builder.link(_linker(), f"xploss{next(_library_numbers)}")
            self._addresses = {name: library[name] for name in names}
            self._own(library)
        self.size = len(image) + _LIBRARY_BYTES

    def __getitem__(self, name: str) -> int:
        """The address of a function."""
        return self._addresses[name]

    def _own(self, library: Any) -> None:
        library.detach()  # so that llvmlite never frees it


class Kernel(Code):
    """Code with the function `KERNEL_NAME`, which is freed some time after this object is."""

    def _own(self, library: Any) -> None:
        weakref.finalize(self, _unused.append, library)


@cached(lambda kernel: kernel.size)
def compile_kernel(signature: Signature) -> Kernel:
    with _compiling():
        target = host()
        function = emit(signature, target.vector_bytes, has_float16=target.has_float16)
        return Kernel([function], target.tuned_for(signature))
