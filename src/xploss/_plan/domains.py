"""The sets of values that inputs and parameters may take."""

import math
from dataclasses import dataclass

from xploss.typing import Array


@dataclass(frozen=True, kw_only=True)
class Domain:
    """An interval, given by its bounds, or the few values in `among`."""

    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    among: tuple[float, ...] = ()
    overshoots: bool = False
    """Whether a value that exceeds `le` by rounding alone is accepted."""

    def outside(self, x: Array, rounding: float = 0.0) -> Array | None:
        """Where `x` is outside, or None if nothing can be. NaN is not outside."""
        if self.among:
            outside = x == x
            for value in self.among:
                outside = outside & (x != value)
            return outside
        tests = []
        if self.gt is not None:
            tests.append(x <= self.gt)
        if self.ge is not None:
            tests.append(x < self.ge)
        if self.lt is not None:
            tests.append(x >= self.lt)
        if self.le is not None:
            tests.append(x > (self.le + rounding if self.overshoots else self.le))
        return tests[0] | tests[-1] if len(tests) > 1 else next(iter(tests), None)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value, whether or not they are themselves inside."""
        if self.among:
            return min(self.among), max(self.among)
        low = next((bound for bound in (self.gt, self.ge) if bound is not None), -math.inf)
        high = next((bound for bound in (self.lt, self.le) if bound is not None), math.inf)
        return low, high

    @property
    def example(self) -> float:
        """An unremarkable value inside."""
        if self.among:
            return float(self.among[-1])
        low, high = self.bounds
        return (low + high) / 2 if high - low < math.inf else min(max(1.0, low + 1), high - 1)

    def __str__(self) -> str:
        if self.among:
            return "{" + ", ".join(f"{value:g}" for value in self.among) + "}"
        low, high = self.bounds
        return (
            f"{'(' if self.ge is None else '['}{low:g}, {high:g}{')' if self.le is None else ']'}"
        )


REAL = Domain()
NON_NEGATIVE = Domain(ge=0)
POSITIVE = Domain(gt=0)
PROBABILITY = Domain(ge=0, le=1, overshoots=True)
BINARY_LABEL = Domain(among=(-1, 0, 1))
FLAG = Domain(among=(0, 1))
