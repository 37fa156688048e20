"""A call on a GPU. Its grids and arguments are planned ahead, so a launch runs little Python."""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import ClassVar, NamedTuple

from xploss._graph.nodes import NotFusableError
from xploss._kernels.cuda import emit, materialised
from xploss._kernels.cuda.signature import CUTTING, LARGEST_FINISHING_BLOCK, Signature, whole_warps
from xploss._kernels.executable import Argument, Executable
from xploss._kernels.sweeps import plan_sweeps
from xploss._kernels.switch import giving_way
from xploss._locking import once
from xploss._plan.stage import ITEM_SIZES, ArrayInfo, Plan, Shape

Kernel = Callable[[int, int, bytes, int], None]
"""Queues a kernel, given its blocks, the threads in each, its struct of arguments and a stream."""

Loader = Callable[[str, Sequence[str], int], list[Kernel]]
"""Compiles source, and gives the kernels of these names on the GPU of this number."""

# Never emptied: a CUDA graph may hold a kernel long after the last call that launched it.
_loaded: dict[tuple[Loader, bytes, int], list[Kernel] | str] = {}


def _load(loader: Loader, source: str, names: Sequence[str], device: int) -> list[Kernel]:
    """What `loader` gives. Raises `NotFusableError` if it fails."""
    key = loader, hashlib.sha256(source.encode()).digest(), device
    if key not in _loaded:
        try:
            with giving_way("CUDA kernels", "cannot be compiled or loaded"):
                _loaded.setdefault(key, loader(source, names, device))
        except NotFusableError as error:
            _loaded.setdefault(key, str(error))
    if isinstance(found := _loaded[key], str):
        raise NotFusableError(found)
    return found


_NOWHERE = "_nowhere"
"""The name of a kernel argument that is always 0. It is passed for a position operand, and for the
shares of a sweep that has no totals."""


class _Launch(NamedTuple):
    """The kernels of one sweep, and how to pack their arguments."""

    select: Callable[[Sequence[Argument]], tuple[Argument, ...]]
    """Picks the sweep's own arguments from those of the call."""
    arguments: struct.Struct
    fixed: Shape
    kernels: list[tuple[Kernel, int, int]]
    """Each kernel, with its number of blocks and of threads in a block."""


class CudaExecutable(Executable):
    """An executable for a GPU. The `context` that it runs with is the handle of a stream.

    `executable_on` gives the subclass for a particular GPU.
    """

    flags_faults = False  # the host would have to wait, so a bad value gives NaN instead
    loader: ClassVar[Loader]
    gpu: ClassVar[int]

    @classmethod
    def arrange(cls, plan: Plan, given: Mapping[str, ArrayInfo]) -> "partial[Executable]":
        sweeps = plan_sweeps(plan, given, CUTTING)
        materialised.check_worthwhile(sweeps)
        signatures = [Signature.of(sweep) for sweep in sweeps]
        grids = [signature.grid(sweep) for sweep, signature in zip(sweeps, signatures, strict=True)]
        made = {name: array for sweep in sweeps for name, array in sweep.results.items()}
        for number, (sweep, (blocks, _)) in enumerate(zip(sweeps, grids, strict=True)):
            if words := len(sweep.schedule.totals) + materialised.words(signatures[number], sweep):
                shares = ArrayInfo((words * blocks,), "float64", (ITEM_SIZES["float64"],))
                made[f"_shares_{number}"] = shares
        scratch = [name for name in made if name not in plan.outputs]
        order = [*given, *plan.outputs, *scratch, *plan.constants, _NOWHERE]

        launches = []
        for number, (sweep, signature) in enumerate(zip(sweeps, signatures, strict=True)):
            names = [*(access.name for access in signature.arrays), f"_shares_{number}"]
            select = itemgetter(*(order.index(x if x in order else _NOWHERE) for x in names))
            (blocks, threads), source = grids[number], emit.source([signature])
            main, *finish = _load(cls.loader, source, emit.kernel_names(signature), cls.gpu)
            kernels = [(main, blocks, threads)]
            if finish and blocks > 1:
                kernels.append((finish[0], 1, whole_warps(blocks, LARGEST_FINISHING_BLOCK)))
            fixed = emit.fixed_arguments(signature, sweep, blocks)
            layout = struct.Struct(emit.changing_format(signature) + "q" * len(fixed))
            launches.append(_Launch(select, layout, fixed, kernels))

        widest = max(signatures, key=lambda signature: len(signature.schedule.nodes))
        loops = emit.LOOP_SHAPES[widest.team]
        summary = f"a fused CUDA kernel in {widest.schedule.dtype}, with {loops}"
        outputs, others = (tuple(map(made.__getitem__, names)) for names in (plan.outputs, scratch))
        make: Callable[..., Executable] = cls
        return partial(make, outputs, others, launches, [*plan.constants.values(), 0], summary)

    def __init__(
        self,
        outputs: tuple[ArrayInfo, ...],
        scratch: tuple[ArrayInfo, ...],
        launches: list[_Launch],
        constants: list[Argument],
        summary: str,
    ) -> None:
        self.outputs, self.scratch = outputs, scratch
        self._launches, self._constants, self.summary = launches, constants, summary

    def run(self, arguments: Sequence[Argument], context: int) -> bool:
        # The caller frees the scratch before the kernels have run. That is safe, because a memory
        # pool gives it only to later work on the same stream.
        arguments = [*arguments, *self._constants]
        for select, layout, fixed, kernels in self._launches:
            packed = layout.pack(*select(arguments), *fixed)
            for kernel, blocks, threads in kernels:
                kernel(blocks, threads, packed, context)
        return False


@once
def executable_on(gpu: int, loader: Loader) -> type[CudaExecutable]:
    """The executable whose kernels `loader` puts on the GPU of this number."""
    return type(CudaExecutable.__name__, (CudaExecutable,), {"gpu": gpu, "loader": loader})
