"""Writes the work of a team on one unit: the passes over its row, and its results."""

from collections.abc import Iterable

from xploss._graph.nodes import Level, Node, ancestry
from xploss._kernels.cuda.body import REDUCTIONS, TYPES, Body, Known, identifier, variable
from xploss._kernels.cuda.signature import SOFTMAX_TERM
from xploss._kernels.schedule import RowPass
from xploss._plan.stage import SCALAR


def _start(name: str) -> str:
    return f"{identifier(name)}_start"


class Unit:
    """Writes the code for one unit, whose index is in the C++ variable `unit`."""

    def __init__(self, body: Body, uniforms: Known) -> None:
        self._body = body
        self._signature = body.signature
        self._known = dict(uniforms)

    def write(self) -> None:
        """Writes the unit's passes and results, and adds its terms to the totals."""
        body, schedule = self._body, self._signature.schedule
        self._locate()
        for number, row_pass in enumerate(schedule.passes, 1):
            body.line()
            body.line(f"// Pass {number} of {len(schedule.passes)} over the row")
            # Passes alternate in direction, so each starts on the part of the row that is still in
            # the cache.
            self._write_pass(row_pass, backwards=number % 2 == 0)

        if schedule.unit_results or schedule.totals:
            body.line()
            results = self._evaluate(schedule.unit_results.values())
            terms = self._evaluate(total.args[0] for total in schedule.totals)
            with body.braces(f"if ({self._signature.team}::rank() == 0)"):
                for name, value in zip(schedule.unit_results, results, strict=True):
                    body.line(f"put(*{_start(name)}, {value});")
                for total, term in zip(schedule.totals, terms, strict=True):
                    body.line(f"total{total.order}.add({term});")

    def _locate(self) -> None:
        body, signature = self._body, self._signature
        body.line("const auto point = locate(unit, a.unit_sizes);")
        for access in signature.arrays:
            if access.storage != SCALAR and access.level in (Level.UNIT, Level.ELEMENT):
                name = identifier(access.name)
                body.line(
                    f"const auto {_start(access.name)} = "
                    f"a.{name}_data + offset(point, a.{name}_unit_strides);"
                )
        count, last = "a.row_count", signature.unit_rank - 1
        if signature.ragged:
            count = f"point[{last}] == a.unit_sizes[{last}] - 1 ? a.last_row_count : {count}"
        body.line(f"const Index count = {count};")
        body.find_head("count", _start)

    def _evaluate(self, roots: Iterable[Node]) -> list[str]:
        """Writes nodes that have one value for the whole unit, and returns their C++."""
        roots = list(roots)
        for node in ancestry(roots, self._known):
            if node.op == "pick" and node not in self._known:
                self._pick(node)
        return self._body.evaluate(roots, self._known, lambda name: f"widen({_start(name)}[0])")

    def _pick(self, node: Node) -> None:
        body, (source, position) = self._body, node.args
        needs = [need for need in ancestry([source], self._known) if need.level != Level.ELEMENT]
        index, *_ = self._evaluate([position, *needs])

        def read(name: str) -> str:
            return f"widen({_start(name)}[picked * a.{identifier(name)}_row_strides[0]])"

        body.line(f"{TYPES[node.dtype]} {variable(node)};")
        with body.braces(""):
            # The index is clamped, so that no value from the graph can address memory beyond the
            # row.
            body.line(f"const Index picked = clamp({index}, count);")
            (value,) = body.evaluate([source], dict(self._known), read)
            body.line(f"{variable(node)} = {value};")
        self._known[node] = variable(node)

    def _write_pass(self, row_pass: RowPass, backwards: bool) -> None:
        body, team = self._body, self._signature.team
        self._evaluate(row_pass.invariants)

        softmaxes = {
            term: f"softmax{term.order}" for term in row_pass.body if term.op == SOFTMAX_TERM
        }
        peaks = {term.args[0]: f"{name}.peak" for term, name in softmaxes.items()}
        results, plain = {}, {}
        for node in row_pass.reductions:
            (term,) = node.args
            if term in softmaxes:
                results[node] = f"{softmaxes[term]}.{node.detail}()"
            elif node.op == "max" and term in peaks:
                results[node] = peaks[term]
            else:
                plain[node] = f"{node.op}{node.order}"
                results[node] = f"{team}::combine({plain[node]}).result()"

        for term, name in softmaxes.items():
            body.line(f"auto {name} = OnlineSoftmax<{TYPES[term.dtype]}>::empty();")
        for node, name in plain.items():
            body.line(f"auto {name} = {REDUCTIONS[node.op].format(TYPES[node.dtype])}::empty();")

        terms = [arg for node in [*softmaxes, *plain] for arg in node.args]
        stores, known = row_pass.stores, self._known
        with body.walk("row", "count", _start, terms, stores, known, backwards) as packs:
            for term, name in softmaxes.items():
                body.line(f"{name}.add({', '.join(packs[arg] for arg in term.args)});")
            for node, name in plain.items():
                body.line(f"add_all({name}, {packs[node.args[0]]});")

        for name in softmaxes.values():
            body.line(f"{name}.combine<{team}>();")
        for node, result in results.items():
            body.define(node, result, known)
