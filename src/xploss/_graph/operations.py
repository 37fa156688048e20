"""The table of elementwise operations: how each is computed, and how it is differentiated."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from xploss.typing import Array, Namespace

Rule = Callable[..., Array]
"""`rule(xp, t, y, *args)` is the change in the result `y` when one argument changes by `t`."""


class Operation(NamedTuple):
    """An entry of `OPERATIONS`. An operation with no derivative rules is piecewise constant."""

    standard: str
    """Its name in the array API standard."""
    rules: tuple[Rule | None, ...] = ()
    """The derivative rule for each argument."""
    operator: Callable[..., Array] | None = None
    """The Python operator for it, which also takes Python numbers."""


def _unchanged(xp: Namespace, t: Array, *_: Array) -> Array:
    return t


def _negated(xp: Namespace, t: Array, *_: Array) -> Array:
    return -t


def _by_base(xp: Namespace, t: Array, y: Array, a: Array, b: Array) -> Array:
    return b * a ** xp.where(b == 0, 1.0, b - 1) * t  # a⁰ is flat, even at 0


def _by_exponent(xp: Namespace, t: Array, y: Array, a: Array, b: Array) -> Array:
    return y * xp.log(xp.where(a == 0, 1.0, a)) * t


def _of_tanh(xp: Namespace, t: Array, y: Array, x: Array) -> Array:
    decay = xp.exp(-xp.where(x < 0, -x, x))
    return (2 * decay / (1 + decay * decay)) ** 2 * t  # 1 − y² would cancel


def _over_squares(xp: Namespace, x: Array, a: Array, b: Array) -> Array:
    return x / xp.hypot(a, b) / xp.hypot(a, b)


_FUNCTIONS: dict[str, tuple[Rule, ...]] = {
    "exp": (lambda xp, t, y, x: y * t,),
    "expm1": (lambda xp, t, y, x: xp.exp(x) * t,),
    "log": (lambda xp, t, y, x: t / x,),
    "log1p": (lambda xp, t, y, x: t / (1 + x),),
    "log2": (lambda xp, t, y, x: t / x * (1 / math.log(2)),),
    "log10": (lambda xp, t, y, x: t / x * (1 / math.log(10)),),
    "pow": (_by_base, _by_exponent),
    "fmod": (_unchanged, lambda xp, t, y, a, b: xp.round((y - a) / b) * t),
    "hypot": (
        lambda xp, t, y, a, b: a / xp.where(y == 0, 1.0, y) * t,
        lambda xp, t, y, a, b: b / xp.where(y == 0, 1.0, y) * t,
    ),
    "nextafter": (_unchanged,),
    "atan2": (
        lambda xp, t, y, a, b: _over_squares(xp, b, a, b) * t,
        lambda xp, t, y, a, b: _over_squares(xp, -a, a, b) * t,
    ),
    "sin": (lambda xp, t, y, x: xp.cos(x) * t,),
    "cos": (lambda xp, t, y, x: -xp.sin(x) * t,),
    "tan": (lambda xp, t, y, x: (1 + y * y) * t,),
    "sinh": (lambda xp, t, y, x: xp.cosh(x) * t,),
    "cosh": (lambda xp, t, y, x: xp.sinh(x) * t,),
    "tanh": (_of_tanh,),
    "asin": (lambda xp, t, y, x: t / xp.sqrt((1 - x) * (1 + x)),),
    "acos": (lambda xp, t, y, x: -t / xp.sqrt((1 - x) * (1 + x)),),
    "atan": (lambda xp, t, y, x: t / (1 + x * x),),
    "asinh": (lambda xp, t, y, x: t / xp.hypot(x, 1.0),),
    "acosh": (lambda xp, t, y, x: t / xp.sqrt(x - 1) / xp.sqrt(x + 1),),
    "atanh": (lambda xp, t, y, x: t / ((1 - x) * (1 + x)),),
}

MATH_FUNCTIONS = frozenset(_FUNCTIONS)
"""Operations that mean what the C function of that name means, and cost many instructions."""

OPERATIONS = {
    **{name: Operation(name, rules) for name, rules in _FUNCTIONS.items()},
    "add": Operation("add", (_unchanged, _unchanged), operator.add),
    "sub": Operation("subtract", (_unchanged, _negated), operator.sub),
    "mul": Operation(
        "multiply", (lambda xp, t, y, a, b: t * b, lambda xp, t, y, a, b: t * a), operator.mul
    ),
    "div": Operation(
        "divide",
        (lambda xp, t, y, a, b: t / b, lambda xp, t, y, a, b: -y * (t / b)),
        operator.truediv,
    ),
    "neg": Operation("negative", (_negated,), operator.neg),
    "abs": Operation("abs", (lambda xp, t, y, x: xp.sign(x) * t,)),
    "sqrt": Operation("sqrt", (lambda xp, t, y, x: t / (2 * y),)),
    "floor": Operation("floor"),
    "rint": Operation("round"),
    "copysign": Operation("copysign", (lambda xp, t, y, a, b: xp.sign(a) * xp.sign(y) * t,)),
    "lt": Operation("less", (), operator.lt),
    "le": Operation("less_equal", (), operator.le),
    "eq": Operation("equal", (), operator.eq),
    "ne": Operation("not_equal", (), operator.ne),
    "and": Operation("logical_and", (), operator.and_),
    "or": Operation("logical_or", (), operator.or_),
    "not": Operation("logical_not"),
}
