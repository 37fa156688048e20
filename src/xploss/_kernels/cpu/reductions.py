"""Running reductions, held in vectors that a loop carries."""

import math
import operator
from collections.abc import Sequence

from xploss._graph.nodes import Node
from xploss._kernels.cpu.ir import INDEX, Carried, Function, Type, Value

_STEPS_TO_SETTLE = 4


class _Reduction:
    """A running reduction. Its state is a few vectors, whose lanes stay apart until `combine`."""

    def start(self, function: Function, lanes: int) -> list[Value]:
        raise NotImplementedError

    def add(self, state: Carried, x: Value, mask: Value | None) -> list[Value]:
        raise NotImplementedError

    def settle(self, state: Carried) -> Carried:
        """The state after the work that is due every few steps, and after the last step."""
        return state

    def combine(self, state: Carried) -> list[Value]:
        """The state of all lanes together, as scalars."""
        raise NotImplementedError

    def result(self, state: Carried) -> Value:
        return state[0]


class _WideSum(_Reduction):
    """A sum of float32 terms that moves to float64 every few steps, to be accurate at any length.

    If all lanes are to be combined in the end, `pairs` first adds them in pairs, so that half as
    many are converted.
    """

    def __init__(self, dtype: str, *, pairs: bool) -> None:
        self._dtype, self._pairs = dtype, pairs

    def start(self, function: Function, lanes: int) -> list[Value]:
        wide = Type(self._dtype, lanes // 2 if self._pairs else lanes)
        return [function.constant(wide, 0.0), function.constant(Type("float32", lanes), 0.0)]

    def add(self, state: Carried, x: Value, mask: Value | None) -> list[Value]:
        return [state[0], state[1] + (mask.select(x, 0.0) if mask else x)]

    def settle(self, state: Carried) -> Carried:
        wide, x = state
        return [
            wide + (operator.add(*x.halves()) if self._pairs else x).to(self._dtype),
            x.like(0.0),
        ]

    def combine(self, state: Carried) -> list[Value]:
        return [state[0].fold(operator.add)]


class _CompensatedSum(_Reduction):
    """A float64 sum, beside the sum of what each addition rounded away."""

    def start(self, function: Function, lanes: int) -> list[Value]:
        return [function.constant(Type("float64", lanes), 0.0)] * 2

    def add(self, state: Carried, x: Value, mask: Value | None) -> list[Value]:
        x = mask.select(x, 0.0) if mask else x
        total = state[0] + x
        taken = total - state[0]
        return [total, state[1] + ((state[0] - (total - taken)) + (x - taken))]

    def combine(self, state: Carried) -> list[Value]:
        return [self.result(state).fold(operator.add), state[0].lane(0).like(0.0)]

    def result(self, state: Carried) -> Value:
        # If the sum is infinite, its correction is NaN and is left out.
        return state[1].is_nan.select(state[0], state[0] + state[1])


class _Maximum(_Reduction):
    """A maximum, with a separate flag for NaN, which keeps both dependency chains short."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def start(self, function: Function, lanes: int) -> list[Value]:
        lowest = function.constant(Type(self._dtype, lanes), -math.inf)
        return [lowest, function.constant(Type("bool", lanes), False).as_mask()]

    def add(self, state: Carried, x: Value, mask: Value | None) -> list[Value]:
        x = mask.select(x, -math.inf) if mask else x
        return [state[0].at_least(x), state[1] | x.is_nan.as_mask()]

    def combine(self, state: Carried) -> list[Value]:
        return [state[0].fold(Value.at_least), state[1].from_mask().any()]

    def result(self, state: Carried) -> Value:
        return state[1].from_mask().select(math.nan, state[0])


class _Any(_Reduction):
    def start(self, function: Function, lanes: int) -> list[Value]:
        return [function.constant(Type("bool", lanes), False).as_mask()]

    def add(self, state: Carried, x: Value, mask: Value | None) -> list[Value]:
        return [state[0] | (x & mask if mask else x).as_mask()]

    def combine(self, state: Carried) -> list[Value]:
        return [state[0].from_mask().any()]

    def result(self, state: Carried) -> Value:
        return state[0].from_mask()


class Reductions:
    """The reductions of one loop, with their states laid end to end."""

    def __init__(
        self,
        function: Function,
        nodes: Sequence[Node],
        lanes: int,
        *,
        lanes_apart: bool,
        steps: int = 0,
    ) -> None:
        """Sets up one running reduction for each node.

        With `lanes_apart`, read the results with `per_lane`, and otherwise with `over_lanes`.

        `steps` is a bound on the number of steps in the loop, or 0 if none is known.
        """
        # A short sum has too few roundings to need float64.
        is_short = 0 < steps <= _STEPS_TO_SETTLE**2
        self._parts: list[tuple[_Reduction, slice]] = []
        self.start: list[Value] = []
        for node in nodes:
            reduction: _Reduction
            if node.dtype == "bool":
                reduction = _Any()
            elif node.op == "max":
                reduction = _Maximum(node.dtype)
            elif node.dtype == "float64" or not lanes:
                reduction = _CompensatedSum()
            else:
                reduction = _WideSum("float32" if is_short else "float64", pairs=not lanes_apart)
            first = len(self.start)
            self.start += reduction.start(function, lanes)
            self._parts.append((reduction, slice(first, len(self.start))))
        self._counts = any(isinstance(r, _WideSum) for r, _ in self._parts)
        self.start += [function.constant(INDEX, 0)] * self._counts

    def add(self, state: Carried, values: Sequence[Value], mask: Value | None) -> Carried:
        sums = [
            updated
            for (reduction, part), x in zip(self._parts, values, strict=True)
            for updated in reduction.add(state[part], x, mask)
        ]
        if not self._counts:
            return sums
        count = state[-1] + 1
        is_due = (count % _STEPS_TO_SETTLE).compare("eq", 0)
        return [*count.function.when(is_due, sums, self._settle), count]

    def _settle(self, state: Carried) -> Carried:
        return [x for reduction, part in self._parts for x in reduction.settle(state[part])]

    def per_lane(self, state: Carried) -> list[Value]:
        """What each lane has reduced. Sums may still be in float64."""
        state = self._settle(state)
        return [reduction.result(state[part]) for reduction, part in self._parts]

    def over_lanes(self, state: Carried) -> list[Value]:
        """What all lanes have reduced, as scalars. Sums may still be in float64."""
        state = self._settle(state)
        return [reduction.result(reduction.combine(state[part])) for reduction, part in self._parts]
