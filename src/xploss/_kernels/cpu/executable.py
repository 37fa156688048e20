"""A call on the CPU: its kernels, and the table from which the native entry launches them."""

import ctypes
import math
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

from xploss._kernels.cpu import runtime
from xploss._kernels.cpu.emit import KERNEL_NAME
from xploss._kernels.cpu.jit import Kernel, compile_kernel
from xploss._kernels.cpu.materialised import buffers_of, offsets
from xploss._kernels.cpu.signature import WIDEST_VECTOR, Block, Signature
from xploss._kernels.cpu.threads import Threads
from xploss._kernels.executable import Argument, Executable
from xploss._kernels.geometry import Sweep
from xploss._kernels.long_rows import Cutting
from xploss._kernels.sweeps import plan_sweeps
from xploss._plan.stage import FAULT, ITEM_SIZES, SCALAR, ArrayInfo, Plan

_SMALLEST_CHUNK = 2**13
"""The fewest elements in a chunk. Less work than this is not worth a separate claim by a thread."""
_SMALLEST_SHARE = 2**14
"""The fewest elements for each thread. Less work than this is not worth another thread."""
_WORK_IF_MATERIALISED = 32
"""An element that is sorted or scanned takes about as long as this many ordinary elements."""
_MOST_CHUNKS = 256
_MOST_WORKERS = os.cpu_count() or 1
"""A workspace has room for no more threads than could run at once."""
_HUGE_PAGES_FROM = 2**22
_WORKSPACE = "_workspace"
"""The name of the last scratch array, which exists if any kernel sorts or scans. It has a row of
bytes for each worker."""

_LANES = {
    "along": "along each row",
    "across": "across neighbouring units",
    "tiled": "across transposed rows",
}


class _Program(NamedTuple):
    """The part of an executable that holds no size."""

    kernels: tuple[Kernel, ...]
    addresses: "ctypes.Array[ctypes.c_int64]"
    enter: Callable[[bytes, bytes], int]
    pack_call: Callable[..., bytes]
    """Packs the `call` of `runtime.enter`, from what `Threads` returns and the arguments."""
    pack_table: Callable[..., bytes]
    summary: str
    has_workspace: bool


