"""The graph of a stage, and the order in which its rows must be visited."""

from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from xploss._kernels.stage import Level

ROW_REDUCTIONS = frozenset({"sum", "max", "any"})
FINAL_REDUCTIONS = frozenset({"total", "anywhere"})

MATH_FUNCTIONS = frozenset(
    {"exp", "expm1", "log", "log1p", "log2", "log10", "pow", "fmod", "hypot", "nextafter", "atan2"}
    | {"sin", "cos", "tan", "sinh", "cosh", "tanh"}
    | {"asin", "acos", "atan", "asinh", "acosh", "atanh"}
)
"""Operations that mean what the C function of that name means, and cost many instructions."""


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One operation. Its arguments already have the dtypes that it needs.

    Beside the three sets above, `op` is one of:

    - `operand` (`detail` is its name), `constant` (`detail` is its value), `length` (of a row);
    - `add`, `sub`, `mul`, `div`, `neg`, `abs`, `sqrt`, `floor`, `rint`, `copysign`;
    - `lt`, `le`, `eq`, `ne`, `and`, `or`, `not`, `where`, `cast`;
    - `pick`: the first argument at the one position of its row that the second names.
    """

    op: str
    args: tuple["Node", ...]
    dtype: str
    level: Level
    detail: Any
    depth: int
    """How many passes over the row must end before it is known."""
    order: int


class Graph:
    """Makes nodes, merging those that are equal."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}

    def node(
        self, op: str, args: tuple[Node, ...], dtype: str, level: Level, detail: Any = None
    ) -> Node:
        # The repr tells 0.0 from -0.0, and lets NaN equal itself.
        key = (op, args, dtype, level, repr(detail))
        if key not in self._nodes:
            depth = max((arg.depth for arg in args), default=0) + (op in ROW_REDUCTIONS)
            self._nodes[key] = Node(op, args, dtype, level, detail, depth, len(self._nodes))
        return self._nodes[key]


def ancestry(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and all that they depend on, arguments first, stopping short of `known` nodes."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and node not in known:
            found.add(node)
            pending += node.args
    return sorted(found, key=lambda node: node.order)


class RowPass(NamedTuple):
    """One visit to every element of a row."""

    invariants: tuple[Node, ...]
    """What it needs that does not change along the row."""
    body: tuple[Node, ...]
    """What it computes for each element, arguments first."""
    reductions: tuple[Node, ...]
    stores: Mapping[str, Node]


class Schedule:
    """A stage's results, sorted by the loop in which each is computed."""

    def __init__(
        self, results: Mapping[str, Node], levels: Mapping[str, Level], dtype: str
    ) -> None:
        def results_at(level: Level) -> dict[str, Node]:
            return {name: node for name, node in results.items() if levels[name] == level}

        nodes = ancestry(results.values())
        self.dtype = dtype
        self.results = results
        self.levels = levels
        self.picks = [node for node in nodes if node.op == "pick"]
        self.operands = {node.detail: node for node in nodes if node.op == "operand"}
        self.uniforms = [node for node in nodes if node.level == Level.UNIFORM]
        self.unit_results = results_at(Level.UNIT)
        self.final_results = results_at(Level.FINAL)
        self.totals = [node for node in nodes if node.op in FINAL_REDUCTIONS]

        stores = results_at(Level.ELEMENT)
        reductions = [node for node in nodes if node.op in ROW_REDUCTIONS]
        depths = [node.depth - 1 for node in reductions] + [node.depth for node in stores.values()]
        outside_rows = {node for node in nodes if node.level != Level.ELEMENT}
        self.passes = [
            _row_pass(
                tuple(node for node in reductions if node.depth - 1 == depth),
                {name: node for name, node in stores.items() if node.depth == depth},
                outside_rows,
            )
            for depth in sorted(set(depths))
        ]


def _row_pass(
    reductions: tuple[Node, ...], stores: Mapping[str, Node], outside_rows: set[Node]
) -> RowPass:
    roots = [*(node.args[0] for node in reductions), *stores.values()]
    body = ancestry(roots, outside_rows)
    used = [*roots, *(arg for node in body for arg in node.args)]
    invariants = dict.fromkeys(node for node in used if node in outside_rows)
    return RowPass(tuple(invariants), tuple(body), reductions, stores)
