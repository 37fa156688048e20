"""What a CUDA kernel is specialised on, and the grid that it runs in."""

import math
from typing import Literal, NamedTuple

from xploss._cache import cached
from xploss._graph.nodes import Graph, Level, Node
from xploss._graph.primitives import Lowering, expand
from xploss._graph.symbolic import Symbol, SymbolicNamespace
from xploss._kernels.geometry import Loops, Sweep
from xploss._kernels.long_rows import Cutting
from xploss._kernels.schedule import Schedule
from xploss._plan.stage import ITEM_SIZES, POSITION, SCALAR
from xploss.special._elementwise import multiply_add, polynomial

Team = Literal["Grid", "Thread", "Warp", "Block"]
"""The threads that share a row. Without rows, the whole `Grid` shares the units."""

WARP_SIZE = 32
MULTIPROCESSORS = 148
"""How many blocks occupy a GPU. An H100 has 132 multiprocessors, and a B200 has 148."""
CUTTING = Cutting(fewest_units=MULTIPROCESSORS)
LARGEST_FINISHING_BLOCK = 1024

_LOAD_BYTES = 16
_MOST_WIDE_ARRAYS = 8
_LONGEST_ROW_OF_A_THREAD = 32
_LONGEST_ROW_OF_A_WARP = 2048
_ROWS_THAT_FILL_A_GPU = 8192
_LONGEST_LIGHT_PASS = 40
_SPANS_PER_THREAD = 2
_MOST_BLOCKS = 8192


class Access(NamedTuple):
    """How a kernel reaches one array."""

    name: str
    storage: str
    level: Level
    contiguous: bool
    """Whether its elements are adjacent in memory over all the loops that the team divides up."""


