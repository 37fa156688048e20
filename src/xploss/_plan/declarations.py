"""What a loss declares of its inputs, parameters and options."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

from xploss.typing import Array


@dataclass(frozen=True, kw_only=True)
class Domain:
    """An interval, given by its bounds, or the few values in `among`.

    The usual ones are `Domain.REAL`, `NON_NEGATIVE`, `POSITIVE`, `PROBABILITY`, `FLAG` for 0 and 1,
    and `BINARY_LABEL`, which has −1 too.
    """

    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    among: tuple[float, ...] = ()
    overshoots: bool = False
    """Whether a value that exceeds `le` by rounding alone is accepted."""

    BINARY_LABEL: ClassVar["Domain"]
    NON_NEGATIVE: ClassVar["Domain"]
    POSITIVE: ClassVar["Domain"]
    PROBABILITY: ClassVar["Domain"]
    FLAG: ClassVar["Domain"]
    REAL: ClassVar["Domain"]

    def __post_init__(self) -> None:
        if None not in (self.gt, self.ge) or None not in (self.lt, self.le):
            raise ValueError("A range takes only one of gt and ge, and only one of lt and le.")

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


Domain.REAL = Domain()
Domain.NON_NEGATIVE = Domain(ge=0)
Domain.POSITIVE = Domain(gt=0)
Domain.PROBABILITY = Domain(ge=0, le=1, overshoots=True)
Domain.BINARY_LABEL = Domain(among=(-1, 0, 1))
Domain.FLAG = Domain(among=(0, 1))


class Span(Enum):
    """The axes of the prediction along which an operand runs."""

    ELEMENTS = "all of them"
    UNITS = "those that are not within a unit"
    CLASSES = "that of the classes alone"


@dataclass(frozen=True)
class Input:
    """One array that a loss takes. By default it has the shape of the first.

    Attributes:
        name: Its name in messages, in `wrt=` and in the hook `derivative_<name>`.
        domain: The values it may hold.
        predicted: Whether a model produces it. That always holds for the first input. A predicted
            value outside the domain gives NaN, while a target outside it raises.
        per_row: Whether it has one value for each row.
        classes: Whether integer labels, with the class axis left out, may stand for it.
        ordered: With `classes`, whether a row of C scores has labels from 0 to C. The hooks get
            1 at the places before the label, 0 at the label and −1 after it.
        broadcasts: Whether it may lack trailing axes or have axes of length 1. If this is the
            name of a parameter, the input may do so only when that parameter is an array.
        integer: Whether it holds integers, such as the ids of groups. The hooks get them as
            integers, so they keep every digit, and they have no gradient.
        ordinal: Whether only the order of its values matters, as for times. The hooks get them in
            their own precision, so that rounding makes no ties, and they have no gradient.
        components: For a `Rowwise` loss, the names of the numbers in each row, such as a mean and
            a scale. The hooks get them as attributes, and may return a derivative as a tuple.
        axes: For an input whose shape does not follow from the first's, the name of each axis.
            Axes of one name have one length, and a first "..." stands for any number of axes.
        optional: Whether a call may leave it out. The hooks then get None.
        padding: A value that adds nothing to its row. If every input that runs along the row has
            one, a `Rowwise` loss takes a `where` for each element.
        as_class_target: Whether the hooks get it as a `ClassTarget`. `Multiclass` sets this.
    """

    name: str
    domain: Domain = Domain.REAL
    _: dataclasses.KW_ONLY
    predicted: bool = False
    per_row: bool = False
    classes: bool = False
    ordered: bool = False
    broadcasts: bool | str = False
    integer: bool = False
    ordinal: bool = False
    components: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()
    optional: bool = False
    padding: float | None = None
    as_class_target: bool = False

    @property
    def span(self) -> Span:
        return Span.UNITS if self.per_row else Span.ELEMENTS


# A loss is a tree of fields. Each kind of field can `split` its value into a static part, on which
# compiled code depends, and the values of parameters, on which it does not. `join` undoes that.


@dataclass(frozen=True)
class Option:
    """A field that `option` declared. Its whole value is static."""

    choices: tuple[Any, ...] = ()
    convert: Callable[[Any], Any] | None = None

    def split(self, value: Any) -> tuple[Any, tuple[Any, ...]]:
        return value, ()

    def join(self, static: Any, values: Iterator[Any]) -> Any:
        return static

    def parameters(self, path: str, static: Any) -> dict[str, "Parameter"]:
        """The parameters within the field, each under its path, such as `terms[1].delta`."""
        return {}


@dataclass(frozen=True)
class Parameter:
    """A field that `param` declared. It has no static part."""

    domain: Domain = Domain.REAL
    optional: bool = False
    per_class: bool = False
    neutral: float | None = None
    multiplies: bool = False
    per_element: bool = False
    """Whether it belongs to a nested elementwise loss, and so may vary within a row."""

    def span(self, of_unit: Span) -> Span:
        """Its axes, given those of an ordinary parameter of the same loss."""
        return Span.CLASSES if self.per_class else Span.ELEMENTS if self.per_element else of_unit

    def split(self, value: Any) -> tuple[Any, tuple[Any, ...]]:
        return None, (value,)

    def join(self, static: Any, values: Iterator[Any]) -> Any:
        return next(values)

    def parameters(self, path: str, static: Any) -> dict[str, "Parameter"]:
        return {path: self}


@dataclass(frozen=True)
class Nested:
    """A field that `nested` declared, which holds a loss. Its static part is that loss's spec."""

    optional: bool = False

    def split(self, value: Any) -> tuple[Any, tuple[Any, ...]]:
        return (None, ()) if value is None else (value._spec, value._parameters)

    def join(self, static: Any, values: Iterator[Any]) -> Any:
        return None if static is None else static.bind([next(values) for _ in static.parameters])

    def parameters(self, path: str, static: Any) -> dict[str, Parameter]:
        if static is None:
            return {}
        # A factor multiplies the nested loss alone, so the outer loss has it within its formula.
        is_elementwise = not (static.template._has_rows or static.calls)
        return {
            f"{path}.{name}": dataclasses.replace(
                x, multiplies=False, per_element=x.per_element or is_elementwise
            )
            for name, x in static.parameters.items()
        }


@dataclass(frozen=True)
class Several:
    """A field that holds a tuple of parameters, or of losses."""

    each: Parameter | Nested

    def split(self, value: Any) -> tuple[Any, tuple[Any, ...]]:
        parts = [self.each.split(item) for item in value]
        return tuple([static for static, _ in parts]), tuple([x for _, xs in parts for x in xs])

    def join(self, static: Any, values: Iterator[Any]) -> Any:
        return tuple([self.each.join(item, values) for item in static])

    def parameters(self, path: str, static: Any) -> dict[str, Parameter]:
        found = (self.each.parameters(f"{path}[{i}]", item) for i, item in enumerate(static))
        return {name: declared for within in found for name, declared in within.items()}


Field = Option | Parameter | Nested | Several
