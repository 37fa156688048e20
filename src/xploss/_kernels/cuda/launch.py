"""A call whose grids and arguments are planned, so that launching it takes little Python."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xploss._kernels.cuda import arguments, emit
from xploss._kernels.cuda.signature import LARGEST_FINISHING_BLOCK, Signature, whole_warps
from xploss._kernels.geometry import Sweep
from xploss._kernels.sweeps import plan_sweeps
from xploss._plan.stage import ITEM_SIZES, ArrayInfo, Plan

Kernel = Callable[[tuple[int], tuple[int], tuple[np.ndarray]], None]
"""Takes a grid, a block and arguments, as `cupy.RawKernel` does."""


class Gpu(NamedTuple):
    """What a call needs from the array library. Both work on the current device and stream."""

    allocator: Callable[[ArrayInfo], Callable[[], tuple[Any, int]]]
    """Gives a function that returns a fresh array of that kind and its address."""
    load: Callable[[str, tuple[str, ...]], Sequence[Kernel]]
    """Compiles source, and gives the kernels of these names."""


class _Launch:
    """One sweep. Its arrays are found by index in the call's list of words."""

    def __init__(self, sweep: Sweep, index: Mapping[str, int], gpu: Gpu) -> None:
        self.signature = signature = Signature.of(sweep)
        blocks, threads = signature.grid(sweep)
        self.work = sweep.units.count * sweep.row.count * len(signature.arrays)

        words = arguments.fixed_words(signature, sweep, blocks)
        self._fixed = struct.pack(f"{len(words)}q", *words)
        self._changing = struct.Struct(arguments.changing_format(signature))
        self._struct_dtype = np.dtype((np.void, self._changing.size + len(self._fixed)))
        self._arrays = [index[access.name] for access in signature.arrays]
        self._results = [(index[name], gpu.allocator(x)) for name, x in sweep.results.items()]

        kernels = gpu.load(emit.source([signature]), emit.kernel_names(signature))
        self._kernels = [(kernels[0], (blocks,), (threads,))]
        self._allocate_shares = None
        if totals := len(signature.schedule.totals):
            shares = ArrayInfo((totals * blocks,), "float64", (ITEM_SIZES["float64"],))
            self._allocate_shares = gpu.allocator(shares)
            if blocks > 1:
                finishers = whole_warps(blocks, LARGEST_FINISHING_BLOCK)
                self._kernels.append((kernels[1], (1,), (finishers,)))

    def run(self, words: list[Any], arrays: dict[int, Any]) -> None:
        for index, allocate in self._results:
            arrays[index], words[index] = allocate()
        # Freed on return, which is safe: a memory pool gives it only to later work on this stream.
        _shares, address = self._allocate_shares() if self._allocate_shares else (None, 0)
        packed = self._changing.pack(*[words[index] for index in self._arrays], address)
        # CuPy passes a NumPy array of one element by value.
        argument = np.frombuffer(packed + self._fixed, self._struct_dtype)
        for kernel, grid, block in self._kernels:
            kernel(grid, block, (argument,))


class CompiledCall:
    """The kernels of a plan, for operands with these shapes, dtypes and strides.

    Raises `NotFusableError` if there can be none.
    """

    def __init__(
        self, plan: Plan, names: Sequence[str], given: Mapping[str, ArrayInfo], gpu: Gpu
    ) -> None:
        sweeps = plan_sweeps(plan, given)
        made = [*plan.positions, *(name for sweep in sweeps for name in sweep.results)]
        self._extra_words = [*plan.constants.values(), *[0] * len(made)]
        index = {name: i for i, name in enumerate([*names, *plan.constants, *made])}
        self._launches = [_Launch(sweep, index, gpu) for sweep in sweeps]
        self._outputs = [index[name] for name in plan.outputs]

    def run(self, words: list[Any]) -> tuple[Any, ...]:
        """Queues the kernels, and returns the arrays that they will fill.

        `words` has each operand's address, or its value if it is a float. It is extended.
        """
        words += self._extra_words
        arrays: dict[int, Any] = {}
        for launch in self._launches:
            launch.run(words, arrays)
        return tuple([arrays[index] for index in self._outputs])

    def __str__(self) -> str:
        main = max(self._launches, key=lambda launch: launch.work).signature
        return f"a fused CUDA kernel in {main.schedule.dtype}, with {emit.LOOP_SHAPES[main.team]}"
