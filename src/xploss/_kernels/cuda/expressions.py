"""The C++ for the types, names and elementwise operations of a graph."""

import math
import re
from collections.abc import Sequence

import numpy as np

from xploss._graph.nodes import Node

TYPES = {
    "bool": "bool",
    "int32": "int",
    "int64": "Index",
    "float32": "float",
    "float64": "double",
}
"""The type that a node of each dtype is computed in."""

STORED_TYPES = {
    **TYPES,
    "bool": "Flag",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "int8": "signed char",
    "int16": "short",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}

_OPERATORS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} && {}",
    "or": "{} || {}",
    "not": "!{}",
    "where": "{} ? {} : {}",
}


def identifier(name: str) -> str:
    """A name in ASCII. Callers add a suffix, so it cannot be a keyword."""
    return re.sub(r"\W", lambda found: f"u{ord(found[0]):04x}", name, flags=re.ASCII)


def variable(node: Node) -> str:
    return f"{identifier(node.detail)}_{node.order}" if node.op == "operand" else f"v{node.order}"


def literal(node: Node) -> str:
    """A constant, in a form that can be an argument of any operator."""
    value = node.detail
    if node.dtype == "bool":
        return "true" if value else "false"
    if node.dtype.startswith("int"):
        text = f"{value}{'LL' * (node.dtype == 'int64')}"
    elif math.isfinite(value):
        text = str(np.float32(value)) + "f" if node.dtype == "float32" else repr(value)
    else:
        text = "NOT_A_NUMBER" if math.isnan(value) else "INF" if value > 0 else "-INF"
        text = text if node.dtype == "float32" else f"(double){text}"
    return f"({text})" if text.startswith("-") else text


def expression(node: Node, args: Sequence[str]) -> str:
    """An elementwise node, given the names of its arguments."""
    if node.op == "cast":
        return f"({TYPES[node.dtype]}){args[0]}"
    if node.op in _OPERATORS:
        return _OPERATORS[node.op].format(*args)
    function = "fabs" if node.op == "abs" else node.op
    return f"{function}{'f' * (node.dtype == 'float32')}({', '.join(args)})"
