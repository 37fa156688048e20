"""Writes the code for a graph that sorts or scans: one unit at a time, with its rows in buffers."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

from xploss._cache import cached
from xploss._graph.nodes import ROW_REDUCTIONS, WHOLE_ROW, Level, Node
from xploss._kernels.cpu import operations, sorting
from xploss._kernels.cpu.frame import Addresses, Frame
from xploss._kernels.cpu.ir import Carried, Function, Type, Value
from xploss._kernels.cpu.reductions import Reductions
from xploss._kernels.cpu.signature import Signature
from xploss._kernels.cpu.sorting import Buffer
from xploss._kernels.cpu.storage import Place
from xploss._kernels.geometry import Step
from xploss._kernels.waves import Extent, Extents, Scan, Scope
from xploss._plan.stage import ITEM_SIZES

_MARGIN = 320
"""The gap between buffers, in bytes. It is more than a vector, so that an access can overshoot, and
its size puts buffers of equal length in different cache sets."""

Buffers = Sequence[tuple[Extent, str]]
"""The extent and dtype of each buffer that a unit takes, in order."""


@cached(2000)
def buffers_of(signature: Signature) -> Buffers:
    """The buffers that a unit needs, found by writing its code once and throwing that away."""
    function = Function("trial", ["block"])
    frame = Frame(function, signature, function.arguments[0], vector_bytes=32)
    frame.load_arguments()
    unit = MaterialisedRows(frame, frame.words.base, ())
    unit.emit_unit(frame.origins)
    return unit.taken


def offsets(buffers: Buffers, row_sizes: Sequence[Any]) -> list[Any]:
    """The offset of each buffer in a worker's workspace, followed by the workspace's size.

    The sizes are numbers when a call is planned, and `Value`s within its kernel.
    """
    found = [row_sizes[0] * 0 + _MARGIN]
    for extent, dtype in buffers:
        size = reduce(operator.mul, (row_sizes[loop] for loop in extent)) * ITEM_SIZES[dtype]
        found.append(found[-1] + (size + 63) // 64 * 64 + _MARGIN)
    return found


class MaterialisedRows(Extents):
    """One worker's buffers, and what is known of the graph before any unit is visited."""

    def __init__(self, frame: Frame, workspace: Value, buffers: Buffers) -> None:
        self.frame, self.schedule = frame, frame.signature.schedule
        self.taken: list[tuple[Extent, str]] = []
        super().__init__(frame.signature.extents)
        self._workspace, self._offsets = workspace, offsets(buffers, frame.row_sizes)

    def new(self, extent: Extent, dtype: str) -> Buffer:
        offset = self._offsets[min(len(self.taken), len(self._offsets) - 1)]
        buffer = Buffer((self._workspace + offset) & -64, dtype)
        self.taken.append((extent, buffer.stored))
        return buffer

    def length(self, extent: Extent) -> Value:
        sizes = self.frame.row_sizes
        return reduce(operator.mul, (sizes[loop] for loop in extent))

    def emit_unit(self, origins: Addresses) -> list[Value]:
        """Emits all the work for one unit, and returns what it adds to each total."""
        frame, schedule = self.frame, self.schedule
        scope, terms = _Scope(self), [x.args[0] for x in schedule.totals]

        def place(name: str, address: Value, step: Step, mask: Value | None = None) -> Place:
            stride = frame.strides[name][frame.signature.unit_rank + self.of_array(name)[-1]]
            return Place(frame.access[name].storage, address, step, stride, frame.lanes, mask)

        def walk(name: str, visit: Callable[[Place, Value], None]) -> None:
            """Visits the vectors of an array's row, with the index of each."""
            *outer, inner = self.of_array(name)
            size, strides = frame.row_sizes[inner], frame.strides[name][frame.signature.unit_rank :]

            def line(number: Value, step: Step) -> None:
                address, rest = origins[name], number
                for loop in reversed(outer):
                    address += rest % frame.row_sizes[loop] * strides[loop]
                    rest //= frame.row_sizes[loop]

                def vector(index: Value, count: Value | None, _: Carried) -> Carried:
                    mask = count and frame.first_lanes(count, frame.lanes)
                    at = address + index * strides[inner]
                    visit(place(name, at, step, mask), number * size + index)
                    return []

                frame.vector_loop(size.like(0), size, [], vector)

            lines = self.length(self.of_array(name)) // size
            dense = strides[inner].compare("eq", ITEM_SIZES[frame.access[name].storage])
            with frame.function.only_if(dense):
                frame.function.each(lines, lambda number: line(number, "dense"))
            with frame.function.only_if(~dense):
                frame.function.each(lines, lambda number: line(number, "strided"))

        def load(name: str, node: Node) -> None:
            if node.level == Level.UNIT:
                scope.values[node] = place(name, origins[name], "same").read(node.dtype)
            elif node.level == Level.ELEMENT:
                buffer = scope.rows[node] = self.new(self.of(node), node.dtype)
                walk(name, lambda at, index: buffer.store(index, at.read(node.dtype)))

        def store(name: str, node: Node) -> None:
            if schedule.levels[name] == Level.UNIT:
                place(name, origins[name], "same").write(scope.values[node])
            else:
                walk(name, lambda at, index: at.write(*scope.elements([node], index)))

        results = {k: x for k, x in schedule.results.items() if schedule.levels[k] != Level.FINAL}
        for name, node in schedule.operands.items():
            load(name, node)
        scope.prepare([*results.values(), *terms])
        for name, node in results.items():
            store(name, node)
        return [scope.values[node] for node in terms]


