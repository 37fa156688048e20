"""The operations that a traced formula is made of."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from typing import Any

ROW_REDUCTIONS = frozenset({"sum", "max", "any", "fold"})
"""A `fold` occurs only in the `one_pass` bodies of primitives."""
NAMED_REDUCTIONS = {"sum_over": "sum", "max_over": "max"}
"""Reductions over the axes that the node's `detail` names. The result is broadcast along them."""
MAP_OVER = "map_over"
"""A function of whole rows along named axes. Its `detail` is the function and the axes' name."""
WHOLE_ROW = frozenset(
    {"count", "places", "rank", "take", "put", "add_at", "previous"}
    | {"running_max", "recurrence", "scan", "looped"}
)
"""The operations that `ordered.py` records. They cannot be differentiated or replayed."""
FINAL_REDUCTIONS = frozenset({"total", "anywhere"})


class NotFusableError(Exception):
    """No kernel can compute this call. The message says why, and `explain` shows it."""


class FormulaError(TypeError):
    """A hook breaks a rule for formulas, so it must not run as plain code either."""


class Level(IntEnum):
    """How often a value changes."""

    UNIFORM = 0
    UNIT = 1
    ELEMENT = 2
    FINAL = 3
    """Known only once every unit has been visited."""


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One operation. Its arguments already have the dtypes that it needs.

    Beside the reductions above and the keys of `OPERATIONS`, `op` is one of:

    - `operand` (`detail` is its name), `constant` (`detail` is its value), `length` (of a row);
    - `where`, `cast`, and in a kernel's schedule `fma`;
    - `pick`: the first argument at the one position of its row that the second names;
    - `call`: in a replay, the result of calling `detail` on the arguments' arrays;
    - `primitive`: one output of a named function of its arguments (`detail` is an `Output`).
    """

    op: str
    args: tuple["Node", ...]
    dtype: str
    level: Level
    detail: Any
    depth: int
    """How many passes over the row must end before the node's value is known."""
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


def sorts_or_scans(roots: Iterable[Node]) -> bool:
    """Whether the roots depend on one of `WHOLE_ROW`."""
    return any(node.op in WHOLE_ROW for node in ancestry(roots))


SORTS_OR_SCANS = "the formula sorts or scans"


def ancestry(
    roots: Iterable[Node],
    known: Container[Node] = (),
    needs: Callable[[Node], Iterable[Node]] = attrgetter("args"),
) -> list[Node]:
    """The roots and all that they depend on, arguments first, stopping short of `known` nodes."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and node not in known:
            found.add(node)
            pending += needs(node)
    return sorted(found, key=lambda node: node.order)


def listing(results: Mapping[str, Node]) -> str:
    """A graph as text, with a line for each node and its level."""
    names = {node: name for name, node in results.items()}
    lines: list[str] = []
    for node in ancestry(results.values()):
        if node.op in ("operand", "constant"):
            names[node] = str(node.detail)
            continue
        op = node.detail.primitive.name if node.op == "primitive" else node.op
        call = f"{op}({', '.join(names[arg] for arg in node.args)})"
        name = names.setdefault(node, f"v{len(lines)}")
        lines.append(f"{node.level.name.lower():8} {name} = {call}\n")
    return "".join(lines)
