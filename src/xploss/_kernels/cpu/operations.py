"""The instructions for each operation of the graph."""

import operator
from collections.abc import Callable
from functools import partial

from xploss._graph.nodes import Node
from xploss._graph.operations import MATH_FUNCTIONS
from xploss._kernels.cpu import elementary
from xploss._kernels.cpu.ir import Value


def _comparison(relation: str) -> Callable[[Value, Value], Value]:
    def compare(x: Value, y: Value) -> Value:
        if x.type.dtype == "bool":  # as a signed bit, true would be less than false
            x, y = x.to("int8"), y.to("int8")
        return x.compare(relation, y)

    return compare


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.intrinsic(name, *others)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": Value.fma,
    "neg": operator.neg,
    "abs": operator.abs,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": Value.select,
    **{name: _comparison(name) for name in ("lt", "le", "eq", "ne")},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "rint", "copysign")},
    **{name: partial(elementary.from_libm, name) for name in MATH_FUNCTIONS},
    **elementary.INLINE,
}


def cost(node: Node) -> int:
    """About how many instructions a node takes."""
    if node.op == "where" and {*node.args[0].args} == {*node.args[1:]}:
        return 0  # together with its comparison, it compiles to one min or max instruction
    return 20 if node.op in MATH_FUNCTIONS else 6 if node.op in ("div", "sqrt") else 1


def apply(node: Node, args: list[Value]) -> Value:
    """Emits an elementwise node, given the values of its arguments."""
    return args[0].to(node.dtype) if node.op == "cast" else _OPERATIONS[node.op](*args)
