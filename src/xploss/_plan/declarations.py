"""What a loss declares of its inputs, parameters and options."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Input:
    """One array that a loss takes. By default it has the shape of the first.

    Attributes:
        name: Its name in messages, in `wrt=` and in the hook `derivative_<name>`.
        domain: The values it may hold.
        predicted: Whether a model produces it, as it always does the first input. A value outside
            the domain then gives NaN, where a target's raises.
        per_row: Whether it has one value for each row.
        classes: Whether integer labels, with the class axis left out, may stand for it.
        ordered: With `classes`, whether a row of C scores has labels from 0 to C. The hooks get
            1 at the places before the label, 0 at the label and −1 after it.
        broadcasts: Whether it may lack trailing axes or have axes of length 1. The name of a
            parameter allows that only while the parameter is an array.
        integer: Whether it holds integers, such as the ids of groups. The hooks get them as
            integers, so they keep every digit, and they have no gradient.
        ordinal: Whether only the order of its values matters, as for times. The hooks get them in
            their own precision, so that rounding makes no ties, and they have no gradient.
        components: For a `Rowwise` loss, the names of the numbers in each row, such as a mean and
            a scale. The hooks get them as attributes, and may return a derivative as a tuple.
    """

    name: str
    domain: Domain = REAL
    _: dataclasses.KW_ONLY
    predicted: bool = False
    per_row: bool = False
    classes: bool = False
    ordered: bool = False
    broadcasts: bool | str = False
    integer: bool = False
    ordinal: bool = False
    components: tuple[str, ...] = ()


@dataclass(frozen=True)
class Parameter:
    """What `param` declared."""

    domain: Domain
    optional: bool
    per_class: bool
    neutral: float | None
    multiplies: bool


@dataclass(frozen=True)
class Option:
    """What `option` declared."""

    choices: tuple[Any, ...] = ()
    convert: Callable[[Any], Any] | None = None
