"""A call whose loops are planned and compiled, so that running it takes little Python."""

import ctypes
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xploss._graph.nodes import Level
from xploss._kernels.cpu import threads
from xploss._kernels.cpu.jit import compile_kernel
from xploss._kernels.cpu.signature import WORD, Block, Signature
from xploss._kernels.geometry import Sweep
from xploss._kernels.sweeps import plan_sweeps
from xploss._plan.stage import FAULT, SCALAR, ArrayInfo, Plan

_SMALLEST_CHUNK = 2**15
"""In elements. Less work than this is not worth claiming apart."""
_MOST_CHUNKS = 256
_CHUNKS_PER_THREAD = 2
_WIDEST_VECTOR = 32

_LANES = {
    "along": "along each row",
    "across": "across neighbouring units",
    "tiled": "across transposed rows",
}


class Host(NamedTuple):
    """What a call needs from the array library."""

    allocator: Callable[[ArrayInfo], Callable[[], tuple[Any, int]]]
    """Gives a function that returns a fresh array of that kind and its address."""
    scalar: Callable[[str], Callable[[float], Any]]
    """Gives a function that makes a scalar result of that dtype."""
    thread_limit: Callable[[], int]


class _Launch:
    """One sweep. Its arrays are found by index in the call's list of words."""

    def __init__(self, sweep: Sweep, index: Mapping[str, int], host: Host) -> None:
        self.signature = signature = Signature.of(sweep)
        block = Block(signature)
        self.kernel = compile_kernel(signature)

        # The chunks depend on the shape alone, and so the order of every sum does.
        units = sweep.units.count
        work = units * (sweep.row.count if sweep.schedule.passes else 1)
        size = math.ceil(units / max(min(work // _SMALLEST_CHUNK, _MOST_CHUNKS), 1))
        size += 0 if signature.lanes == "along" else -size % _WIDEST_VECTOR
        self.chunks = math.ceil(units / size)
        self.most_threads = min(work // (_SMALLEST_CHUNK * _CHUNKS_PER_THREAD), self.chunks)

        words = block.initial_words(sweep, self.chunks, size)
        self.template = struct.pack(f"{len(words)}q", *words)
        self.new_block = (ctypes.c_int64 * len(words)).from_buffer_copy
        self.pack = struct.Struct(block.array_format).pack_into
        self.arguments = [index[name] for name in block.arrays]
        self.allocations = [
            (name, index[name], host.allocator(array))
            for name, array in sweep.results.items()
            if name in block.arrays
        ]
        self.finals = [index[name] for name in sweep.schedule.final_results]
        self.unpack = struct.Struct(f"{block.finals * WORD}x{len(self.finals)}d").unpack_from


class CompiledCall:
    """The kernels of a plan, for operands with these shapes, dtypes and strides.

    Raises `NotFusableError` if there can be none.
    """

    def __init__(
        self, plan: Plan, names: Sequence[str], given: Mapping[str, ArrayInfo], host: Host
    ) -> None:
        sweeps = plan_sweeps(plan, given)
        self.results = {name: array for sweep in sweeps for name, array in sweep.results.items()}
        extras = {**plan.constants, **dict.fromkeys([*plan.positions, *self.results], 0)}
        index = {name: position for position, name in enumerate([*names, *extras])}
        self._extra_words = list(extras.values())
        self._fault = index.get(FAULT)
        self._thread_limit = host.thread_limit

        finals: set[str] = set()
        self._launches = []
        for sweep in sweeps:
            # A final result reaches the next kernel as a number.
            scalars = {name: ArrayInfo((), SCALAR) for name in sweep.operands if name in finals}
            sweep = sweep._replace(operands={**sweep.operands, **scalars})
            self._launches.append(_Launch(sweep, index, host))
            finals |= {
                name for name, level in sweep.schedule.levels.items() if level == Level.FINAL
            }
        self._outputs = [
            (index[name], host.scalar(plan.dtype) if name in finals else None)
            for name in plan.outputs
        ]

    def run(
        self, words: list[Any], reused: Mapping[str, tuple[Any, int]] | None = None
    ) -> tuple[Any, ...] | None:
        """The outputs, or None if an input was outside its domain.

        `words` has each operand's address, or its value if it is a float. It is extended.
        `reused` has arrays and their addresses, to use for results instead of fresh ones.
        """
        words += self._extra_words
        arrays = {}
        for launch in self._launches:
            for name, index, allocate in launch.allocations:
                arrays[index], words[index] = (reused and reused.get(name)) or allocate()
            block = launch.new_block(launch.template)
            launch.pack(block, 0, *[words[index] for index in launch.arguments])
            if launch.most_threads > 1 and (count := self._threads(launch)) > 1:
                threads.run_shared(launch.kernel, block, launch.chunks, count)
            else:
                launch.kernel(block, 0, 0)
            for index, value in zip(launch.finals, launch.unpack(block), strict=False):
                words[index] = value
        if self._fault is not None and words[self._fault]:
            return None
        return tuple([wrap(words[i]) if wrap else arrays[i] for i, wrap in self._outputs])

    def _threads(self, launch: _Launch) -> int:
        return max(min(launch.most_threads, self._thread_limit(), threads.available_cpus()), 1)

    def __str__(self) -> str:
        main = max(self._launches, key=lambda launch: (launch.chunks, len(launch.arguments)))
        count = self._threads(main)
        return (
            f"a fused CPU kernel in {main.signature.schedule.dtype}, with vectors "
            f"{_LANES[main.signature.lanes]}, on {count} thread{'s' * (count > 1)}"
        )
