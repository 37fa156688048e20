"""Differentiates a graph, by adding the nodes of its derivatives to the same graph.

Derivatives are taken in forward mode, so the branch that a `where` leaves out never affects them.
"""

from collections.abc import Iterable, Sequence
from functools import cache, reduce
from typing import NamedTuple

from xploss._graph.nodes import (
    MAP_OVER,
    NAMED_REDUCTIONS,
    SORTS_OR_SCANS,
    Level,
    Node,
    NotFusableError,
    ancestry,
    sorts_or_scans,
)
from xploss._graph.operations import OPERATIONS
from xploss._graph.primitives import at_label, copy_into, maximum, minimum, sum_of_others
from xploss._graph.symbolic import Symbol, SymbolicNamespace
from xploss.typing import Array

Change = Array
"""A symbol, or None for a change that is known to be 0."""


def derivative(y: Symbol, x: Symbol, *, one_sided: bool = False) -> Symbol:
    """The derivative of `y` with respect to each element of `x`.

    If `y` has one value per row, this is the gradient. If it has one per element, this is the
    diagonal of the Jacobian.

    At a kink of `abs`, `maximum` or `minimum`, the result is the mean of the slopes on both sides.
    With `one_sided` it is the slope on one side, so that a second derivative taken from it is right
    where the kinks of two terms cancel.
    """
    xp = x.xp
    if x.node.level != Level.ELEMENT:
        return along(y, x, xp.asarray(1, dtype=x.dtype), one_sided=one_sided)
    seed = xp.operand("_seed", x.dtype, Level.ELEMENT)

    pulls: dict[Node, Node] = {}

    def direct(y: Symbol, x: Symbol) -> Symbol:
        slope = _or_zero(_own_part(along(y, x, seed, one_sided=one_sided, frozen=True), seed), y)
        return Symbol(xp, copy_into(xp.graph, slope.node, {**pulls})) if pulls else slope

    # Named reductions are differentiated in reverse mode. Each counts as a constant, and `y` gains
    # a term to make up for that: the reduction's argument times `pull`, the derivative of `y` with
    # respect to the reduction. `pull` is a placeholder operand, so that it is not differentiated
    # itself. `direct` puts in its real value afterwards.
    for node in reversed(ancestry([y.node])):
        if node.op in NAMED_REDUCTIONS and x.node in ancestry([node]):
            if y.node.level == Level.ELEMENT:
                raise NotFusableError("`second_derivative` must be written for such a reduction")
            pull = xp.operand(f"_pull_{node.order}", x.dtype, Level.ELEMENT)
            total = xp.reduce_over("sum_over", direct(y, Symbol(xp, node)), node.detail)
            pulls[pull.node] = total.node
            y = y + _sum(pull * _shares(xp, node, Symbol(xp, node.args[0])))
    return direct(y, x)


def along(
    y: Symbol, x: Symbol, direction: Symbol, *, one_sided: bool = False, frozen: bool = False
) -> Symbol:
    """The rate at which `y` changes as `x` moves in a direction.

    With `frozen`, named reductions count as constants.
    """
    if sorts_or_scans([y.node]):
        raise NotFusableError(SORTS_OR_SCANS)
    xp = x.xp
    changes: dict[Node, Change] = {x.node: direction}

    def change_of(root: Node) -> Change:
        for node in ancestry([root], changes):
            given = [changes[arg] for arg in node.args]
            still = not node.dtype.startswith("float") or node.op == MAP_OVER
            still = still or (frozen and node.op in NAMED_REDUCTIONS)
            if still or all(t is None for t in given):
                changes[node] = None
            elif node.op == "primitive" and (
                not node.detail.primitive.rules
                or (one_sided and node.detail.primitive in (maximum, minimum))
            ):
                changes[node] = change_of(node.detail.body)
            elif one_sided and node.op == "abs":
                changes[node] = xp.where(Symbol(xp, node.args[0]) < 0, -given[0], given[0])
            else:
                changes[node] = _push(xp, node, given)
        return changes[root]

    return _or_zero(change_of(y.node), y)


def _or_zero(change: Change, like: Symbol) -> Symbol:
    return like.xp.asarray(0, dtype=like.dtype) if change is None else change


def add_known(terms: Iterable[Change]) -> Change:
    """The sum of the terms that are not None, or None if there are no such terms."""
    known = [term for term in terms if term is not None]
    return reduce(lambda a, b: a + b, known) if known else None


def _push(xp: SymbolicNamespace, node: Node, changes: Sequence[Change]) -> Change:
    """The change in one node, from the changes in its arguments."""
    y, args = Symbol(xp, node), [Symbol(xp, arg) for arg in node.args]
    if node.op == "where":
        return xp.where(args[0], *(_or_zero(t, y) for t in changes[1:]))
    if node.op in OPERATIONS:
        if node.op == "mul" and node.args[0] is node.args[1]:
            return args[0] * (2 * changes[0])
        pairs = zip(OPERATIONS[node.op].rules, changes, strict=False)
        return add_known(rule(xp, t, y, *args) for rule, t in pairs if rule and t is not None)
    if node.op == "cast":
        return xp.astype(changes[0], node.dtype)

    # The remaining operations may reduce along the row, so each change is first broadcast to the
    # shape of its argument.
    filled: list[Change] = [
        t if t is None else xp.spread(t, x) for t, x in zip(changes, args, strict=True)
    ]
    if node.op == "primitive":
        function, position, _ = node.detail
        results = function(xp, *args)
        rules = [(rule, filled[index]) for index, rule in function.rules.items()]
        terms = [rule(xp, t, results, *args) for rule, t in rules if t is not None]
        return add_known(term[position] if isinstance(term, tuple) else term for term in terms)
    if node.op == "pick":
        return xp.take_along_axis(filled[0], args[1])
    if node.op == "max":  # elements that tie for the maximum share its derivative equally
        top = args[0] == y
        return _sum(xp.where(top, filled[0], 0.0)) / _sum(xp.astype(top, node.dtype))
    if node.op in NAMED_REDUCTIONS:
        return xp.reduce_over("sum_over", _shares(xp, node, filled[0]), node.detail)
    return _sum(filled[0])


