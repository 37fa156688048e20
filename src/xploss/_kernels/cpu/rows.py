"""Writes the code for the units that one vector holds: their row passes and their results."""

from collections.abc import Iterable, Sequence

from xploss._graph.nodes import Level, Node, ancestry
from xploss._kernels.cpu.frame import Addresses, Frame, Known
from xploss._kernels.cpu.ir import Value
from xploss._kernels.cpu.parking import Parking, Spot
from xploss._kernels.cpu.signature import SHELF_ELEMENTS
from xploss._kernels.cpu.storage import Place
from xploss._kernels.cpu.tiles import Tile
from xploss._kernels.cpu.walks import Position, Units, walk_across, walk_along
from xploss._kernels.schedule import RowPass
from xploss._plan.stage import ITEM_SIZES


class UnitGroup:
    """The units from `index` on in the innermost loop: `count` of them, or a full vector."""

    def __init__(self, frame: Frame, line: Addresses, index: Value, count: Value | None) -> None:
        self._frame = frame
        self._schedule = frame.signature.schedule
        self._origins = frame.advance(line, [index], frame.unit_loop)
        self._known: Known = dict(frame.uniforms)
        self._tiles: dict[str, Tile] = {}
        self.mask = None if count is None else frame.first_lanes(count, frame.lanes)
        self._units = Units(frame, self._origins, index, count, self.mask)

    def emit(self, parking: Sequence[Parking]) -> list[Value]:
        """Emits all the work for these units, and returns what they add to each total."""
        schedule = self._schedule
        stored = [name for row_pass in schedule.passes for name in row_pass.stores]
        if self._frame.signature.lanes == "tiled":
            self._load_tiles(stored)
            for name in schedule.operands:
                if name not in self._tiles:  # a CPU's own prefetcher may not follow masked loads
                    self._units.prefetch(name, self._origins)
        for row_pass, parked in zip(schedule.passes, parking, strict=True):
            self._emit_pass(row_pass, parked)
        for name in stored:
            if name in self._tiles:
                self._tiles[name].unload()

        roots = [*schedule.unit_results.values(), *(total.args[0] for total in schedule.totals)]
        if schedule.passes or schedule.picks or self.mask is not None:
            values: Sequence[Value] = self._evaluate(roots)
        else:
            values = self._frame.evaluate_body(roots, self._known, self._read)
        for name, value in zip(schedule.unit_results, values, strict=False):
            self._place(name).write(value, None if schedule.passes else self._frame.streams)
        return list(values[len(schedule.unit_results) :])

    def _read(self, node: Node) -> Value:
        return self._place(node.detail).read(node.dtype)

    def _place(self, name: str) -> Place:
        return self._units.place(name, self._origins)

    def _evaluate(self, roots: Iterable[Node]) -> list[Value]:
        """Values that belong to a whole unit."""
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
        # Whatever the graph computed, no address leaves the row.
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

    def _emit_pass(self, row_pass: RowPass, parking: Parking) -> None:
        dtype = self._schedule.dtype
        self._evaluate(row_pass.invariants)

        def visit(at: Position) -> list[Value]:
            def locate(spot: Spot) -> Place:
                if isinstance(spot, str):
                    return at.locate(spot)
                shelf = at.frame.function.allocate(
                    SHELF_ELEMENTS * ITEM_SIZES[dtype], f"shelf{spot}"
                )
                address = shelf + at.offset * ITEM_SIZES[dtype]
                return Place(dtype, address, "dense", address, at.frame.lanes)

            def read(node: Node) -> Value:
                return at.locate(node.detail).read(node.dtype)

            known = at.invariants | {n: locate(x).read(dtype) for n, x in parking.fetches.items()}
            writes = [*parking.leaves.items(), *row_pass.stores.items()]
            terms = [node.args[0] for node in row_pass.reductions]
            evaluate = at.frame.evaluate if at.is_rest else at.frame.evaluate_body
            values = evaluate([*(node for _, node in writes), *terms], known, read)
            for (spot, _), value in zip(writes, values, strict=False):
                locate(spot).write(value)
            return list(values[len(writes) :])

        if self._frame.signature.lanes == "along":
            results = walk_along(self._units, row_pass, self._known, visit)
        else:
            results = walk_across(self._units, self._tiles, row_pass, self._known, visit)
        for node, result in zip(row_pass.reductions, results, strict=True):
            self._known[node] = result.to(node.dtype)
