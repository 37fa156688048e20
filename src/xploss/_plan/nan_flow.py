"""Finds the formulas that pass on a NaN by themselves, so that the core need not.

It matters under XLA, which stores a whole array for any selection that feeds a sum.
"""

from functools import lru_cache
from typing import Any

from xploss._graph.nodes import Level, Node, ancestry
from xploss._graph.symbolic import SymbolicNamespace
from xploss._plan.request import VALUE

_CARRIERS = frozenset({"add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "log", "log1p"})


@lru_cache(maxsize=1024)
def formula_carries_nan(spec: Any, operands: frozenset[str]) -> bool:
    """Whether an elementwise formula is certain to be NaN wherever one of these operands is."""
    if spec.cls._has_rows:
        return False
    xp = SymbolicNamespace("float32", row_rank=0)
    symbols = {name: xp.symbol("operand", (), "float32", Level.UNIT, name) for name in operands}
    loss = spec.bind([symbols.get(name) for name in spec.parameters])
    try:
        value = loss._evaluate(VALUE, xp, *(symbols[name] for name in spec.input_names)).node
    except Exception:  # it cannot be traced, so nothing is certain
        return False

    carried: dict[Node, set[str]] = {}
    for node in ancestry([value]):
        carried[node] = {node.detail} if node.op == "operand" else set()
        # XLA turns a product with a cast condition into a selection.
        if node.op in _CARRIERS and all(arg.op != "cast" for arg in node.args):
            carried[node] = set().union(*(carried[arg] for arg in node.args))
    return carried[value] == operands
