"""Writes the CUDA code for a graph that sorts or scans, with a block of threads for each unit.

Each block materialises its rows in its own part of `a.shares`, after the shares of the totals.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xploss._cache import cached
from xploss._graph.nodes import ROW_REDUCTIONS, WHOLE_ROW, Level, Node, NotFusableError
from xploss._kernels.cuda.body import (
    REDUCTIONS,
    TYPES,
    Body,
    Known,
    expression,
    identifier,
    literal,
    variable,
)
from xploss._kernels.cuda.signature import Signature
from xploss._kernels.geometry import Sweep
from xploss._kernels.waves import Extent, Extents, Scan, Scope
from xploss._plan.stage import ITEM_SIZES

_LONGEST_SORTED, _LONGEST_BESIDE_A_SCAN = 256, 4096


def check_worthwhile(sweeps: Sequence[Sweep]) -> None:
    """Raises `NotFusableError` if a row is so long that the array library would sort it faster.

    A block ranks by comparing every pair. The limit is higher if the graph also has a scan, since
    plain code would launch many kernels for each of its steps.
    """
    scans = any(node.op == "scan" for sweep in sweeps for node in sweep.schedule.nodes)
    limit = _LONGEST_BESIDE_A_SCAN if scans else _LONGEST_SORTED
    for sweep in sweeps:
        for node in (node for node in sweep.schedule.nodes if node.op == "rank"):
            if _count(sweep, Extents(sweep.extents).of(node)) > limit:
                raise NotFusableError(f"the formula sorts rows of more than {limit} elements")


def words(signature: Signature, sweep: Sweep) -> int:
    """The memory that one block needs, in words of 8 bytes."""
    buffers = _buffers(signature) if signature.extents else ()
    return sum(math.ceil(_count(sweep, x) * ITEM_SIZES[dtype] / 8) for x, dtype in buffers)


def write_materialised_units(body: Body, uniforms: Known) -> None:
    """Writes the loop over the units, which adds each to the totals."""
    buffers, totals = _buffers(body.signature), len(body.signature.schedule.totals)
    size = " + ".join(f"({_length(x)} * {ITEM_SIZES[dtype]} + 7) / 8" for x, dtype in buffers)
    body.line(f"double* memory = a.shares + {totals} * a.blocks + Block::index() * ({size});")
    for number, (extent, dtype) in enumerate(buffers):
        body.line(f"auto* const row{number} = claim<{TYPES[dtype]}>(memory, {_length(extent)});")
    loop = "for (Index unit = Block::index(); unit < a.unit_count; unit += Block::count())"
    with body.braces(loop):
        _Scope(body, uniforms).write_unit()


@cached(1000)
def _buffers(signature: Signature) -> list[tuple[Extent, str]]:
    """The extent and dtype of each buffer, found by writing the code once and throwing it away."""
    scope = _Scope(Body(signature), dict.fromkeys(signature.schedule.uniforms, ""))
    scope.write_unit()
    return scope.buffers


def _count(sweep: Sweep, extent: Extent) -> int:
    return math.prod(sweep.row.sizes[loop] for loop in extent)


def _length(extent: Extent) -> str:
    return f"({' * '.join(f'a.row_sizes[{loop}]' for loop in extent)})"


class _Scope(Scope[str, str]):
    """The CUDA `Scope`, in which values and buffers are C++ expressions.

    A value that does not vary along a row is computed by every thread of the block.
    """

    def __init__(self, body: Body, uniforms: Known) -> None:
        super().__init__(Extents(body.signature.extents), uniforms)
        self._body = body
        self.buffers: list[tuple[Extent, str]] = []

    def write_unit(self) -> None:
        body, schedule = self._body, self._body.signature.schedule
        results = {k: x for k, x in schedule.results.items() if schedule.levels[k] != Level.FINAL}
        body.line("const auto point = locate(unit, a.unit_sizes);")
        for name, node in schedule.operands.items():
            if node.level == Level.UNIT:
                body.define(node, f"widen({self._element(name)})", self.values)
            elif node.level == Level.ELEMENT:
                self.rows[node] = self._new(node)
                with self._walk(self.extents.of(node)):
                    body.line(f"{self.rows[node]}[i] = widen({self._element(name)});")
        self.prepare([*results.values(), *(total.args[0] for total in schedule.totals)])
        for name in [x for x in results if x not in schedule.unit_results]:
            with self._walk(self.extents.of_array(name)):
                body.line(f"put({self._element(name)}, {self.elements([results[name]], 'i')[0]});")
        with body.braces("if (Block::rank() == 0)"):
            for name, node in schedule.unit_results.items():
                body.line(f"put({self._element(name)}, {self.values[node]});")
            for total in schedule.totals:
                body.line(f"total{total.order}.add({self.values[total.args[0]]});")
        body.line("__syncthreads();")

    def _element(self, name: str) -> str:
        """The unit's element of an array, or element `i` of its row."""
        array, loops = f"a.{identifier(name)}", self.extents.of_array(name)
        index = f"offset(point, {array}_unit_strides)"
        if self._body.access[name].level == Level.ELEMENT:
            sizes, strides = (
                f"Point<{len(loops)}>{{{{{', '.join(f'{x}[{loop}]' for loop in loops)}}}}}"
                for x in ("a.row_sizes", f"{array}_row_strides")
            )
            index += f" + offset(locate(i, {sizes}), {strides})"
        return f"{array}_data[{index}]"

    def _new(self, node: Node) -> str:
        self.buffers.append((self.extents.of(node), node.dtype))
        return f"row{len(self.buffers) - 1}"

    def _length(self, node: Node) -> str:
        return _length(self.extents.of(node))

    @contextmanager
    def _walk(self, extent: Extent) -> Iterator[None]:
        loop = f"for (Index i = Block::rank(); i < {_length(extent)}; i += Block::size())"
        with self._body.braces(loop):
            yield
        self._body.line("__syncthreads();")

    def _load(self, buffer: str, index: str) -> str:
        return f"{buffer}[{index}]"

    def _compute(self, node: Node, known: Known, index: str | None) -> str:
        op, args = node.op, node.args
        if op == "constant":
            return literal(node)
        if op == "count":
            value = " / ".join(map(self._length, args))
        elif op in ("take", "pick"):
            value = f"{self.rows[args[0]]}[clamp({known[args[1]]}, {self._length(args[0])})]"
        elif op == "previous":
            edge, way = (f"{self._length(node)} - 1", "+") if node.detail else ("0", "-")
            value = f"i == {edge} ? {known[args[1]]} : {self.rows[args[0]]}[i {way} 1]"
        else:
            value = "i" if op in WHOLE_ROW else expression(node, [known[arg] for arg in args])
        self._body.define(node, value, known)
        return known[node]

    def _loop(self, extent: Extent, made: Sequence[Node]) -> None:
        body, reduced = self._body, [node for node in made if node.op in ROW_REDUCTIONS]
        buffers = {node: self._new(node) for node in made if node not in reduced}
        for node in reduced:
            kind = REDUCTIONS[node.op].format(TYPES[node.dtype])
            body.line(f"auto {variable(node)}_part = {kind}::empty();")
        with self._walk(extent):
            values = self.elements([*buffers, *(node.args[0] for node in reduced)], "i")
            for buffer, value in zip(buffers.values(), values, strict=False):
                body.line(f"{buffer}[i] = {value};")
            for node, value in zip(reduced, values[len(buffers) :], strict=True):
                body.line(f"{variable(node)}_part.add({value});")
        self.rows |= buffers
        for node in reduced:
            body.define(node, f"Block::combine({variable(node)}_part).result()", self.values)

    def _routine(self, node: Node) -> str:
        result, given = self._new(node), ", ".join(self.rows[arg] for arg in node.args[:2])
        name = f"row_{node.op}" + ("" if node.detail is None else f"<{int(node.detail)}>")
        self._body.line(
            f"{name}({result}, {self._length(node)}, {given}, {self._length(node.args[0])});"
        )
        self._body.line("__syncthreads();")
        return result

    def _scan(self, scan: Scan) -> dict[Node, str]:
        body, steps = self._body, self._length(scan.counter.args[0])
        rows = {node: self._new(node) for node in [*scan.carried, *scan.stacked]}

        def fill(scope: _Scope, buffer: str, node: Node, extent: Extent) -> None:
            with self._walk(extent):
                body.line(f"{buffer}[i] = {scope.elements([node], 'i')[0]};")

        for node in scan.carried:
            fill(self, rows[node], node.args[0], self.extents.of(node))
        with body.braces(f"for (int step = 0; step < {steps}; ++step)"):
            body.line(f"const int t = {f'{steps} - 1 - step' if scan.reverse else 'step'};")
            if scan.needed:
                body.line(f"if (!{self.rows[scan.needed]}[t]) continue;")
            parts = {x: f"({self.rows[x.args[0]]} + t * {self._length(x)})" for x in scan.parts}
            scope = self.within({scan.counter: "t"}, parts | {x: rows[x] for x in scan.carried})
            scope.prepare(list(scan.stacked.values()), scan.carried.values())
            for node, output in scan.stacked.items():
                if extent := self.extents.extent(output):
                    fill(scope, f"({rows[node]} + t * {_length(extent)})", output, extent)
                else:
                    body.line(f"if (Block::rank() == 0) {rows[node]}[t] = {scope.values[output]};")
            body.line("__syncthreads();")
            for node, following in scan.carried.items():
                fill(scope, rows[node], following, self.extents.of(node))
        return rows
