"""Cuts the graph of a loss's hooks into stages, at its reductions over named axes.

A stage has one kind of row. So each such reduction is computed by an earlier stage, whose rows lie
along those axes alone, and its result, a *part*, is an operand of the later ones.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

from xploss._cache import cached
from xploss._graph.nodes import (
    MAP_OVER,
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
    """The named axes along which the parts' terms vary. The stage leaves the other ones out."""
    reduces: Names
    sorts: bool
    """Whether its parts are functions of whole rows, with a result for each element."""


class Part(NamedTuple):
    """A value that a stage stores: `finish(xp, *terms)`, whose row is the step's `reduces` axes."""

    finish: Callable[..., Array]
    terms: tuple[Node, ...]

    @property
    def dtype(self) -> str:
        return self.terms[0].dtype


_FINISHES: dict[str | None, Callable[..., Array]] = {
    None: lambda xp, x: x,
    **{
        op: partial(lambda op, xp, x: getattr(xp, op)(x, axis=-1, keepdims=True), op)
        for op in ROW_REDUCTIONS
    },
}


class Parts:
    """The graph of some outputs, in pieces.

    Attributes:
        steps: For each step in order, its parts by name. A part may read those before it.
        sizes: The operands that count the elements along some axes.
        outputs: What is left for the last stage, which is elementwise.
    """

    def __init__(self, outputs: Mapping[str, Node], names: Names) -> None:
        self.steps: dict[Step, dict[str, Part]] = {}
        self.sizes: dict[str, Names] = {}
        self._graph = Graph()
        self._made_by: dict[Node, Step | None] = {}
        self._stored: dict[tuple[Part, Names], Node] = {}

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
            if op == MAP_OVER:
                function, name = node.detail
                part = Part(function, tuple(map(copies.__getitem__, node.args)))
                copies[node] = self._store(part, names, frozenset([name]), sorts=True)
            elif op == "length":
                copies[node] = self._size(names, node.dtype)
            elif op in ROW_REDUCTIONS:
                copies[node] = self._reduce(op, copies[node.args[0]], spanned, over)
            else:
                # What varies along fewer axes is computed once, and not for each element.
                args = tuple(
                    self._store(Part(_FINISHES[None], (copies[arg],)), spans[arg], frozenset())
                    if spans[arg] and spans[arg] != spanned and copies[arg].args
                    else copies[arg]
                    for arg in node.args
                )
                level = Level.UNIFORM if op == "constant" else node.level
                copies[node] = self._graph.node(op, args, node.dtype, level, node.detail)
        self.steps = dict(sorted(self.steps.items(), key=lambda item: item[0].depth))
        self.outputs = {name: copies[node] for name, node in outputs.items()}

    def reads(self, step: Step | None = None) -> list[str]:
        """The parts and sizes that a step reads from memory, or with no step the last stage's."""
        own = self.steps[step] if step else {}
        roots = [x for part in own.values() for x in part.terms] or self.outputs.values()
        return [x.detail for x in ancestry(roots) if x in self._made_by and x.detail not in own]

    def writes(self, step: Step) -> list[str]:
        """The parts of a step that another stage reads."""
        read = {name for other in (*self.steps, None) for name in self.reads(other)}
        return [name for name in self.steps[step] if name in read]

    def _reduce(self, op: str, x: Node, spans: Names, over: Names) -> Node:
        if spans & over:
            x = self._store(Part(_FINISHES[op], (x,)), spans, spans & over)
        if op == "sum" and over - spans:
            return self._graph.node("mul", (x, self._size(over - spans, x.dtype)), x.dtype, x.level)
        return x

    def _store(self, part: Part, spans: Names, over: Names, sorts: bool = False) -> Node:
        """The operand that holds a part.

        If it can, the part joins the step whose results it needs, so that a softmax's maximum and
        sum are one stage.
        """
        if (part, over) not in self._stored:
            earlier = {step for x in ancestry(part.terms) if (step := self._made_by.get(x))}
            step = Step(1 + max((x.depth for x in earlier), default=0), spans, over, sorts)
            last = [x for x in earlier if x.depth == step.depth - 1]
            if len(last) == 1 and not (sorts or last[0].sorts):
                same_rows = (last[0].spans, last[0].reduces) == (spans, over)
                of_its_results = not over and spans == last[0].spans - last[0].reduces
                step = last[0] if same_rows or of_its_results else step
            name = f"_part_{len(self._stored)}"
            self.steps.setdefault(step, {})[name] = part
            self._stored[part, over] = self._operand(name, part.dtype, step)
        return self._stored[part, over]

    def _size(self, names: Names, dtype: str) -> Node:
        self.sizes[name := "_size_of_" + "_".join(sorted(names))] = names
        return self._operand(name, dtype, None)

    def _operand(self, name: str, dtype: str, step: Step | None) -> Node:
        level = Level.ELEMENT if step and step.sorts else Level.UNIT
        node = self._graph.node("operand", (), dtype, level, name)
        self._made_by[node] = step
        return node


@cached(50_000)
def cut(spec: Any, outputs: Request, parameters: tuple[str, ...], dtype: str) -> Parts:
    """The graph of the outputs, cut into parts, for these parameters and this working dtype."""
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
    """The values of some nodes of a `Parts`, from a stage's operands and its `Batch.arguments`."""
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
        arguments, known = batch.arguments(batch.active), dict(operands)
        for name, (finish, terms) in parts.items():
            found = run({str(i): x for i, x in enumerate(terms)}, scope, known, arguments)
            rows = list(found.values())
            if pred is not None and finish not in (_FINISHES[None], _FINISHES["max"]):
                # A per-class parameter is one number in a row of pixels, but must count once for
                # each pixel.
                rows = [scope.xp.broadcast_arrays(x, pred)[0] for x in rows]
            known[name] = finish(scope.xp, *rows)
        return known
