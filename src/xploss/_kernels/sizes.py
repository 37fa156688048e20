"""Repeats the planning of a call for new sizes, in microseconds.

Planning runs once on `Size`s, which write down each step of arithmetic and each comparison. That
record becomes a function, which serves any sizes for which all the comparisons come out the same.
"""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class _Record:
    """The source lines of the function that `record` builds, and the objects that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {"ceil": math.ceil}
        self._names: dict[str, str] = {}

    def define(self, expression: str, value: Any) -> "Size":
        if expression not in self._names:
            self._names[expression] = name = f"v{len(self._names)}"
            self.lines.append(f"{name} = {expression}")
        return Size(self, self._names[expression], value)

    def require(self, condition: str, holds: bool) -> bool:
        if condition not in self._names:
            self._names[condition] = ""
            self.lines.append(f"if {'not ' * holds}{condition}: return None")
        return holds

    def source(self, x: Any) -> str:
        """An expression that rebuilds `x` if it contains a `Size`, and otherwise names it."""
        if isinstance(x, Size):
            return x.name
        if type(x) is int:
            return repr(x)
        if not _has_size(x):
            self.objects[name := f"c{len(self.objects)}"] = x
            return name
        if isinstance(x, partial):
            return f"{self.source(partial)}(*{self.source((x.func, *x.args))})"
        if isinstance(x, dict):
            return f"dict({self.source(tuple(x.items()))})"
        items = "".join(f"{self.source(item)}, " for item in x)
        if hasattr(x, "_fields"):
            return f"{self.source(type(x))}({items})"
        return f"[{items}]" if isinstance(x, list) else f"({items})"


def _has_size(x: Any) -> bool:
    if isinstance(x, partial | dict):
        x = x.args if isinstance(x, partial) else tuple(x.values())
    return any(map(_has_size, x)) if isinstance(x, tuple | list) else isinstance(x, Size)


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Size) else x


def _arithmetic(
    function: Callable[[Any, Any], Any], sign: str, neutral: int | None = None
) -> tuple[Callable[["Size", Any], Any], Callable[["Size", Any], Any]]:
    """An operator's method, and its reflection."""

    def apply(record: _Record, x: Any, y: Any) -> Any:
        if not all(isinstance(z, Size | int | float) for z in (x, y)):
            return NotImplemented
        for one, other in ((x, y), (y, x)):
            if type(one) is int and one == neutral:
                return other
        expression = f"{record.source(x)} {sign} {record.source(y)}"
        return record.define(expression, function(_value(x), _value(y)))

    return lambda x, y: apply(x.record, x, y), lambda y, x: apply(y.record, x, y)


def _comparison(function: Callable[[Any, Any], bool], sign: str) -> Callable[["Size", Any], Any]:
    def compare(x: "Size", y: Any) -> Any:
        if not isinstance(y, Size | int | float):
            return NotImplemented
        holds, other = function(x.value, _value(y)), x.record.source(y)
        return holds if other == x.name else x.record.require(f"{x.name} {sign} {other}", holds)

    return compare


class Size:
    """A size, a stride or a number made from them.

    It is not an `int`, so that nothing can read its value without being recorded. Code that needs a
    plain number gets one, but the record is then valid only for that value.
    """

    def __init__(self, record: _Record, name: str, value: Any) -> None:
        self.record, self.name, self.value = record, name, value

    __add__, __radd__ = _arithmetic(operator.add, "+", neutral=0)
    __mul__, __rmul__ = _arithmetic(operator.mul, "*", neutral=1)
    __sub__, __rsub__ = _arithmetic(operator.sub, "-")
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//")
    __mod__, __rmod__ = _arithmetic(operator.mod, "%")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __eq__ = _comparison(operator.eq, "==")

    def __neg__(self) -> "Size":
        return self.record.define(f"-{self.name}", -self.value)

    def __abs__(self) -> "Size":
        return self.record.define(f"abs({self.name})", abs(self.value))

    def __ceil__(self) -> "Size":
        return self.record.define(f"ceil({self.name})", math.ceil(self.value))

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return self._fixed()

    def __int__(self) -> int:
        return int(self._fixed())

    def __float__(self) -> float:
        return float(self._fixed())

    def __hash__(self) -> int:
        return hash(self._fixed())

    def __repr__(self) -> str:
        return repr(self._fixed())

    def _fixed(self) -> Any:
        self.record.require(f"{self.name} == {self.record.source(self.value)}", True)
        return self.value


numbers.Integral.register(Size)


def record(function: Callable[[list[Any]], T], sizes: Sequence[int]) -> Callable[..., T | None]:
    """Runs `function` once on `sizes`, and returns a fast equivalent for other sizes.

    The equivalent returns None for sizes at which `function` might take a different branch.

    `function` must be pure, and keep its `Size`s in tuples, lists, dicts and `partial`s.
    """
    notes, names = _Record(), [f"n{index}" for index in range(len(sizes))]
    result = function([Size(notes, name, size) for name, size in zip(names, sizes, strict=True)])
    lines = [f"def replay({', '.join(names)}):", *notes.lines, f"return {notes.source(result)}"]
    exec("\n    ".join(lines), notes.objects)
    return notes.objects["replay"]
