"""What a CPU kernel is specialised on, and the layout of the arguments that give it the rest."""

from typing import Literal, NamedTuple

from xploss._graph.nodes import Level
from xploss._kernels.geometry import Step, Sweep
from xploss._kernels.schedule import Schedule
from xploss._plan.stage import ITEM_SIZES

Lanes = Literal["along", "across", "tiled"]
"""What the lanes of a vector hold: neighbours along one row, or one element of each of several
units. `tiled` is `across` for short rows, which are first transposed into a tile on the stack."""

LONGEST_TILED_ROW = 64
WIDEST_VECTOR = 32
STACK_BUFFER_ELEMENTS = 4096
"""The size of a stack buffer, which holds one spilled value for each element of a group's rows."""
_SHORT_LOOPS = (4, 8, 127)
_NARROW_TILES = (4, 7, 8, 15, 16)
"""Bounds on the length of a tiled row, each with its own kernel. Rows of 5 to 7 and of 9 to 15
elements are kept apart from those of 8 and 16, because they are copied in narrower blocks."""


class Access(NamedTuple):
    """How a kernel steps through one array: `across` units, and `along` a row.

    A direction in which the kernel never loads a vector is given as `"same"`.
    """

    name: str
    storage: str
    across: Step
    along: Step


class Signature(NamedTuple):
    """All that machine code depends on. It holds no size, stride or address."""

    schedule: Schedule
    lanes: Lanes
    loop_size: int
    """A bound on the size of the innermost axis, if that axis is short at any batch size, or else
    0."""
    has_stack_buffers: bool
    """Whether the rows are short enough for their values to be spilled to the stack."""
    unit_rank: int
    row_rank: int
    arrays: tuple[Access, ...]
    extents: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def of(cls, sweep: Sweep) -> "Signature":
        ranks = len(sweep.units.sizes), len(sweep.row.sizes)
        if sweep.extents:
            anyhow = (Access(k, x.dtype, "strided", "strided") for k, x in sweep.arrays.items())
            return cls(sweep.schedule, "along", 0, False, *ranks, tuple(anyhow), sweep.extents)
        lanes: Lanes = "across"
        if sweep.rows_are_innermost:
            whole = sweep.row.count == sweep.row.sizes[-1] == sweep.last_row_size
            lanes = "tiled" if whole and sweep.row.count <= LONGEST_TILED_ROW else "along"
        along_rows = element_arrays(sweep.schedule) if lanes == "along" else []
        arrays = tuple(
            Access(
                name,
                array.dtype,
                "same" if name in along_rows else sweep.step(name, sweep.units),
                "same" if lanes == "across" else sweep.step(name, sweep.row),
            )
            for name, array in sweep.arrays.items()
        )
        smallest_group = sweep.row.count * (1 if lanes == "along" else WIDEST_VECTOR)
        fits_stack = ranks[1] == 1 and smallest_group <= STACK_BUFFER_ELEMENTS
        return cls(sweep.schedule, lanes, _loop_size(sweep, lanes), fits_stack, *ranks, arrays)

    @property
    def walked(self) -> list[Access]:
        """The arrays other than the final results, which are written once after all the loops."""
        return [access for access in self.arrays if access.name not in self.schedule.final_results]

    def widths(self, vector_bytes: int) -> tuple[int, int]:
        """The number of lanes in a vector of units, and in a vector of the innermost loop.

        A vector is two registers wide, to hide latency, unless the loop is too short to fill them.
        """
        register = vector_bytes // ITEM_SIZES[self.schedule.dtype]
        is_short = self.loop_size and self.lanes != "tiled"
        lanes = min(register, self.loop_size) if is_short else 2 * register
        return register if self.lanes == "along" else lanes, lanes


def element_arrays(schedule: Schedule) -> list[str]:
    """The operands and results that may change along a row."""
    levels = {name: node.level for name, node in schedule.operands.items()} | dict(schedule.levels)
    return [name for name, level in levels.items() if level == Level.ELEMENT]


def _loop_size(sweep: Sweep, lanes: Lanes) -> int:
    if lanes == "tiled":
        return next((bound for bound in _NARROW_TILES if sweep.row.count <= bound), 0)
    size = (sweep.row if lanes == "along" else sweep.units).sizes[-1]
    # If one loop runs over all the units, its length is the batch size, on which the choice of
    # kernel must not depend. So only a loop that is nested in another can count as short.
    repeats = any(
        node.level == Level.UNIT and sweep.step(name, sweep.units) == "same"
        for name, node in sweep.schedule.operands.items()
    )
    nested = lanes == "along" or repeats or sweep.units.count > size
    return next((bound for bound in _SHORT_LOOPS if nested and size <= bound), 0)


class Block:
    """The layout of a kernel's *argument block*: the index of each 64-bit word in it.

    The block holds the arrays (an address each, or a float for a scalar), the address of the
    workspace, the geometry, and one record per chunk with its share of each total.
    """

    def __init__(self, signature: Signature) -> None:
        self.arrays = {access.name: index for index, access in enumerate(signature.arrays)}
        self.workspace, self.workspace_size = len(self.arrays), len(self.arrays) + 1
        self.chunks, self.chunk_size, self.last_row_size, self.length, self.sizes = range(
            len(self.arrays) + 2, len(self.arrays) + 7
        )
        rank = signature.unit_rank + signature.row_rank
        self.strides = {
            name: self.sizes + rank * (1 + index) for name, index in self.arrays.items()
        }
        self.records = self.sizes + rank * (1 + len(self.arrays))
        self.record_size = len(signature.schedule.totals)

    def geometry(self, sweep: Sweep, chunks: int, chunk_size: int, workspace: int) -> list[int]:
        """The kernel arguments that lie between the addresses and the records.

        `workspace` is the size of each worker's workspace, in bytes.
        """
        words = [workspace, chunks, chunk_size, sweep.last_row_size, sweep.length]
        words += sweep.units.sizes + sweep.row.sizes
        for name in self.arrays:
            words += sweep.units.strides[name] + sweep.row.strides[name]
        return words
