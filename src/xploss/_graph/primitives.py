"""Functions that a graph records by name, so that a later step can treat each as a whole."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from xploss._graph.nodes import Graph, Node, ancestry
from xploss._graph.symbolic import SymbolicNamespace
from xploss.typing import Array, Namespace

Lowering = Callable[..., Sequence[Node] | None]
"""Takes a graph and a primitive's inputs. Gives its outputs, or None to leave it its own body."""


class primitive:
    """Decorates a function of a namespace and arrays, which returns an array or a tuple of them.

    On symbols, each output is one node whose `op` is `"primitive"` and whose `args` are the inputs.
    """

    def __init__(self, function: Callable[..., Array]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__

    def __call__(self, xp: Namespace, *inputs: Array) -> Array:
        if not isinstance(xp, SymbolicNamespace):
            return self.function(xp, *inputs)
        inputs = tuple(map(xp.asarray, inputs))
        result = self.function(xp, *inputs)
        outputs = tuple(
            xp.symbol("primitive", inputs, x.dtype, x.node.level, Output(self, position, x.node))
            for position, x in enumerate(result if isinstance(result, tuple) else [result])
        )
        return outputs if isinstance(result, tuple) else outputs[0]


class Output(NamedTuple):
    """The `detail` of a primitive's node."""

    primitive: primitive
    position: int
    body: Node
    """The same value, as the function computes it."""

    def __repr__(self) -> str:
        return f"{self.primitive.name}[{self.position}]"


def expand(
    results: Mapping[str, Node], lowerings: Mapping[str, Lowering] = MappingProxyType({})
) -> Mapping[str, Node]:
    """The results without primitives. Each becomes its body, or the lowering of its name."""
    if all(node.op != "primitive" for node in ancestry(results.values())):
        return results
    graph = Graph()
    copies: dict[Node, Node] = {}

    def copy(root: Node) -> Node:
        for node in ancestry([root], copies):
            args = tuple(copies[arg] for arg in node.args)
            if node.op != "primitive":
                copies[node] = graph.node(node.op, args, node.dtype, node.level, node.detail)
                continue
            lower = lowerings.get(node.detail.primitive.name)
            outputs = lower(graph, *args) if lower else None
            copies[node] = outputs[node.detail.position] if outputs else copy(node.detail.body)
        return copies[root]

    return {name: copy(node) for name, node in results.items()}
