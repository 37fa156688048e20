"""Writes the statements of a kernel: graph nodes, and walks over the elements of arrays."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np

from xploss._graph.nodes import Level, Node, ancestry
from xploss._kernels.cuda.signature import Signature
from xploss._plan.stage import SCALAR

REDUCTIONS = {"sum": "Sum<{}>", "max": "Maximum<{}>", "any": "Any"}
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


Known = dict[Node, str]
"""The C++ for each node that is in scope."""

Read = Callable[[str], str]
"""Gives the C++ that reads the current element of an array."""


class Body:
    """Lines of C++, in which `a` is the struct of arguments."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.access = {access.name: access for access in signature.arrays}
        self.lines: list[str] = []
        self._indent = ""

    def line(self, text: str = "") -> None:
        self.lines.append(text if text[:1] in ("", "#") else self._indent + text)

    @contextmanager
    def braces(self, opening: str, closing: str = "") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        outer, self._indent = self._indent, self._indent + "    "
        yield
        self._indent = outer
        self.line("}" + closing)

    def define(self, node: Node, value: str, known: Known) -> None:
        known[node] = variable(node)
        self.line(f"const {TYPES[node.dtype]} {known[node]} = {value};")

    def evaluate(self, roots: Iterable[Node], known: Known, read: Read | None = None) -> list[str]:
        """Writes what `roots` need and `known` lacks."""
        roots = list(roots)
        for node in ancestry(roots, known):
            if node.op == "constant":
                known[node] = literal(node)
            elif node.op == "length":
                self.define(node, "a.length", known)
            elif node.op != "operand":
                self.define(node, expression(node, [known[arg] for arg in node.args]), known)
            elif self.access[node.detail].storage == SCALAR:
                self.define(node, f"a.{identifier(node.detail)}_data", known)
            elif node.level == Level.UNIFORM:
                self.define(node, f"widen(*a.{identifier(node.detail)}_data)", known)
            else:
                assert read is not None
                self.define(node, read(node.detail), known)
        return [known[node] for node in roots]

    def find_head(self, count: str, start: Callable[[str], str]) -> None:
        """For wide loads, defines `head`: the number of elements before the first aligned one."""
        if (width := self.signature.width) > 1:
            starts = ", ".join(start(a.name) for a in self.signature.arrays if a.contiguous)
            self.line(f"const Index head = unaligned_head<{width}>({count}, {starts});")

    @contextmanager
    def walk(
        self,
        loops: Literal["unit", "row"],
        count: str,
        start: Callable[[str], str],
        terms: Sequence[Node],
        stores: Mapping[str, Node],
        known: Known,
        backwards: bool = False,
    ) -> Iterator[Known]:
        """Visits each element, and writes `stores`. `start` gives each array's first element.

        It yields the name of a C++ `Pack` for each of `terms`, with the values that this thread has
        just computed, for the caller to add to its reductions.
        """
        signature, roots = self.signature, list(dict.fromkeys([*terms, *stores.values()]))
        call, end = f"walk<{signature.team}>({count}, [&](Span<1, 1> span)", ");"
        if signature.width > 1:
            shape, way = f"{signature.width}, {signature.runs}", "back" if backwards else "for"
            call = f"walk<{signature.team}, {shape}, {way}wards>({count}, head, EACH_SPAN({shape},"
            end = "));"
        loaded = [
            node.detail
            for node in ancestry(roots, known)
            if node.op == "operand" and self.access[node.detail].storage != SCALAR
        ]

        def element(name: str) -> str:
            return f"{start(name)}[offset(points[k], a.{identifier(name)}_{loops}_strides)]"

        def read(name: str) -> str:
            contiguous = self.access[name].contiguous
            return f"{identifier(name)}_pack[k]" if contiguous else f"widen({element(name)})"

        with self.braces(call, end):
            self.line("constexpr int N = decltype(span)::count;")
            if not all(self.access[name].contiguous for name in [*loaded, *stores]):
                self.line(f"const auto points = locate(span, a.{loops}_sizes);")
            for name in loaded:
                if self.access[name].contiguous:
                    self.line(f"const auto {identifier(name)}_pack = load({start(name)}, span);")
            packs = {node: f"pack{node.order}" for node in roots}
            for node, pack in packs.items():
                self.line(f"Pack<{TYPES[node.dtype]}, N> {pack};")

            self.line("UNROLL")
            with self.braces("for (int k = 0; k < N; ++k)"):
                for node, value in zip(roots, self.evaluate(roots, dict(known), read), strict=True):
                    self.line(f"{packs[node]}[k] = {value};")
                for name, node in stores.items():
                    if not self.access[name].contiguous:
                        self.line(f"put({element(name)}, {packs[node]}[k]);")
            for name, node in stores.items():
                if self.access[name].contiguous:
                    self.line(f"store({start(name)}, span, {packs[node]});")
            yield packs
