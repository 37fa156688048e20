"""Sorts the nodes of a stage's graph into passes over the row, and the work outside them."""

from collections.abc import Mapping
from typing import NamedTuple

from xploss._cache import cached
from xploss._graph.nodes import (
    FINAL_REDUCTIONS,
    ROW_REDUCTIONS,
    Graph,
    Level,
    Node,
    NotFusableError,
    ancestry,
    sorts_or_scans,
)
from xploss._graph.primitives import expand
from xploss._plan.stage import ITEM_SIZES, Outline, Stage


class RowPass(NamedTuple):
    """One visit to every element of a row."""

    invariants: tuple[Node, ...]
    """The nodes that the pass reads and that do not change along the row."""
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

        self.traced = results
        """The results before primitives are expanded, for a device with its own version of one."""
        results = expand(results, {"multiply_add": _fused})
        self.nodes = nodes = ancestry(results.values())
        self.dtype = dtype
        self.results = results
        self.levels = levels
        self.materialises_rows = sorts_or_scans(results.values())
        """Whether the graph needs whole rows in memory. If so, `passes` is not used."""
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

    @property
    def size(self) -> int:
        """About how many bytes of memory the schedule takes, for the cache's limit."""
        return 4000 + 400 * len(self.nodes)


def _fused(graph: Graph, *args: Node) -> list[Node] | None:
    if len({arg.dtype for arg in args}) > 1 or not args[0].dtype.startswith("float"):
        return None
    return [graph.node("fma", args, args[0].dtype, max(arg.level for arg in args))]


def _row_pass(
    reductions: tuple[Node, ...], stores: Mapping[str, Node], outside_rows: set[Node]
) -> RowPass:
    roots = [*(node.args[0] for node in reductions), *stores.values()]
    body = ancestry(roots, outside_rows)
    used = [*roots, *(arg for node in body for arg in node.args)]
    invariants = dict.fromkeys(node for node in used if node in outside_rows)
    return RowPass(tuple(invariants), tuple(body), reductions, stores)


def trace(stage: Stage, dtype: str) -> Schedule:
    """The schedule of a stage with this working dtype. Stages that differ in size share one."""
    if dtype not in ITEM_SIZES:
        raise NotFusableError(f"kernels do not compute in {dtype}")
    return _trace(Outline.of(stage, dtype))


@cached(lambda schedule: schedule.size)
def _trace(outline: Outline) -> Schedule:
    return Schedule(outline.trace(), dict(outline.results), outline.dtype)