class _Scope(Scope[Value, Buffer]):
    """The CPU's `Scope`, in which each value is a vector."""

    def __init__(self, unit: MaterialisedRows) -> None:
        self._unit, self._function, self._lanes = unit, unit.frame.function, unit.frame.lanes
        super().__init__(unit, unit.frame.uniforms)

    def _load(self, buffer: Buffer, index: Value) -> Value:
        return buffer.load(index, self._lanes)

    def _compute(self, node: Node, known: dict[Node, Value], index: Value | None) -> Value:
        unit, lanes, op, args = self._unit, self._lanes, node.op, node.args
        if op == "constant":
            return self._function.constant(Type(node.dtype, lanes), node.detail)
        if op == "count":
            return reduce(operator.floordiv, map(unit.length, map(unit.of, args))).splat(lanes)
        if op in ("take", "pick"):
            return self.rows[args[0]].load(self._within(known[args[1]], args[0]))
        if op not in WHOLE_ROW:
            return operations.apply(node, [known[arg] for arg in args])
        assert index is not None
        place = index.to("int32").splat(lanes) + list(range(lanes))
        if op == "places":
            return place
        edge = (unit.length(unit.of(node)) - 1).to("int32").splat(lanes) if node.detail else 0
        neighbour = self.rows[args[0]].load(index + (1 if node.detail else -1), lanes)
        return place.compare("eq", edge).select(known[args[1]], neighbour)

    def _within(self, index: Value, row: Node) -> Value:
        """`index` clamped, so that no value from the graph can address memory beyond the row."""
        last = (self._unit.length(self._unit.of(row)) - 1).to(index.type.dtype)
        return index.at_least(0).at_most(last.splat(self._lanes) if index.type.lanes else last)

    def _loop(self, extent: Extent, made: Sequence[Node]) -> None:
        frame, length = self._unit.frame, self._unit.length(extent)
        reduced = [node for node in made if node.op in ROW_REDUCTIONS]
        buffers = {x: self._unit.new(extent, x.dtype) for x in made if x not in reduced}
        reductions = Reductions(self._function, reduced, self._lanes, lanes_apart=False)

        def vector(index: Value, state: Carried) -> Carried:
            values = self.elements([*buffers, *(node.args[0] for node in reduced)], index)
            for buffer, value in zip(buffers.values(), values, strict=False):
                buffer.store(index, value)
            mask = frame.first_lanes(length - index, self._lanes)
            return reductions.add(state, values[len(buffers) :], mask)

        state = self._function.loop(0, length, reductions.start, vector, step=self._lanes)
        self.rows |= buffers
        for node, value in zip(reduced, reductions.over_lanes(state), strict=True):
            self.values[node] = value.to(node.dtype).splat(self._lanes)

    def _routine(self, node: Node) -> Buffer:
        unit, function, lanes, op = self._unit, self._function, self._lanes, node.op
        x, *others = (self.rows[arg] for arg in node.args[:2])
        extent = unit.of(node.args[0])
        length = unit.length(extent)
        if op == "rank":
            keys = unit.new(extent, x.dtype.replace("float", "int"))

            def encode(index: Value, _: Carried) -> Carried:
                value = x.load(index, lanes)
                keys.store(index, sorting.as_key(value) if value.type.is_float else value)
                return []

            function.loop(0, length, [], encode, step=lanes)
            return sorting.rank(keys, length, lanes, lambda dtype: unit.new(extent, dtype))

        result = unit.new(unit.of(node), node.dtype)

        def move(i: Value) -> None:
            place = self._within(others[0].load(i), node)
            result.store(place, x.load(i) + result.load(place) if op == "add_at" else x.load(i))

        def run(step: Value, state: Carried) -> Carried:
            i, (before,) = length - 1 - step if node.detail else step, state
            value = x.load(i).to(before.type.dtype)
            if op == "running_max":
                value = before.at_least(value)
            else:
                value = (
                    before.fma(others[0].load(i).to("float64"), value) if others else before + value
                )
            result.store(i, value)
            return [value]

        if op == "add_at":
            size = unit.length(unit.of(node)) * ITEM_SIZES[node.dtype]
            function.invoke("memset", result.address, 0, size)
        if op in ("put", "add_at"):
            function.each(length, move)
        elif op == "running_max":
            is_float = node.dtype.startswith("float")
            lowest = -math.inf if is_float else -(2 ** (8 * ITEM_SIZES[node.dtype] - 1))
            function.loop(0, length, [function.constant(Type(node.dtype), lowest)], run)
        else:
            function.loop(0, length, [function.constant(Type("float64"), 0.0)], run)
        return result

    def _scan(self, scan: Scan) -> dict[Node, Buffer]:
        unit, function, (reverse, index, parts, carried, stacked) = self._unit, self._function, scan
        rows = {x: unit.new(unit.of(x), x.dtype) for x in [*carried, *stacked]}

        def fill(
            scope: _Scope, buffer: Buffer, at: Value, node: Node, extent: Extent | None
        ) -> None:
            """Writes a row of this extent, or one number, without overshooting."""
            if extent is None:
                buffer.store(at, scope.values[node].lane(0))
                return

            def vector(index: Value, count: Value | None, _: Carried) -> Carried:
                mask = count and unit.frame.first_lanes(count, self._lanes)
                (value,) = scope.elements([node], index)
                function.store(value.to(buffer.stored), buffer.at(at + index), mask)
                return []

            unit.frame.vector_loop(at.like(0), unit.length(extent), [], vector)

        def step(t: Value) -> None:
            counter = {index: t.to("int32").splat(self._lanes)}
            scope = self.within(counter, {x: rows[x] for x in carried})
            for part in parts:
                address = self.rows[part.args[0]].at(t * unit.length(unit.of(part)))
                scope.rows[part] = Buffer(address, part.dtype)
            scope.prepare(list(stacked.values()), carried.values())
            for node, output in stacked.items():
                extent = unit.extent(output)
                fill(scope, rows[node], t * unit.length(extent) if extent else t, output, extent)
            for node, following in carried.items():
                size = unit.length(unit.of(node)) * ITEM_SIZES[rows[node].stored]
                function.invoke("memmove", rows[node].address, scope.rows[following].address, size)

        steps = unit.length(unit.of(index.args[0]))
        for node in carried:
            fill(self, rows[node], steps.like(0), node.args[0], unit.of(node))

        def step_if_needed(number: Value) -> None:
            t = steps - 1 - number if reverse else number
            with function.only_if(self.rows[scan.needed].load(t)) if scan.needed else nullcontext():
                step(t)

        function.each(steps, step_if_needed)
        return rows
