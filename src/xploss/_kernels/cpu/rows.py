"""Writes the code for the units that one vector holds: their row passes and their results."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from xploss._graph.nodes import Level, Node, ancestry
from xploss._kernels.cpu.frame import Addresses, Frame, Known
from xploss._kernels.cpu.guessing import find_guess
from xploss._kernels.cpu.ir import Carried, Type, Value
from xploss._kernels.cpu.reductions import Reductions
from xploss._kernels.cpu.signature import STACK_BUFFER_ELEMENTS, element_arrays
from xploss._kernels.cpu.spilling import Spills, SpillSlot, plan_spills
from xploss._kernels.cpu.storage import Place
from xploss._kernels.cpu.tiles import Tile
from xploss._kernels.schedule import RowPass
from xploss._plan.stage import ITEM_SIZES, POSITION

_GROUP_ELEMENTS = STACK_BUFFER_ELEMENTS // 2
_LONGEST_PREFETCHED_ROW = 2**15
_VECTORS_AHEAD = 4


class Position(NamedTuple):
    """One step of a pass over rows, as `walk_across` and `walk_along` give it to a `Visit`."""

    frame: Frame
    invariants: Known
    locate: Callable[[str], Place]
    """Where an array's lanes are."""
    offset: Value
    """This step's index into a stack buffer: the lanes of all earlier steps, if rows have one
    axis."""
    is_rest: bool
    """Whether this step handles the elements that are left over after the whole vectors."""


Visit = Callable[[Position], Sequence[Value]]
"""Emits a pass's work at one position, and returns what that adds to each reduction."""


@dataclass(frozen=True)
class Units:
    """The units from `index` on in the innermost loop: `count` of them, or a full vector."""

    frame: Frame
    origins: Addresses
    index: Value
    count: Value | None
    mask: Value | None

    def place(self, name: str, addresses: Addresses) -> Place:
        """Where an array's lanes are, if each is one unit's."""
        frame, access = self.frame, self.frame.access[name]
        stride = frame.strides[name][frame.unit_loop]
        return Place(access.storage, addresses[name], access.across, stride, frame.lanes, self.mask)

    def prefetch(self, name: str, addresses: Addresses) -> None:
        """Prefetches an array's elements for the units a few vectors ahead."""
        place = self.place(name, addresses)
        if place.step == "dense":
            place.prefetch(place.stride * (_VECTORS_AHEAD * place.lanes))


def walk_across(
    units: Units, tiles: Mapping[str, Tile], row_pass: RowPass, known: Known, visit: Visit
) -> Carried:
    """Emits a pass over all rows at once, each in its own lane. Returns each reduction's result."""
    frame = units.frame
    is_tiled = frame.signature.lanes == "tiled"
    is_rest = not is_tiled and units.mask is not None
    steps = frame.signature.loop_size if is_tiled else 0
    reductions = Reductions(
        frame.function, row_pass.reductions, frame.lanes, lanes_apart=True, steps=steps
    )

    def step(origins: Addresses, index: Value, state: Carried) -> Carried:
        addresses = frame.advance(origins, [index], frame.element_loop)
        for tile in tiles.values() if row_pass is frame.signature.schedule.passes[0] else ():
            tile.prefetch_next(index)
        for name in () if is_tiled else _prefetched(frame, row_pass):
            units.prefetch(name, addresses)

        def locate(name: str) -> Place:
            return tiles[name].column(index) if name in tiles else units.place(name, addresses)

        terms = visit(Position(frame, known, locate, index * frame.lanes, is_rest))
        return reductions.add(state, terms, None)

    def emit_run(origins: Addresses, state: Carried) -> Carried:
        return frame.function.loop(0, frame.row_sizes[-1], state, partial(step, origins))

    return reductions.per_lane(_for_each_run(frame, units.origins, reductions.start, emit_run))


