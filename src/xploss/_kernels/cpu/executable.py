"""A call on the CPU: its kernels, and the table from which the native entry launches them."""

import copy
import ctypes
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

from xploss._kernels.cpu import runtime
from xploss._kernels.cpu.emit import KERNEL_NAME
from xploss._kernels.cpu.jit import Code, compile_kernel
from xploss._kernels.cpu.signature import WIDEST_VECTOR, Block, Signature
from xploss._kernels.cpu.threads import Threads
from xploss._kernels.executable import Executable, Word
from xploss._kernels.geometry import Sweep
from xploss._kernels.sweeps import plan_sweeps
from xploss._plan.stage import FAULT, ITEM_SIZES, SCALAR, ArrayInfo, Plan

_SMALLEST_CHUNK = 2**13
"""In elements. Less work than this is not worth claiming apart."""
_SMALLEST_SHARE = 2**14
"""Nor is less than this worth a thread."""
_MOST_CHUNKS = 256
_HUGE_PAGES_FROM = 2**22

_LANES = {
    "along": "along each row",
    "across": "across neighbouring units",
    "tiled": "across transposed rows",
}


class _Program(NamedTuple):
    """The part of an executable that holds no size."""

    kernels: tuple[Code, ...]
    addresses: "ctypes.Array[ctypes.c_int64]"
    call: struct.Struct
    """Packs `runtime.CALL` and the words."""
    launches: struct.Struct
    operands: int
    cells: int
    summary: str


class CpuExecutable(Executable):
    """Its context is the `Threads` that may help.

    Attributes:
        table: What `runtime` reads.
    """

    flags_faults = True

    @classmethod
    def arrange(cls, plan: Plan, given: Mapping[str, ArrayInfo]) -> Callable[[], Executable]:
        sweeps = plan_sweeps(plan, given)
        made = {name: array for sweep in sweeps for name, array in sweep.results.items()}
        finals = [name for sweep in sweeps for name in sweep.schedule.final_results]
        cells = [FAULT, *(name for name in finals if name not in (FAULT, *plan.outputs))]
        scratch = [name for name in made if name not in (*plan.outputs, *cells)]
        order = [*given, *plan.outputs, *scratch, *cells]
        index = {name: position for position, name in enumerate(order)}

        signatures = [Signature.of(sweep) for sweep in sweeps]
        launches: list[Word] = []
        formats, threads = "", 1
        for sweep, signature in zip(sweeps, signatures, strict=True):
            names, block = [access.name for access in signature.arrays], Block(signature)
            chunks, size = _chunks(sweep, signature)
            filled = [plan.constants.get(name, 0) for name in names]
            filled += block.geometry(sweep, chunks, size)
            launches += [len(names), len(filled), block.records + chunks * block.record_size]
            wanted = min(chunks, _work(sweep) // _SMALLEST_SHARE)
            launches += [chunks, wanted, *(index.get(name, -1) for name in names), *filled]
            formats += "q" * (len(runtime.LAUNCH) + len(names))
            formats += "".join("d" if name in plan.constants else "q" for name in names)
            formats += "q" * (len(filled) - len(names))
            threads = max(threads, wanted)

        kernels = tuple(map(compile_kernel, signatures))
        main = max(signatures, key=lambda signature: len(signature.schedule.nodes))
        words = "".join("d" if array.dtype == SCALAR else "Q" for array in given.values())
        program = _Program(
            kernels,
            (ctypes.c_int64 * len(kernels))(*(code[KERNEL_NAME] for code in kernels)),
            struct.Struct("Q" * len(runtime.CALL) + words + "Q" * len([*plan.outputs, *scratch])),
            struct.Struct(formats),
            len(given),
            len(cells),
            f"a fused CPU kernel in {main.schedule.dtype}, with vectors {_LANES[main.lanes]}",
        )
        outputs, temporaries = (tuple(map(made.__getitem__, x)) for x in (plan.outputs, scratch))
        elements = math.prod(plan.stages[-1].space)
        return partial(cls, program, outputs, temporaries, launches, threads, elements)

    def __init__(
        self,
        program: _Program,
        outputs: tuple[ArrayInfo, ...],
        scratch: tuple[ArrayInfo, ...],
        launches: list[Word],
        threads: int,
        elements: int,
    ) -> None:
        self.program, self.outputs, self.scratch = program, outputs, scratch
        self.summary = program.summary
        self._launches, self._elements = program.launches.pack(*launches), elements
        self._write_table(threads, (1, 1, 1), [0] * (program.operands + len(outputs + scratch)))

    def repeated(self, count: int, steps: Sequence[int]) -> Self:
        """The same for `count` examples, whose operands lie `steps` bytes apart.

        The outputs and the scratch gain a leading axis.
        """

        def stacked(array: ArrayInfo) -> ArrayInfo:
            return ArrayInfo((count, *array.shape), array.dtype, (_bytes(array), *array.strides))

        result = copy.copy(self)
        result.outputs = tuple(map(stacked, self.outputs))
        result.scratch = tuple(map(stacked, self.scratch))
        size = max(math.ceil(_SMALLEST_CHUNK / self._elements), math.ceil(count / _MOST_CHUNKS))
        chunks = math.ceil(count / size)
        examples = (count, size, chunks if chunks >= self._threads else 1)
        steps = [*steps, *map(_bytes, self.outputs + self.scratch)]
        result._write_table(max(chunks, self._threads), examples, steps)
        return result

    def _write_table(self, threads: int, examples: tuple[int, int, int], steps: list[int]) -> None:
        program = self.program
        pairs = [0] * (2 * len(steps))
        pairs[::2] = steps
        for index, array in enumerate(self.outputs + self.scratch, program.operands):
            if (size := _bytes(array)) >= _HUGE_PAGES_FROM:
                pairs[2 * index + 1] = size
        head = (len(steps), program.cells, len(program.kernels), *examples, *pairs)
        self.table = struct.pack(f"{len(head)}q", *head) + self._launches
        self._buffer = ctypes.c_char_p(self.table)
        table = ctypes.c_size_t.from_buffer(self._buffer).value
        self._pack = partial(program.call.pack, table, ctypes.addressof(program.addresses))
        self._enter, self._threads = runtime.entry(), threads

    def run(self, words: Sequence[Word], context: Threads) -> bool:
        if self._threads == 1:
            return self._enter(self._pack(0, 0, 1, *words)) != 0
        return self._enter(self._pack(*context(self._threads), *words)) != 0

    def describe(self, context: Threads) -> str:
        *_, count = context(self._threads)
        return f"{self.summary}, on {count} thread{'s' * (count > 1)}"


def _bytes(array: ArrayInfo) -> int:
    return math.prod(array.shape) * ITEM_SIZES[array.dtype]


def _work(sweep: Sweep) -> int:
    return sweep.units.count * (sweep.row.count if sweep.schedule.passes else 1)


def _chunks(sweep: Sweep, signature: Signature) -> tuple[int, int]:
    """Their count and their units. The shape alone decides these, and so the order of each sum."""
    units = sweep.units.count
    size = math.ceil(units / max(min(_work(sweep) // _SMALLEST_CHUNK, _MOST_CHUNKS), 1))
    size += 0 if signature.lanes == "along" else -size % WIDEST_VECTOR
    return math.ceil(units / size), size
