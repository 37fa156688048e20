"""Takes a factor that may be tiny out of a sum of products, so that it multiplies last.

Terms that each hold it could be subnormal where their sum is not, and JAX flushes those to 0.
"""

from functools import cache

from xploss._graph.derive import Change, add_known
from xploss._graph.nodes import Node
from xploss._graph.symbolic import Symbol


def multiplied_last(y: Symbol, factor: Node) -> Symbol:
    """`y`, as factor · coefficient + rest."""
    xp = y.xp

    def product(a: Change, b: Change) -> Change:
        return None if a is None or b is None else a * b

    def choice(condition: Symbol, a: Change, b: Change) -> Change:
        if a is None and b is None:
            return None
        return xp.where(
            condition, *(xp.asarray(0, dtype=y.dtype) if x is None else x for x in (a, b))
        )

    @cache
    def split(node: Node) -> tuple[Change, Change]:
        """Its coefficient and its rest."""
        if node is factor:
            return xp.asarray(1, dtype=y.dtype), None
        whole, args = Symbol(xp, node), [Symbol(xp, arg) for arg in node.args]
        if node.op == "constant" and node.detail == 0:
            return None, None
        if node.op not in ("add", "sub", "neg", "mul", "div", "where"):
            return None, whole
        parts = [split(arg) for arg in node.args[: 1 if node.op == "div" else None]]
        if all(coefficient is None for coefficient, _ in parts):
            return None, whole
        (a, b), (c, d) = parts[-2:] if len(parts) > 1 else parts * 2
        if node.op == "mul":
            return add_known([product(a, args[1]), product(b, c)]), product(b, d)
        if node.op == "where":
            return choice(args[0], a, c), choice(args[0], b, d)
        if node.op == "div":
            return a / args[1], None if b is None else b / args[1]
        if node.op != "add":
            c, d = product(c, -1), product(d, -1)
        return (c, d) if node.op == "neg" else (add_known([a, c]), add_known([b, d]))

    coefficient, rest = split(y.node)
    if coefficient is None:
        return y
    # Without the factor, a product may overflow.
    return xp.where(
        xp.isfinite(coefficient), add_known([Symbol(xp, factor) * coefficient, rest]), y
    )