def walk_along(units: Units, row_pass: RowPass, known: Known, visit: Visit) -> Carried:
    """Emits a pass over one row after another. Returns each reduction, with a lane for each row.

    No row's work depends on the row before it, and the work between two passes is done once for all
    the rows.
    """
    group, count = units.frame, units.count
    assert count is not None
    frame, function = group.with_lanes(group.row_lanes), group.function
    reductions = Reductions(function, row_pass.reductions, frame.lanes, lanes_apart=False)
    is_near = (_padded_row(frame) <= _LONGEST_PREFETCHED_ROW).to("int64")
    ahead = {
        name: frame.strides[name][frame.unit_loop] * count * is_near
        for name in _prefetched(frame, row_pass)
    }

    def emit_row(row: Value, results: Carried) -> Carried:
        invariants = {
            node: known[node].lane(row if node.level == Level.UNIT else 0).splat(frame.lanes)
            for node in row_pass.invariants
            if node.op != "constant"
        }
        is_last = (units.index + row).compare("eq", frame.unit_sizes[-1] - 1)
        size = is_last.select(frame.words[frame.block.last_row_size], frame.row_sizes[-1])
        offset = row * _padded_row(frame)

        def step(origins: Addresses, index: Value, count: Value | None, state: Carried) -> Carried:
            addresses = frame.advance(origins, [index], frame.element_loop)
            mask = None if count is None else frame.first_lanes(count, frame.lanes)

            def locate(name: str) -> Place:
                access, stride = frame.access[name], frame.strides[name][-1]
                return Place(
                    access.storage, addresses[name], access.along, stride, frame.lanes, mask
                )

            for name, distance in ahead.items():
                locate(name).prefetch(distance)
            terms = visit(Position(frame, invariants, locate, offset + index, mask is not None))
            return reductions.add(state, terms, mask)

        def emit_run(origins: Addresses, state: Carried) -> Carried:
            return frame.vector_loop(size.like(0), size, state, partial(step, origins))

        origins = frame.advance(units.origins, [row], frame.unit_loop)
        found = reductions.over_lanes(_for_each_run(frame, origins, reductions.start, emit_run))
        done = frame.first_lanes(row, group.lanes)  # idle lanes repeat the last row
        return [
            done.select(old, new.to(old.type.dtype).splat(group.lanes))
            for old, new in zip(results, found, strict=True)
        ]

    start = [function.constant(Type(node.dtype, group.lanes), 0) for node in row_pass.reductions]
    return function.loop(0, count, start, emit_row)


