"""The order of work for a graph that sorts or scans, and so materialises its rows in buffers.

The work comes in *waves*. A wave first runs the whole-row operations whose arguments are ready. It
then runs one loop for each length of row, to compute the buffers and reductions that the next wave
needs.
"""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Generic, NamedTuple, Self, TypeVar

from xploss._graph.nodes import ROW_REDUCTIONS, WHOLE_ROW, Level, Node, ancestry
from xploss._graph.operations import MATH_FUNCTIONS

Extent = tuple[int, ...]
"""Which of the loops in `Sweep.row` a row runs along, by index. They determine its length."""

V = TypeVar("V")
B = TypeVar("B")

_READERS = ("take", "pick", "previous")
"""The operations that read any place of their first argument."""
_ROUTINES = WHOLE_ROW - {"count", "places", "take", "previous", "looped"}
"""The operations that fill a buffer themselves."""


class Extents:
    """The extent of each array and node, from `Sweep.extents`."""

    def __init__(self, given: Iterable[tuple[str, Extent]]) -> None:
        self._given = dict(given)
        self.extent = cache(self._extent)

    def of_array(self, name: str) -> Extent:
        return self._given.get(name, self._given[""])

    def _extent(self, node: Node) -> Extent | None:
        """The extent of a node, or None if its value fits a row of any length."""
        op, args = node.op, node.args
        if node.level != Level.ELEMENT:
            return None
        if op == "operand":
            return self.of_array(node.detail)
        if op == "looped":
            return self.of(args[0])[1:] if node.detail == "part" else self.extent(args[1])
        if op == "scan":
            _, carried, given, result = node.detail
            if result < carried:
                return self.extent(args[1 + result])
            return self.of(args[0].args[0]) + (self.extent(args[given + result]) or ())
        if op in ("take", "put", "add_at"):
            return self.extent(args[-1])
        return next(filter(None, map(self.extent, args)), None)

    def of(self, node: Node) -> Extent:
        return self.extent(node) or self._given[""]


class Scan(NamedTuple):
    """A scan as an emitter sees it, without the carried rows and outputs that nothing uses."""

    reverse: bool
    counter: Node
    parts: Sequence[Node]
    carried: Mapping[Node, Node]
    """Each carried row's next value."""
    stacked: Mapping[Node, Node]
    """Maps each result that joins the outputs of all steps to the output of one step."""

    @property
    def needed(self) -> Node | None:
        """The boolean row that says which steps must run, or None if they all must."""
        return next(iter(self.counter.args[1:]), None)


