"""Runs a graph on the arrays of any library."""

from collections.abc import Callable, Mapping
from typing import Any

from xploss._graph.nodes import ROW_REDUCTIONS, Level, Node, ancestry
from xploss._graph.operations import OPERATIONS
from xploss._graph.primitives import expand
from xploss.typing import Array, Namespace


class Replay:
    """The operations behind some results, each done once and dropped after its last use.

    `native` names the primitives that the library's namespace has its own version of.
    """

    def __init__(self, results: Mapping[str, Node], native: frozenset[str] = frozenset()) -> None:
        self._results = expand(results, kept=native)
        self.nodes = ancestry(self._results.values())
        last_use = {arg: node for node in self.nodes for arg in node.args}
        self._dropped: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for arg in last_use.keys() - self._results.values():
            self._dropped[last_use[arg]].append(arg)

    def __call__(
        self,
        xp: Namespace,
        operand: Callable[[str], Array],
        length: int,
        dtype_named: Callable[[str], Any],
        device: Any,
        **others: Callable[[Array], Array],
    ) -> dict[str, Array]:
        """The results, as fresh arrays. `others` does the operations that the standard lacks."""
        values: dict[Node, Any] = {}
        calls: dict[tuple[str, tuple[Node, ...]], dict[int, Array]] = {}

        def full(shape: tuple[int, ...], value: Any, node: Node) -> Array:
            return xp.full(shape, value, dtype=dtype_named(node.dtype), device=device)

        def is_number(node: Node) -> bool:
            return node.op == "constant" and node.level != Level.ELEMENT

        def array(node: Node) -> Array:
            return full((), node.detail, node) if is_number(node) else values[node]

        def compute(node: Node) -> Any:
            op, args = node.op, node.args
            if op == "operand":
                return operand(node.detail)
            if op == "constant":
                return node.detail if is_number(node) else full((length,), node.detail, node)
            if op == "length":
                return full((), length, node)
            if op == "cast":
                return xp.astype(array(args[0]), dtype_named(node.dtype))
            if op == "where":
                if_true = array(args[1]) if is_number(args[2]) else values[args[1]]
                return xp.where(array(args[0]), if_true, values[args[2]])
            if op in ROW_REDUCTIONS:
                return getattr(xp, op)(values[args[0]], axis=-1, keepdims=True)
            if op == "pick":
                x, index = map(array, args)
                return xp.take_along_axis(
                    xp.broadcast_to(x, (*index.shape[:-1], length)), index, axis=-1
                )
            if op == "primitive":
                name, position = node.detail.primitive.name, node.detail.position
                if (name, args) not in calls:
                    found = getattr(xp, name)(*map(array, args))
                    calls[name, args] = dict(enumerate(found if type(found) is tuple else [found]))
                return calls[name, args].pop(position)
            if op not in OPERATIONS:
                return others[op](array(args[0]))
            operation = OPERATIONS[op]
            if operation.operator and not all(map(is_number, args)):
                return operation.operator(*(values[arg] for arg in args))
            return getattr(xp, operation.standard)(*map(array, args))

        for node in self.nodes:
            values[node] = compute(node)
            for dropped in self._dropped[node]:
                del values[dropped]

        results: dict[str, Array] = {}
        for name, node in self._results.items():
            x = array(node)
            shared = node.op == "operand" or any(x is other for other in results.values())
            results[name] = xp.astype(x, x.dtype, copy=True) if shared else x
        return results