def group_size(frame: Frame) -> Value:
    """How many rows `walk_along` takes: as many as stay in the nearest caches between passes."""
    row = _padded_row(frame)
    return (row.like(_GROUP_ELEMENTS) // row).at_least(1).at_most(frame.lanes)


def _padded_row(frame: Frame) -> Value:
    """The length of a row, with its innermost axis rounded up to whole vectors."""
    *outer, size = frame.row_sizes
    size += (0 - size) & (frame.row_lanes - 1)
    for length in outer:
        size *= length
    return size


def _prefetched(frame: Frame, row_pass: RowPass) -> list[str]:
    """The arrays whose next rows are fetched during this pass.

    The first pass is short, and busy reading the current row. So it prefetches only the results,
    and the operands are prefetched in the second pass.
    """
    schedule = frame.signature.schedule
    second = schedule.passes[:2][-1]
    return [
        name
        for name in element_arrays(schedule)
        if row_pass is (second if name in schedule.operands else schedule.passes[0])
        and "dense" in (frame.access[name].along, frame.access[name].across)
        and frame.access[name].storage != POSITION
    ]


def _for_each_run(
    frame: Frame,
    origins: Addresses,
    state: Carried,
    body: Callable[[Addresses, Carried], Carried],
    axis: int = 0,
) -> Carried:
    """Loops over all of a row's axes but the innermost."""
    if axis == len(frame.row_sizes) - 1:
        return body(origins, state)

    def step(index: Value, state: Carried) -> Carried:
        moved = frame.advance(origins, [index], frame.unit_loop + 1 + axis)
        return _for_each_run(frame, moved, state, body, axis + 1)

    return frame.function.loop(0, frame.row_sizes[axis], state, step)


class Way(NamedTuple):
    """One way to compute a group of units. The schedule is that of the frame."""

    frame: Frame
    spills: Sequence[Spills]
    totals: Sequence[Node]
    missed: Node | None = None
    """For a way that guesses, whether it is wrong for a row."""


def ways_for(frame: Frame) -> list[Way]:
    """The way that is always right, and then any quicker one that guesses."""
    ways = [Way(frame, plan_spills(frame.signature), frame.signature.schedule.totals)]
    if guess := find_guess(frame.signature.schedule):
        frame = frame.with_schedule(guess.schedule)
        ways.append(Way(frame, plan_spills(frame.signature), guess.totals, guess.missed))
    return ways


class UnitGroup:
    """The units from `index` on in the innermost loop: `count` of them, or a full vector."""

    def __init__(self, way: Way, line: Addresses, index: Value, count: Value | None) -> None:
        frame = way.frame
        self._origins = frame.advance(line, [index], frame.unit_loop)
        self._tiles: dict[str, Tile] = {}
        self.mask = None if count is None else frame.first_lanes(count, frame.lanes)
        self._units = Units(frame, self._origins, index, count, self.mask)
        self._begin(way)

    def _begin(self, way: Way) -> None:
        self._way, self._frame, self._schedule = way, way.frame, way.frame.signature.schedule
        self._known: Known = dict(way.frame.uniforms)
        self._units = replace(self._units, frame=way.frame)
        self._passes = list(zip(self._schedule.passes, way.spills, strict=True))
        """Those that are still to be emitted."""

    def emit(self, guessing: Way | None = None) -> list[Value]:
        """Emits all the work for these units, and returns what they add to each total."""
        schedule = self._schedule
        stored = [name for row_pass in schedule.passes for name in row_pass.stores]
        if self._frame.signature.lanes == "tiled":
            self._load_tiles(stored)
            for name in schedule.operands:
                if name not in self._tiles:  # a CPU's own prefetcher may not follow masked loads
                    self._units.prefetch(name, self._origins)
        values = self._try(guessing) if guessing else self._finish()
        for name in stored:
            if name in self._tiles:
                self._tiles[name].unload()
        for name, value in zip(schedule.unit_results, values, strict=False):
            self._place(name).write(value, None if schedule.passes else self._frame.streams)
        return list(values[len(schedule.unit_results) :])

    def _try(self, guessing: Way) -> Carried:
        """As `_finish`, by a way that guesses, until it turns out to be wrong for any row."""
        assert guessing.missed is not None
        attempt = copy.copy(self)
        attempt._begin(guessing)
        for _ in range(guessing.missed.depth):
            attempt._emit_pass(*attempt._passes.pop(0))
        (missed,) = attempt._evaluate([guessing.missed])
        wrong = (missed & self.mask if self.mask else missed).any()
        return self._frame.function.choose_many(~wrong, attempt._finish, self._finish)

    def _finish(self) -> Carried:
        """Emits the passes that are left. Returns the units' results, then the totals' terms."""
        for row_pass, spills in self._passes:
            self._emit_pass(row_pass, spills)
        schedule = self._schedule
        roots = [*schedule.unit_results.values(), *(total.args[0] for total in self._way.totals)]
        if schedule.passes or schedule.picks or self.mask is not None:
            return self._evaluate(roots)
        return self._frame.evaluate_body(roots, self._known, self._read)

    def _read(self, node: Node) -> Value:
        return self._place(node.detail).read(node.dtype)

    def _place(self, name: str) -> Place:
        return self._units.place(name, self._origins)

    def _evaluate(self, roots: Iterable[Node]) -> list[Value]:
        """Emits nodes that have one value for a whole unit, and returns their values."""
        roots = list(roots)
        for node in ancestry(roots, self._known):
            if node.op == "pick":
                self._known[node] = self._pick(*node.args)
        return self._frame.evaluate(roots, self._known, self._read)

    def _pick(self, source: Node, position: Node) -> Value:
        frame = self._frame
        needs = ancestry([source], self._known)
        self._evaluate([position, *(node for node in needs if node.level != Level.ELEMENT)])
        index = self._known[position].to("int64")
        # The index is clamped, so that no value from the graph can address memory beyond the row.
        index = index.at_least(0).at_most((frame.row_sizes[-1] - 1).splat(frame.lanes))

        def read(node: Node) -> Value:
            place, strides = self._place(node.detail), frame.strides[node.detail]
            addresses = place.per_lane() + index * strides[-1].splat(frame.lanes)
            return place._replace(address=addresses, step="strided").read(node.dtype)

        return frame.evaluate([source], dict(self._known), read)[0]

    def _load_tiles(self, stored: list[str]) -> None:
        frame, schedule, count = self._frame, self._schedule, self._units.count
        assert count is not None
        read = {node for row_pass in schedule.passes for node in row_pass.body}
        dtypes = {name: node.dtype for name, node in schedule.operands.items() if node in read}
        for name, dtype in {**dtypes, **dict.fromkeys(stored, schedule.dtype)}.items():
            if frame.access[name].across != "same" or name in stored:
                self._tiles[name] = Tile(frame, name, dtype, self._origins[name], count)
                if name not in stored:
                    self._tiles[name].load()

    def _emit_pass(self, row_pass: RowPass, spills: Spills) -> None:
        dtype = self._schedule.dtype
        self._evaluate(row_pass.invariants)

        def visit(at: Position) -> list[Value]:
            def locate(slot: SpillSlot) -> Place:
                if isinstance(slot, str):
                    return at.locate(slot)
                buffer = at.frame.function.allocate(
                    STACK_BUFFER_ELEMENTS * ITEM_SIZES[dtype], f"spill{slot}"
                )
                address = buffer + at.offset * ITEM_SIZES[dtype]
                return Place(dtype, address, "dense", address, at.frame.lanes)

            def read(node: Node) -> Value:
                return at.locate(node.detail).read(node.dtype)

            known = at.invariants | {n: locate(x).read(dtype) for n, x in spills.reloaded.items()}
            writes = [*spills.spilled.items(), *row_pass.stores.items()]
            terms = [node.args[0] for node in row_pass.reductions]
            evaluate = at.frame.evaluate if at.is_rest else at.frame.evaluate_body
            values = evaluate([*(node for _, node in writes), *terms], known, read)
            for (slot, _), value in zip(writes, values, strict=False):
                locate(slot).write(value)
            return list(values[len(writes) :])

        if self._frame.signature.lanes == "along":
            results = walk_along(self._units, row_pass, self._known, visit)
        else:
            results = walk_across(self._units, self._tiles, row_pass, self._known, visit)
        for node, result in zip(row_pass.reductions, results, strict=True):
            self._known[node] = result.to(node.dtype)
