"""Cuts the graph of a loss's hooks into stages, at its reductions over named axes.

A stage has one kind of row. So each such reduction is computed by an earlier stage, whose rows lie
along those axes alone, and its result, a *part*, is an operand of the later ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from xploss._cache import cached
from xploss._graph.nodes import (
    NAMED_REDUCTIONS,
    ROW_REDUCTIONS,
    Graph,
    Level,
    Node,
    NotFusableError,
    ancestry,
)
from xploss._graph.primitives import copy_into, expand
from xploss._graph.replay import Arrays, Replay
from xploss._graph.symbolic import Symbol, SymbolicNamespace
from xploss._plan.batch import Batch, Traits
from xploss._plan.hooks import flatten
from xploss._plan.request import Request
from xploss._plan.stage import Scope
from xploss.typing import Array

Names = frozenset[str]


class Step(NamedTuple):
    """The parts that one stage can compute together."""

    depth: int
    spans: Names
    """The axes along which their terms vary. The stage leaves the others out."""
    reduces: Names


class Parts:
    """The graph of some outputs, in pieces.

    Attributes:
        steps: For each step in order, its parts by name, as a reduction or None, and its terms.
        sizes: The operands that count the elements along some axes.
        outputs: What is left for the last stage, which is elementwise.
    """

    def __init__(self, outputs: Mapping[str, Node], names: Names) -> None:
        self.steps: dict[Step, dict[str, tuple[str | None, Node]]] = {}
        self.sizes: dict[str, Names] = {}
        self._graph = Graph()
        self._depths: dict[Node, int] = {}
        self._stored: dict[tuple[Node, str | None, Names], Node] = {}

        outputs = expand(outputs)
        copies: dict[Node, Node] = {}
        spans: dict[Node, Names] = {}
        for node in ancestry(outputs.values()):
            spanned = frozenset().union(*(spans[arg] for arg in node.args))
            if node.op == "operand" and node.level == Level.ELEMENT:
                spanned = names
            op = NAMED_REDUCTIONS.get(node.op, node.op)
            over = frozenset([node.detail] if node.op in NAMED_REDUCTIONS else names)
            spans[node] = spanned - over if op in ROW_REDUCTIONS else spanned
            if op == "length":
                copies[node] = self._size(names, node.dtype)
            elif op in ROW_REDUCTIONS:
                copies[node] = self._reduce(op, copies[node.args[0]], spanned, over)
            else:
                # What varies along fewer axes is computed once, and not for each element.
                args = tuple(
                    self._store(None, copies[arg], spans[arg], frozenset())
                    if spans[arg] and spans[arg] != spanned and copies[arg].args
                    else copies[arg]
                    for arg in node.args
                )
                level = Level.UNIFORM if op == "constant" else node.level
                copies[node] = self._graph.node(op, args, node.dtype, level, node.detail)
        self.steps = dict(sorted(self.steps.items(), key=lambda item: item[0].depth))
        self.outputs = {name: copies[node] for name, node in outputs.items()}

    def reads(self, step: Step | None = None) -> list[str]:
        """The parts and sizes that a step reads, or else the last stage."""
        roots = [x for _, x in self.steps[step].values()] if step else self.outputs.values()
        return [node.detail for node in ancestry(roots) if node in self._depths]

    def _reduce(self, op: str, x: Node, spans: Names, over: Names) -> Node:
        if spans & over:
            x = self._store(op, x, spans, spans & over)
        if op == "sum" and over - spans:
            return self._graph.node("mul", (x, self._size(over - spans, x.dtype)), x.dtype, x.level)
        return x

    def _store(self, op: str | None, x: Node, spans: Names, over: Names) -> Node:
        if (x, op, over) not in self._stored:
            name = f"_part_{len(self._stored)}"
            depth = 1 + max(self._depths.get(node, 0) for node in ancestry([x]))
            self.steps.setdefault(Step(depth, spans, over), {})[name] = op, x
            self._stored[x, op, over] = self._operand(name, x.dtype, depth)
        return self._stored[x, op, over]

    def _size(self, names: Names, dtype: str) -> Node:
        self.sizes[name := "_size_of_" + "_".join(sorted(names))] = names
        return self._operand(name, dtype, 0)

    def _operand(self, name: str, dtype: str, depth: int) -> Node:
        node = self._graph.node("operand", (), dtype, Level.UNIT, name)
        self._depths[node] = depth
        return node


@cached(50_000)
def cut(spec: Any, outputs: Request, parameters: tuple[str, ...], dtype: str) -> Parts:
    """The outputs of a call with these parameters and this working dtype."""
    try:
        graph = spec.hooks.graph_of(outputs, parameters, dtype)
    except NotFusableError as error:
        raise NotImplementedError(
            f"{spec.name} reduces over named axes, so this call cannot run: {error}."
        ) from None
    return Parts(graph, frozenset(spec.cls.named_axes))


def run(
    roots: Mapping[str, Node],
    scope: Scope,
    operands: Mapping[str, Array],
    arguments: tuple[Any, Sequence[Array], Array | None],
) -> Mapping[str, Array]:
    """Some nodes of a `Parts`, from a stage's operands and its `Batch.arguments`."""
    xp, (loss, inputs, vector) = scope.xp, arguments
    arrays = {**operands, **flatten(loss, xp, inputs, vector)}
    if not isinstance(xp, SymbolicNamespace):
        return Replay(roots)(cast(Arrays, scope), arrays.__getitem__)
    copies = {x: arrays[x.detail].node for x in ancestry(roots.values()) if x.op == "operand"}
    return {name: Symbol(xp, copy_into(xp.graph, x, copies)) for name, x in roots.items()}


@dataclass(frozen=True)
class ComputeParts:
    """The program of one step."""

    traits: Traits
    parts: Parts
    step: Step

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        parts, pred = self.parts.steps[self.step], operands.get(self.traits.spec.input_names[0])
        batch = Batch(self.traits, scope, operands, getattr(pred, "dtype", None), by_rows=True)
        roots = {name: x for name, (_, x) in parts.items()}
        terms = run(roots, scope, operands, batch.arguments(batch.active))
        return {
            name: getattr(scope.xp, op)(terms[name], axis=-1, keepdims=True) if op else terms[name]
            for name, (op, _) in parts.items()
        }