class Signature(NamedTuple):
    """All that source code depends on. It holds no size, stride or address."""

    schedule: Schedule
    team: Team
    unit_rank: int
    row_rank: int
    ragged: bool
    """Whether the units are the parts of long rows, of which the last is shorter."""
    width: int
    """How many neighbouring elements a thread loads at once."""
    arrays: tuple[Access, ...]
    extents: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def of(cls, sweep: Sweep) -> "Signature":
        team, schedule = _team(sweep), sweep.schedule
        units, row = trimmed(sweep.units), row_of(sweep)
        shared, shared_level = (units, Level.UNIT) if team == "Grid" else (row, Level.ELEMENT)
        levels = {name: node.level for name, node in schedule.operands.items()}
        levels |= schedule.levels
        if sweep.extents:
            strided = tuple(Access(k, x.dtype, levels[k], False) for k, x in sweep.arrays.items())
            ranks = len(units.sizes), len(row.sizes)
            return cls(schedule, "Block", *ranks, False, 1, strided, sweep.extents)
        arrays = []
        for name, array in sweep.arrays.items():
            walked = levels[name] == shared_level and array.dtype not in (SCALAR, POSITION)
            contiguous = walked and _is_contiguous(shared, name, ITEM_SIZES[array.dtype])
            arrays.append(Access(name, array.dtype, levels[name], contiguous))
        return cls(
            lowered(schedule, team in ("Warp", "Block")),
            team,
            len(units.sizes),
            len(row.sizes),
            sweep.last_row_size != row.sizes[-1],
            1 if team == "Thread" else _width([a for a in arrays if a.level == shared_level]),
            tuple(arrays),
        )

    @property
    def streams_rows(self) -> bool:
        """Whether memory sets the speed, as blocks do little work on long rows of one array.

        Such a kernel gets large blocks. Fewer rows are then in use at once, so they stay in the
        cache between passes.
        """
        loads = sum(a.contiguous and a.name not in self.schedule.results for a in self.arrays)
        light = all(len(row_pass.body) <= _LONGEST_LIGHT_PASS for row_pass in self.schedule.passes)
        return self.team == "Block" and self.width > 1 and loads == 1 and light

    @property
    def runs(self) -> int:
        """How many loads of each array a thread has in flight, and then treats as one pack."""
        return 2 if self.streams_rows else 1

    @property
    def launch_bounds(self) -> tuple[int, int]:
        """The most threads in a block, and how many such blocks the registers must allow at once.

        If the number of blocks is not given, the assembler spills registers to fit one block more.
        """
        return (512, 2) if self.streams_rows else (256, 1)

    def grid(self, sweep: Sweep) -> tuple[int, int]:
        """The number of blocks, and the number of threads in each.

        Both depend on the shape alone and not on the GPU, so every GPU adds up a sum in the same
        order.
        """
        units, per_thread = sweep.units.count, self.width * self.runs * _SPANS_PER_THREAD
        largest, _ = self.launch_bounds
        if self.team == "Block":
            threads = whole_warps(
                sweep.length if self.extents else math.ceil(sweep.row.count / per_thread), largest
            )
            return min(units, _MOST_BLOCKS), threads
        wanted = {"Grid": math.ceil(units / per_thread), "Thread": units, "Warp": units * WARP_SIZE}
        threads = whole_warps(wanted[self.team], largest)
        if self.team == "Warp":  # smaller blocks spread a few rows over more multiprocessors
            warps = max(units // MULTIPROCESSORS, _LONGEST_ROW_OF_A_WARP // sweep.row.count)
            threads = min(threads, warps * WARP_SIZE)
        return min(math.ceil(wanted[self.team] / threads), _MOST_BLOCKS), threads


def whole_warps(threads: int, largest: int) -> int:
    """The size of a block for this many threads."""
    return min(threads + -threads % WARP_SIZE, largest)


def trimmed(loops: Loops) -> Loops:
    """`loops` without its outer loops of one step, each of which would cost a thread a division."""
    first = next((i for i, size in enumerate(loops.sizes) if size > 1), len(loops.sizes) - 1)
    return Loops(loops.sizes[first:], {name: s[first:] for name, s in loops.strides.items()})


def row_of(sweep: Sweep) -> Loops:
    """The loops of a row, as a kernel is given them."""
    return sweep.row if sweep.extents else trimmed(sweep.row)


def _team(sweep: Sweep) -> Team:
    if not sweep.schedule.passes:
        return "Thread" if sweep.schedule.picks else "Grid"
    # Where rows are not innermost in memory, a thread per row makes neighbouring threads read
    # neighbouring addresses.
    side_by_side = not sweep.rows_are_innermost and sweep.units.count >= _ROWS_THAT_FILL_A_GPU
    if side_by_side or sweep.row.count <= _LONGEST_ROW_OF_A_THREAD:
        return "Thread"
    return "Warp" if sweep.row.count <= _LONGEST_ROW_OF_A_WARP else "Block"


def _is_contiguous(loops: Loops, name: str, item_size: int) -> bool:
    return all(
        stride == item_size * math.prod(loops.sizes[loop + 1 :])
        for loop, stride in enumerate(loops.strides[name])
    )


def _width(walked: list[Access]) -> int:
    """How many elements a thread loads at once: 128 bits of the narrowest float dtype.

    It is 1 if the first array is not contiguous, and half as many if registers would run out.
    """
    if not walked or not walked[0].contiguous:
        return 1
    sizes = [ITEM_SIZES[a.storage] for a in walked if a.contiguous and "float" in a.storage]
    load = _LOAD_BYTES // 2 if len(walked) > _MOST_WIDE_ARRAYS else _LOAD_BYTES
    return load // min(sizes, default=ITEM_SIZES["float32"])


SOFTMAX_TERM = "softmax_term"
"""The operation that marks an element as a term of the prelude's `OnlineSoftmax`. Only a `sum` node
reads it, and that node's `detail` names the result that it wants: "total" or "rest"."""


@cached(lambda schedule: schedule.size)
def lowered(schedule: Schedule, shares_rows: bool) -> Schedule:
    """A schedule with the same results, in which some primitives have a form that suits a GPU.

    If threads share a row, each softmax's statistics take one pass and not two. The sum of
    exponentials is kept beside a running maximum, and rescaled whenever that rises.
    """
    lowerings: dict[str, Lowering] = {"_log1p_of_decay": _log1p_up_to_one}
    if shares_rows:
        lowerings["_softmax_statistics"] = _statistics
    results = expand(schedule.traced, lowerings, kept=["multiply_add"])
    return Schedule(results, schedule.levels, schedule.dtype)


_LOG1P_TERMS = [0.0053648106, -0.03006574, 0.079204455, -0.13753796, 0.19153652, -0.24857163]
_LOG1P_TERMS += [0.33321324, -0.49999648]
"""The minimax polynomial for (log(1 + x) − x) / x² from 0 to 1. It gives log1p within 0.34 eps."""


def _log1p_up_to_one(graph: Graph, x: Node) -> list[Node] | None:
    """A third of the instructions of CUDA's `log1pf`, which must take any number."""
    if x.dtype != "float32":
        return None
    xp = SymbolicNamespace(x.dtype, row_rank=1, graph=graph)
    decay = Symbol(xp, x)
    return [multiply_add(xp, polynomial(decay, _LOG1P_TERMS) * decay, decay, decay).node]


def _statistics(graph: Graph, x: Node) -> list[Node] | None:
    if x.level != Level.ELEMENT:
        return None
    term = graph.node(SOFTMAX_TERM, (x,), x.dtype, Level.ELEMENT)
    sums = [graph.node("sum", (term,), x.dtype, Level.UNIT, name) for name in ("total", "rest")]
    return [graph.node("max", (x,), x.dtype, Level.UNIT), *sums]