class CpuExecutable(Executable):
    """An executable for the CPU. The `context` that it runs with is the `Threads` that may help.

    Attributes:
        table: What `runtime` reads.
    """

    flags_faults = True

    @classmethod
    def arrange(cls, plan: Plan, given: Mapping[str, ArrayInfo]) -> Callable[[], Executable]:
        sweeps = plan_sweeps(plan, given, Cutting(gathers_slowly=True))
        made = {name: array for sweep in sweeps for name, array in sweep.results.items()}
        finals = [name for sweep in sweeps for name in sweep.schedule.final_results]
        cells = [FAULT, *(name for name in finals if name not in (FAULT, *plan.outputs))]
        signatures = [Signature.of(sweep) for sweep in sweeps]
        workspace = max(map(_workspace_bytes, sweeps, signatures))
        splits = [_split(x, y) for x, y in zip(sweeps, signatures, strict=True)]
        if workspace:
            workers = max(y.threads for x, y in zip(sweeps, splits, strict=True) if x.extents)
            made[_WORKSPACE] = ArrayInfo.contiguous((workers, workspace), "uint8", 1)
        scratch = [name for name in made if name not in (*plan.outputs, *cells)]
        order = [*given, *plan.outputs, *scratch, *cells]
        index = {name: position for position, name in enumerate(order)}

        launches: list[Argument] = []
        formats, threads = "", max(split.threads for split in splits)
        for sweep, signature, split in zip(sweeps, signatures, splits, strict=True):
            chunks, size, wanted = split
            names, block = [*(x.name for x in signature.arrays), _WORKSPACE], Block(signature)
            filled = [plan.constants.get(name, 0) for name in names]
            filled += block.geometry(sweep, chunks, size, workspace)
            launches += [len(names), len(filled), block.records + chunks * block.record_size]
            launches += [chunks, wanted, *(index.get(name, -1) for name in names), *filled]
            formats += "q" * (len(runtime.LAUNCH) + len(names))
            formats += "".join("d" if name in plan.constants else "q" for name in names)
            formats += "q" * (len(filled) - len(names))

        kernels = tuple(map(compile_kernel, signatures))
        main = max(signatures, key=lambda signature: len(signature.schedule.nodes))
        addresses = (ctypes.c_int64 * len(kernels))(*(code[KERNEL_NAME] for code in kernels))
        words = "".join("d" if array.dtype == SCALAR else "Q" for array in given.values())
        words = "Q" * len(runtime.CALL) + words + "Q" * len([*plan.outputs, *scratch])
        buffers = tuple(made[name] for name in (*plan.outputs, *scratch))
        head = [len(given) + len(buffers), len(cells), len(kernels), 1, 1, 1]
        head += _steps_and_sizes([0] * (len(given) + len(buffers)), buffers)
        program = _Program(
            kernels,
            addresses,
            runtime.entry(),
            partial(struct.Struct(words).pack, ctypes.addressof(addresses)),
            struct.Struct("q" * len(head) + formats).pack,
            f"a fused CPU kernel in {main.schedule.dtype}, with vectors {_LANES[main.lanes]}",
            _WORKSPACE in made,
        )
        count, elements = len(plan.outputs), math.prod(plan.stages[-1].space)
        table = (*head, *launches)
        return partial(cls, program, buffers[:count], buffers[count:], table, threads, elements)

    def __init__(
        self,
        program: _Program,
        outputs: tuple[ArrayInfo, ...],
        scratch: tuple[ArrayInfo, ...],
        table: Sequence[Argument],
        threads: int,
        elements: int,
    ) -> None:
        self.program, self.outputs, self.scratch = program, outputs, scratch
        self.summary, self.table = program.summary, program.pack_table(*table)
        self._numbers, self._threads, self._elements = table, threads, elements
        self._enter, self._pack = program.enter, program.pack_call

    def repeated(self, count: int, steps: Sequence[int]) -> Self:
        """An executable that repeats this call for `count` examples, as under `vmap`.

        `steps` gives each operand's distance in bytes from one example to the next.

        The outputs and the scratch gain a leading axis, but the examples share the workspace.
        """

        def stacked(array: ArrayInfo) -> ArrayInfo:
            return ArrayInfo((count, *array.shape), array.dtype, (_bytes(array), *array.strides))

        size = max(math.ceil(_SMALLEST_CHUNK / self._elements), math.ceil(count / _MOST_CHUNKS))
        chunks = math.ceil(count / size)
        wanted = min(chunks, count * self._elements // _SMALLEST_SHARE)
        outputs, scratch = tuple(map(stacked, self.outputs)), tuple(map(stacked, self.scratch))
        steps = [*steps, *map(_bytes, self.outputs + self.scratch)]
        if self.program.has_workspace:
            wanted, (workers, each) = min(wanted, _MOST_WORKERS), self.scratch[-1].shape
            shared = ArrayInfo.contiguous((max(workers, wanted), each), "uint8", 1)
            scratch, steps[-1] = (*scratch[:-1], shared), 0
        changed = [count, size, wanted if wanted >= self._threads else 1]
        changed += _steps_and_sizes(steps, outputs + scratch)
        table, first = list(self._numbers), runtime.TABLE.index("examples")
        table[first : first + len(changed)] = changed
        threads = max(wanted, self._threads)
        return type(self)(self.program, outputs, scratch, table, threads, count * self._elements)

    def run(self, arguments: Sequence[Argument], context: Threads) -> bool:
        if self._threads == 1:
            return self._enter(self.table, self._pack(0, 0, 1, *arguments)) != 0
        return self._enter(self.table, self._pack(*context(self._threads), *arguments)) != 0

    def describe(self, context: Threads) -> str:
        *_, count = context(self._threads)
        return f"{self.summary}, on {count} thread{'s' * (count > 1)}"


def _bytes(array: ArrayInfo) -> int:
    return math.prod(array.shape) * ITEM_SIZES[array.dtype]


def _steps_and_sizes(steps: Sequence[int], buffers: Sequence[ArrayInfo]) -> list[int]:
    """The table's step and huge-page size for each argument. `buffers` are the last arguments."""
    sizes = [size if size >= _HUGE_PAGES_FROM else 0 for size in map(_bytes, buffers)]
    sizes = [0] * (len(steps) - len(sizes)) + sizes
    return [number for pair in zip(steps, sizes, strict=True) for number in pair]


def _work(sweep: Sweep) -> int:
    elements = sweep.units.count * (sweep.row.count if sweep.schedule.passes else 1)
    return elements * _WORK_IF_MATERIALISED if sweep.extents else elements


def _workspace_bytes(sweep: Sweep, signature: Signature) -> int:
    return offsets(buffers_of(signature), sweep.row.sizes)[-1] if sweep.extents else 0


class _Split(NamedTuple):
    chunks: int
    units: int
    """The number of units in each chunk."""
    threads: int
    """The most threads that may run the sweep."""


def _split(sweep: Sweep, signature: Signature) -> _Split:
    """Splits a sweep into chunks. The shape alone decides them, and so the order of each sum."""
    units = sweep.units.count
    size = math.ceil(units / max(min(_work(sweep) // _SMALLEST_CHUNK, _MOST_CHUNKS), 1))
    # A chunk is a whole number of vectors, or of runs of the innermost loop if those are shorter.
    if signature.lanes != "along":
        is_nested = units > sweep.units.sizes[-1]
        size += -size % (min(sweep.units.sizes[-1], WIDEST_VECTOR) if is_nested else WIDEST_VECTOR)
    chunks = math.ceil(units / size)
    threads = max(min(chunks, _work(sweep) // _SMALLEST_SHARE), 1)
    return _Split(chunks, size, min(threads, _MOST_WORKERS) if sweep.extents else threads)