def _shares(xp: SymbolicNamespace, node: Node, x: Symbol) -> Symbol:
    """`x`, times each element's share in a named reduction. Equal elements share a maximum."""
    if node.op == "sum_over":
        return x
    top = Symbol(xp, node.args[0]) == Symbol(xp, node)
    return xp.where(top, x, 0.0) / xp.reduce_over("sum_over", top, node.detail)


def _sum(x: Symbol) -> Symbol:
    """The sum along the row, of a value that need not vary along it."""
    if x.node.level != Level.ELEMENT:
        return x * x.xp.length
    return x.xp.sum(x, axis=-1, keepdims=True)


class _Mixture(NamedTuple):
    """The sum of weight · seed along a row, where the seed is the change in the input `x`.

    If `top` is set, it is a `sum_of_others` with that `top`: each element's sum leaves itself out.
    """

    weight: Node
    top: Node | None = None


_Terms = dict[_Mixture | None, Symbol]
"""A value that is linear in the seed, as a sum of factor · mixture. The key None stands for the
seed itself."""


def _own_part(y: Symbol, seed: Symbol) -> Change:
    """The factor by which each element of `seed` enters `y` at that same element, or in its row.

    `y` must be linear in `seed`.
    """
    xp = seed.xp
    one = xp.asarray(1, dtype=seed.dtype)
    terms: dict[Node, _Terms] = {seed.node: {None: one}}

    def terms_of(root: Node) -> _Terms:
        for node in ancestry([root], terms):
            given = [terms[arg] for arg in node.args]
            function = node.detail.primitive if node.op == "primitive" else None
            if not any(given):
                terms[node] = {}
            elif node.op == "sum" or function in (at_label, sum_of_others):
                terms[node] = _mix(xp, node, given[0], one)
            elif function:
                terms[node] = terms_of(node.detail.body)
            elif node.op == "pick":
                raise NotFusableError("the formula takes an element that no label names")
            else:
                keys = dict.fromkeys(key for found in given for key in found)
                pushed = {key: _push(xp, node, [x.get(key) for x in given]) for key in keys}
                terms[node] = {key: x for key, x in pushed.items() if x is not None}
        return terms[root]

    return add_known(
        factor if key is None else factor * Symbol(xp, key.weight)
        for key, factor in terms_of(y.node).items()
        if key is None or key.top is None
    )


def _mix(xp: SymbolicNamespace, node: Node, terms: _Terms, one: Symbol) -> _Terms:
    """The terms of a sum, an `at_label` or a `sum_of_others`, from those of its argument."""
    own, rest = terms.get(None), [Symbol(xp, arg) for arg in node.args[1:]]
    wholes = {key: x for key, x in terms.items() if key and key.top is None}
    others = {key: x for key, x in terms.items() if key and key.top is not None}

    def weighted(key: _Mixture, factor: Symbol) -> Symbol:
        return factor * Symbol(xp, key.weight)

    def of_others(x: Symbol, top: Node | None) -> Symbol:
        if top is None or x.node.level != Level.ELEMENT:
            return x * (xp.length - 1)
        return sum_of_others(xp, x, Symbol(xp, top))

    if node.op != "sum" and node.detail.primitive is at_label:

        def picked(x: Symbol) -> Symbol:
            return at_label(xp, x, *rest) if x.node.level == Level.ELEMENT else x

        here = None if own is None else picked(own)
        elsewhere = add_known(weighted(key, picked(x)) for key, x in others.items())
        weight = xp.where(rest[1], _or_zero(here, one), _or_zero(elsewhere, one))
        return _collect(
            [(_Mixture(weight.node), one), *((k, picked(x)) for k, x in wholes.items())]
        )

    returning = add_known(weighted(key, of_others(x, key.top)) for key, x in others.items())
    direct = add_known([own, returning])
    if node.op == "sum":
        total = add_known([direct, *(weighted(key, _sum(x)) for key, x in wholes.items())])
        return {_Mixture(_or_zero(total, one).node): one}
    top = node.args[1]
    return _collect(
        [
            (None, returning),
            (None, None) if direct is None else (_Mixture(direct.node, top), one),
            *((key, of_others(x, top)) for key, x in wholes.items()),
            *((key, -x) for key, x in others.items()),
        ]
    )


def _collect(parts: Sequence[tuple[_Mixture | None, Change]]) -> _Terms:
    return {key: add_known(x for k, x in parts if k == key) for key, x in parts if x is not None}


def multiplied_last(y: Symbol, factor: Node) -> Symbol:
    """Rewrites `y` as factor · coefficient + rest, for a factor that may be tiny.

    Terms that each contain the factor could be subnormal even though their sum is not, and JAX
    flushes subnormal numbers to 0.
    """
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
        """The `coefficient` and `rest` for which the node is factor · coefficient + rest."""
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
    # Without the tiny factor the coefficient may overflow, and then the original form is used.
    return xp.where(
        xp.isfinite(coefficient), add_known([Symbol(xp, factor) * coefficient, rest]), y
    )
