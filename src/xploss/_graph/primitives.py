"""Functions that a graph records by name, so that a later step can treat each as a whole.

This file also defines the primitives that tracing and differentiation themselves need.
"""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from xploss._graph.nodes import ROW_REDUCTIONS, WHOLE_ROW, Graph, Level, Node, ancestry
from xploss._graph.operations import Rule
from xploss.typing import Array, Namespace

Lowering = Callable[..., Sequence[Node] | None]
"""A replacement for a primitive's body. It takes a graph and the primitive's inputs, and returns
the outputs, or None to keep the usual body."""

ONE_PASS_BODIES: dict[str, Callable[..., Array]] = {}
"""What `primitive.one_pass` has decorated, by the primitive's name."""

GUESSES: dict[str, Callable[..., tuple[Array, Array]]] = {}
"""What `primitive.guess` has decorated, by the primitive's name."""

_OWN_LEVEL = frozenset({*ROW_REDUCTIONS, *WHOLE_ROW, "pick", "call"})
"""The operations whose level is not that of their arguments."""


class primitive:
    """Decorates a function of a namespace and arrays, which returns an array or a tuple of them.

    Tracing records it as one operation, so that it can have a derivative `rule` of its own. A
    device or an array library may have its own version, which it finds by the function's name.
    """

    def __init__(self, function: Callable[..., Array]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name = function.__name__
        self.rules: dict[int, Rule] = {}

    def __call__(self, xp: Namespace, *inputs: Array) -> Array:
        record = getattr(xp, "record_primitive", None)
        return record(self, inputs) if record else self.function(xp, *inputs)

    def rule(self, argument: int) -> Callable[[Rule], Rule]:
        """Decorates `rule(xp, t, y, *inputs)`: the change in `y` when that input changes by `t`.

        The rule must be linear in `t`, and no condition in it may depend on `t`. If a primitive has
        no rules, its body is differentiated. If it has any, an input without a rule counts as
        constant.
        """
        return lambda rule: self.rules.setdefault(argument, rule)

    def one_pass(self, body: Callable[..., Array]) -> None:
        """Decorates a second body, none of whose reductions waits for another.

        It is for accelerators, where arithmetic costs less than a further reading of the row. It is
        never differentiated, and may use `xp.fold`.
        """
        ONE_PASS_BODIES[self.name] = body

    def guess(self, body: Callable[..., tuple[Array, Array]]) -> None:
        """Decorates a body that returns a guess at the one result, and the rows where it is exact.

        A CPU kernel tries it first, if that saves a pass over the row. It is never differentiated.
        """
        GUESSES[self.name] = body


class Output(NamedTuple):
    """The `detail` of a primitive's node."""

    primitive: primitive
    position: int
    body: Node
    """The same value, as the operations in the function's body compute it."""

    def __repr__(self) -> str:
        return f"{self.primitive.name}[{self.position}] {self.body.order}"


def copy_into(
    graph: Graph,
    root: Node,
    copies: dict[Node, Node],
    kept: Container[str] | None = None,
    lowerings: Mapping[str, Lowering] = MappingProxyType({}),
) -> Node:
    """Copies `root` into `graph`, and returns the copy.

    `copies` maps the nodes that are already copied to their copies, and gains the new ones.

    A primitive is replaced by its entry in `lowerings`, if that applies. Otherwise it is replaced
    by its body, unless `kept` names it or is None.
    """
    for node in ancestry([root], copies):
        args, detail, level = tuple(copies[arg] for arg in node.args), node.detail, node.level
        if node.op == "primitive":
            lower = lowerings.get(detail.primitive.name)
            if outputs := lower and lower(graph, *args):
                copies[node] = outputs[detail.position]
                continue
            body = copies[node] = copy_into(graph, detail.body, copies, kept, lowerings)
            if kept is not None and detail.primitive.name not in kept:
                continue
            detail, level = detail._replace(body=body), body.level
        elif args and level != Level.FINAL and node.op not in _OWN_LEVEL:
            level = max(arg.level for arg in args)
        copies[node] = graph.node(node.op, args, node.dtype, level, detail)
    return copies[root]


def expand(
    results: Mapping[str, Node],
    lowerings: Mapping[str, Lowering] = MappingProxyType({}),
    kept: Container[str] = (),
) -> Mapping[str, Node]:
    """The results with each primitive replaced by its lowering or, unless `kept`, by its body."""
    if all(node.op != "primitive" for node in ancestry(results.values())):
        return results
    graph = Graph()
    copies: dict[Node, Node] = {}
    return {name: copy_into(graph, node, copies, kept, lowerings) for name, node in results.items()}


@primitive
def sign(xp: Namespace, x: Array) -> Array:
    return xp.where(x > 0, 1, xp.where(x < 0, -1, x))


@primitive
def maximum(xp: Namespace, x: Array, y: Array) -> Array:
    return xp.where((x < y) | xp.isnan(y), y, x)


@primitive
def minimum(xp: Namespace, x: Array, y: Array) -> Array:
    return xp.where((y < x) | xp.isnan(y), y, x)


@primitive
def logaddexp(xp: Namespace, x: Array, y: Array) -> Array:
    return xp.maximum(x, y) + xp.log1p(_decay(xp, x, y))


def _decay(xp: Namespace, x: Array, y: Array) -> Array:
    """exp(−|x − y|), which is 1 for equal infinities."""
    return xp.exp(xp.where((x == y) & xp.isinf(x), 0.0, xp.where(x < y, x - y, y - x)))


def _if_above(xp: Namespace, t: Array, x: Array, y: Array) -> Array:
    """`t` where x > y, and half of it at a tie."""
    return xp.where(x > y, t, xp.where(x == y, 0.5 * t, 0.0))


def _by_share(xp: Namespace, t: Array, x: Array, y: Array, own_is_less: Array) -> Array:
    return xp.where(own_is_less, _decay(xp, x, y), 1.0) / (1 + _decay(xp, x, y)) * t


sign.rule(0)(lambda xp, t, y, x: None)
maximum.rule(0)(lambda xp, t, _, x, y: _if_above(xp, t, x, y))
maximum.rule(1)(lambda xp, t, _, x, y: _if_above(xp, t, y, x))
minimum.rule(0)(lambda xp, t, _, x, y: _if_above(xp, t, y, x))
minimum.rule(1)(lambda xp, t, _, x, y: _if_above(xp, t, x, y))
logaddexp.rule(0)(lambda xp, t, _, x, y: _by_share(xp, t, x, y, x < y))
logaddexp.rule(1)(lambda xp, t, _, x, y: _by_share(xp, t, x, y, ~(x < y)))

STANDARD = {function.name: function for function in (sign, maximum, minimum, logaddexp)}


@primitive
def sum_of_others(xp: Namespace, x: Array, top: Array) -> Array:
    """For each element, the sum of the rest of its row.

    `top` marks the elements that may dwarf the rest, for which `row_sum(x) - x` would cancel.
    """
    head, tail = xp.where(top, x, 0.0), xp.where(top, 0.0, x)
    of_head, of_tail = (xp.sum(part, axis=-1, keepdims=True) - part for part in (head, tail))
    return of_tail + of_head


@sum_of_others.one_pass
def _(xp: Namespace, x: Array, top: Array) -> Array:
    """Sets the largest element apart, since `top` would have to be found first."""

    def merge(xp: Namespace, a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
        stays = xp.abs(a[0]) >= xp.abs(b[0])
        return xp.where(stays, a[0], b[0]), a[1] + b[1] + xp.where(stays, b[0], a[0])

    largest, rest = xp.fold(merge, (0.0, 0.0), x, xp.zeros_like(x))
    return rest + (largest - x)


@primitive
def at_label(xp: Namespace, x: Array, labels: Array, is_label: Array) -> Array:
    """The element of each row that its label names, which `is_label` also marks."""
    return xp.take_along_axis(xp.broadcast_arrays(x, is_label)[0], labels, axis=-1)


sum_of_others.rule(0)(lambda xp, t, y, x, top: sum_of_others(xp, t, top))
at_label.rule(0)(lambda xp, t, y, x, labels, is_label: at_label(xp, t, labels, is_label))