class Scope(ABC, Generic[V, B]):
    """What has been computed so far for a unit, or for one step of a scan.

    Each emitter subclasses it, with its own types for a value (`V`) and for a buffer (`B`).
    """

    def __init__(self, extents: Extents, values: Mapping[Node, V]) -> None:
        self.extents, self.values = extents, dict(values)
        self.rows: dict[Node, B] = {}

    def within(self, values: Mapping[Node, V], rows: Mapping[Node, B]) -> Self:
        """An inner scope, which has these values and buffers as well as this scope's."""
        inner = copy.copy(self)
        inner.values, inner.rows = {**self.values, **values}, {**self.rows, **rows}
        return inner

    @abstractmethod
    def _load(self, buffer: B, index: V) -> V: ...

    @abstractmethod
    def _compute(self, node: Node, known: dict[Node, V], index: V | None) -> V:
        """Emits a node that is not in `_ROUTINES`. `index` is None unless it varies along a row."""

    @abstractmethod
    def _loop(self, extent: Extent, made: Sequence[Node]) -> None:
        """Emits one pass, which computes the reductions in `made` and buffers its other nodes."""

    @abstractmethod
    def _routine(self, node: Node) -> B:
        """Emits an operation of `_ROUTINES` other than a scan, and returns the buffer it fills."""

    @abstractmethod
    def _scan(self, scan: Scan) -> Mapping[Node, B]:
        """Emits a scan, and returns the buffer of each key of `scan.carried` and `scan.stacked`."""

    def prepare(self, roots: Sequence[Node], buffered: Iterable[Node] = ()) -> None:
        """Fills the buffers of `buffered`, and computes all that `elements` needs for the roots."""
        stored = dict.fromkeys(buffered)
        needs: dict[Node, Sequence[Node]] = {}
        pending = [*roots, *stored]
        while pending:
            node = pending.pop()
            if node not in needs and node not in self.values and node not in self.rows:
                in_buffers, others = self._arguments(node)
                stored |= dict.fromkeys(in_buffers)
                pending += needs.setdefault(node, [*in_buffers, *others])
        nodes = sorted(needs, key=lambda node: node.order)
        wave: dict[Node, int] = defaultdict(int)
        for node in nodes:
            waits = node.op in (*ROW_REDUCTIONS, *_ROUTINES)
            ready = [wave[x] + waits for x in needs[node]]
            if node.op in _READERS:
                ready.append(wave[node.args[0]] + (node.args[0] not in self.rows))
            wave[node] = max(ready, default=0)

        # A costly node that several loops would compute gets a buffer too, so it is computed once.
        loops: dict[Node, set[int]] = defaultdict(set, {node: {-1} for node in roots})
        for node in reversed(nodes):
            costly = node.op in (*MATH_FUNCTIONS, "take") and node.level == Level.ELEMENT
            if costly and len(loops[node]) > 1:
                stored[node] = None
            own = {wave[node]} if node in stored else loops[node]
            for x in needs[node]:
                loops[x] |= {wave[node] - 1} if node.op in ROW_REDUCTIONS else own

        for now in range(max(wave.values(), default=0) + 1):
            for node in (node for node in nodes if wave[node] == now and node not in self.rows):
                if node.op == "scan":
                    self._plan_scan([x for x in nodes if _same_scan(x, node)])
                elif node.op in _ROUTINES:
                    self.rows[node] = self._routine(node)
                elif node.level != Level.ELEMENT and node.op not in ROW_REDUCTIONS:
                    self.values[node] = self._compute(node, self.values, None)
            work: dict[Extent, list[Node]] = defaultdict(list)
            for node in stored:
                if wave[node] == now and node not in self.rows:
                    work[self.extents.of(node)].append(node)
            for node in nodes:
                if node.op in ROW_REDUCTIONS and wave[node] == now + 1:
                    work[self.extents.of(node.args[0])].append(node)
            for extent, made in work.items():
                self._loop(extent, made)

    def _arguments(self, node: Node) -> tuple[Sequence[Node], Sequence[Node]]:
        """The arguments that a node reads from buffers, and its other arguments."""
        if node.op == "scan":
            inside, given = _inside(node.args), node.args[: node.detail.given]
            fixed = [x for y in [*inside] if y not in given for x in y.args if x not in inside]
            fixed += [x for x in node.args if x not in inside]
            rows = [x for x in fixed if self.extents.extent(x)]
            rows += [*(x.args[0] for x in given if x.detail == "part"), *given[0].args[1:]]
            return rows, [*fixed, *(x.args[0] for x in given[1 : 1 + node.detail.carried])]
        if node.op in ("count", "places"):
            return (), ()
        if node.op in _READERS:
            return node.args[:1], node.args[1:]
        return (node.args[:2], ()) if node.op in _ROUTINES else ((), node.args)

    def elements(self, roots: Sequence[Node], index: V) -> list[V]:
        """The values of the roots at an index of the row. `prepare` must have run for them."""
        known = dict(self.values)

        def visit(node: Node) -> V:
            if node not in known and node in self.rows:
                known[node] = self._load(self.rows[node], index)
            elif node not in known:
                for argument in self._arguments(node)[1]:
                    visit(argument)
                known[node] = self._compute(node, known, index)
            return known[node]

        return list(map(visit, roots))

    def _plan_scan(self, results: Sequence[Node]) -> None:
        args, (reverse, count, given, _) = results[0].args, results[0].detail
        looped, made = args[1 : 1 + count], args[given:]
        used = {node.detail.result for node in results}
        for _ in looped:
            read = ancestry((made[i] for i in used), {*self.rows, *self.values})
            used |= {i for i, node in enumerate(looped) if node in read}
        carried = {looped[i]: made[i] for i in sorted(used) if i < count}
        stacked = {x: made[x.detail.result] for x in results if x.detail.result >= count}
        rows = self._scan(Scan(reverse, args[0], args[1 + count : given], carried, stacked))
        for node in results:
            self.rows[node] = rows[node if node in stacked else looped[node.detail.result]]


def _same_scan(a: Node, b: Node) -> bool:
    return (a.op, a.args) == (b.op, b.args) and a.detail[:3] == b.detail[:3]


def _inside(roots: Iterable[Node]) -> dict[Node, None]:
    """The nodes that change from one step of a scan to the next."""
    found: dict[Node, None] = {}
    roots = list(roots)
    earlier = {node for node in ancestry(roots) if node.op == "scan"}
    for node in ancestry(roots, earlier):
        if node.op == "looped" or any(arg in found for arg in node.args):
            found[node] = None
    return found
