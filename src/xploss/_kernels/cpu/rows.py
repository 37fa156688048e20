"""Writes the code for the units that one vector holds: their row passes and their results."""

from collections.abc import Callable, Iterable, Mapping

from xploss._graph.nodes import Level, Node, ancestry
from xploss._graph.operations import MATH_FUNCTIONS
from xploss._kernels.cpu.frame import Addresses, Frame, Known
from xploss._kernels.cpu.ir import Carried, Value
from xploss._kernels.cpu.reductions import Reductions
from xploss._kernels.cpu.storage import Place
from xploss._kernels.cpu.tiles import Tile
from xploss._kernels.schedule import RowPass, Schedule
from xploss._plan.stage import ITEM_SIZES

Locate = Callable[[str], Place]
"""Where an array's lanes are, at the current position in the row."""


class UnitGroup:
    """The units from `index` on in the innermost loop: one, `count` of them, or a full vector."""

    def __init__(self, frame: Frame, line: Addresses, index: Value, count: Value | None) -> None:
        self._frame = frame
        self._schedule = frame.signature.schedule
        self._unit_loop = frame.signature.unit_rank - 1
        self._along = frame.signature.lanes == "along"
        self._origins = frame.advance(line, [index], self._unit_loop)
        self._count = count
        self._known: Known = dict(frame.uniforms)
        self._tiles: dict[str, Tile] = {}
        self.mask = None if count is None else frame.first_lanes(count, frame.lanes)

        self._row_sizes = list(frame.row_sizes)
        if self._along:
            last = index.compare("eq", frame.unit_sizes[-1] - 1)
            self._row_sizes[-1] = last.select(
                frame.words[frame.block.last_row_size], frame.row_sizes[-1]
            )

    def emit(self) -> list[Value]:
        """Emits all the work for these units, and returns what they add to each total."""
        schedule = self._schedule
        stored = [name for row_pass in schedule.passes for name in row_pass.stores]
        if self._frame.signature.lanes == "tiled":
            self._load_tiles(stored)

        parking = _parking(schedule, {name: self._frame.access[name].storage for name in stored})
        parked: dict[Node, str] = {}
        for row_pass in schedule.passes:
            self._emit_pass(row_pass, parking, parked)
        for name in stored:
            if name in self._tiles:
                self._tiles[name].unload()

        for name, node in schedule.unit_results.items():
            self._across(name, self._origins).write(*self._evaluate([node]))
        return self._evaluate(total.args[0] for total in schedule.totals)

    def _across(self, name: str, addresses: Addresses) -> Place:
        frame, access = self._frame, self._frame.access[name]
        stride = frame.strides[name][self._unit_loop]
        return Place(access.storage, addresses[name], access.across, stride, frame.lanes, self.mask)

    def _evaluate(self, roots: Iterable[Node]) -> list[Value]:
        """Values that belong to a whole unit."""
        roots = list(roots)
        for node in ancestry(roots, self._known):
            if node.op == "pick":
                self._known[node] = self._pick(*node.args)
        return self._frame.evaluate(
            roots,
            self._known,
            lambda node: self._across(node.detail, self._origins).read(node.dtype),
        )

    def _pick(self, source: Node, position: Node) -> Value:
        frame = self._frame
        needs = ancestry([source], self._known)
        self._evaluate([position, *(node for node in needs if node.level != Level.ELEMENT)])
        index = self._known[position].to("int64")
        # Whatever the graph computed, no address leaves the row.
        index = index.at_least(0).at_most((self._row_sizes[-1] - 1).splat(frame.lanes))

        def read(node: Node) -> Value:
            place, stride = self._across(node.detail, self._origins), frame.strides[node.detail][-1]
            if self._along:
                return place._replace(address=place.address + index.lane(0) * stride).read(
                    node.dtype
                )
            addresses = place.per_lane() + index * stride.splat(frame.lanes)
            return place._replace(address=addresses, step="strided").read(node.dtype)

        return frame.evaluate([source], dict(self._known), read)[0]

    def _load_tiles(self, stored: list[str]) -> None:
        frame, schedule = self._frame, self._schedule
        read = {node for row_pass in schedule.passes for node in row_pass.body}
        dtypes = {name: node.dtype for name, node in schedule.operands.items() if node in read}
        for name, dtype in {**dtypes, **dict.fromkeys(stored, schedule.dtype)}.items():
            if frame.access[name].across != "same" or name in stored:
                self._tiles[name] = Tile(frame, name, dtype, self._origins[name], self._count)
                if name not in stored:
                    self._tiles[name].load()

    def _emit_pass(
        self, row_pass: RowPass, parking: Mapping[Node, str], parked: dict[Node, str]
    ) -> None:
        frame = self._frame
        self._evaluate(row_pass.invariants)
        reductions = Reductions(
            frame.function, row_pass.reductions, frame.lanes, lanes_apart=not self._along
        )
        fetched = {node: name for node, name in parked.items() if node in row_pass.body}
        parked |= {node: parking[node] for node in row_pass.body if node in parking}
        writes = {
            name: node
            for node, name in parked.items()
            if node in row_pass.body and node not in fetched
        }
        writes |= row_pass.stores

        def emit_element(locate: Locate, mask: Value | None, state: Carried) -> Carried:
            def read(node: Node) -> Value:
                return locate(node.detail).read(node.dtype)

            known = self._known | {
                node: locate(name).read(node.dtype) for node, name in fetched.items()
            }
            terms = frame.evaluate((node.args[0] for node in row_pass.reductions), known, read)
            for name, value in zip(
                writes, frame.evaluate(writes.values(), known, read), strict=True
            ):
                locate(name).write(value)
            return reductions.add(state, terms, mask)

        fetching = self._tiles.values() if row_pass is self._schedule.passes[0] else ()
        state = self._loop_over_row(self._origins, 0, reductions.start, emit_element, fetching)
        results = reductions.over_lanes(state) if self._along else reductions.per_lane(state)
        for node, result in zip(row_pass.reductions, results, strict=True):
            result = result.to(node.dtype)
            self._known[node] = result.splat(frame.lanes) if self._along else result

    def _loop_over_row(
        self,
        origins: Addresses,
        loop: int,
        state: Carried,
        body: Callable[[Locate, Value | None, Carried], Carried],
        fetching: Iterable[Tile],
    ) -> Carried:
        frame, size = self._frame, self._row_sizes[loop]
        innermost = loop == len(self._row_sizes) - 1

        def at(index: Value) -> Addresses:
            return frame.advance(origins, [index], self._unit_loop + 1 + loop)

        def step_along(index: Value, count: Value | None, state: Carried) -> Carried:
            addresses, mask = (
                at(index),
                None if count is None else frame.first_lanes(count, frame.lanes),
            )

            def locate(name: str) -> Place:
                access, stride = frame.access[name], frame.strides[name][-1]
                return Place(
                    access.storage, addresses[name], access.along, stride, frame.lanes, mask
                )

            return body(locate, mask, state)

        def step_across(index: Value, state: Carried) -> Carried:
            addresses = at(index)
            if not innermost:
                return self._loop_over_row(addresses, loop + 1, state, body, fetching)
            for tile in fetching:
                tile.prefetch_next(index)

            def locate(name: str) -> Place:
                tile = self._tiles.get(name)
                return tile.column(index) if tile else self._across(name, addresses)

            return body(locate, None, state)

        if innermost and self._along:
            return frame.vector_loop(size.like(0), size, state, step_along)
        return frame.function.loop(0, size, state, step_across)


def _parking(schedule: Schedule, storage: Mapping[str, str]) -> dict[Node, str]:
    """Costly nodes that several passes need, each with a result whose memory holds it till then."""
    free = {
        name: index
        for index, row_pass in enumerate(schedule.passes)
        for name in row_pass.stores
        if ITEM_SIZES[storage[name]] >= ITEM_SIZES[schedule.dtype]
    }
    uses: dict[Node, list[int]] = {}
    for index, row_pass in enumerate(schedule.passes):
        for node in row_pass.body:
            if node.op in MATH_FUNCTIONS and node.dtype == schedule.dtype:
                uses.setdefault(node, []).append(index)

    parking = {}
    for node, passes in uses.items():
        name = next((name for name, stored_in in free.items() if stored_in >= passes[-1]), None)
        if name is not None and len(passes) > 1:
            parking[node] = name
            del free[name]
    return parking
