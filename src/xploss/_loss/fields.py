"""How a loss declares its inputs, parameters and options."""

import dataclasses
import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import MISSING
from typing import Any

import numpy as np

from xploss._backends import backend_of
from xploss._backends import numpy as numpy_backend
from xploss._backends.host import make_constant
from xploss._backends.labelled import keep_labels
from xploss._graph.symbolic import Symbol
from xploss._plan.declarations import Domain, Field, Nested, Option, Parameter, Several
from xploss._plan.definition import Definition


def param(
    *,
    default: Any = MISSING,
    gt: float | None = None,
    ge: float | None = None,
    lt: float | None = None,
    le: float | None = None,
    per_class: bool = False,
    neutral: float | None = None,
    multiplies: bool = False,
    kw_only: bool = False,
) -> Any:
    """Declares a parameter: a number or an array that formulas compute with and never branch on.

    A new value compiles nothing, and torch and JAX can differentiate with respect to it.

    Args:
        default: Its default. With a default of None it may be None, which formulas may test.
        gt: It must be greater than this.
        ge: It must be at least this.
        lt: It must be less than this.
        le: It must be at most this. An infinite value is allowed only with `le=math.inf`.
        per_class: Whether it is a vector along the rows of a `Rowwise` loss.
        neutral: A value at which it has no effect. The formulas may then see None instead, and
            leave out its terms. That case has a kernel of its own.
        multiplies: Whether it multiplies each unit's loss, outside the formula. It then acts as
            `sample_weight` does, except that it stays out of the mean's denominator.
        kw_only: Whether the constructor takes it by keyword only.
    """
    domain = Domain(gt=gt, ge=ge, lt=lt, le=le)
    declared = Parameter(domain, default is None, per_class, neutral, multiplies)
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"xploss": declared})


def option(
    *,
    default: Any = MISSING,
    choices: tuple[Any, ...] = (),
    convert: Callable[[Any], Any] | None = None,
    kw_only: bool = False,
) -> Any:
    """Declares an option: a static, hashable setting that formulas may branch on.

    Args:
        default: Its default.
        choices: The values it may take. True and False, if the default is one of them.
        convert: Returns the value to store, or raises an error that says what it "must be".
        kw_only: Whether the constructor takes it by keyword only.
    """
    declared = Option(choices or ((False, True) if isinstance(default, bool) else ()), convert)
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"xploss": declared})


def nested(*, default: Any = MISSING, kw_only: bool = False) -> Any:
    """Declares a field that holds another loss, whose parameters then count as this one's too.

    Args:
        default: Its default. With a default of None it may be None.
        kw_only: Whether the constructor takes it by keyword only.
    """
    declared = Nested(optional=default is None)
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"xploss": declared})


def inherit_declarations(cls: type) -> None:
    """Makes a subclass's plain value for an inherited field its new default, with the same checks.

    A value that is annotated as a `ClassVar` is left alone: it is a constant that replaces the
    field.
    """
    annotations = dict(inspect.get_annotations(cls))
    for name, inherited in getattr(cls, "__dataclass_fields__", {}).items():
        value = vars(cls).get(name, inherited)
        fixed = "ClassVar" in str(annotations.get(name)) or hasattr(value, "__get__")
        if inherited.metadata and not fixed and not isinstance(value, dataclasses.Field):
            keywords = {"kw_only": inherited.kw_only, "metadata": inherited.metadata}
            setattr(cls, name, dataclasses.field(default=value, **keywords))
            cls.__annotations__ = annotations = {name: inherited.type, **annotations}


def declarations(cls: Any) -> dict[str, Field]:
    """The fields of a loss class. One that is only annotated is an option."""
    return {field.name: field.metadata.get("xploss", Option()) for field in dataclasses.fields(cls)}


def clean(declared: Field, label: str, value: Any) -> Any:
    """The value to store for a field. `label` names it in errors."""
    if isinstance(declared, Parameter):
        return _clean_parameter(declared, label, value)
    if isinstance(declared, Option):
        return _clean_option(declared, label, value)
    if isinstance(declared, Several):
        return tuple([clean(declared.each, f"{label}[{i}]", x) for i, x in enumerate(value)])
    if not isinstance(value, Definition) and not (value is None and declared.optional):
        raise TypeError(f"{label} must be {not_a_loss(value)}")
    return value


def not_a_loss(value: Any) -> str:
    """The end of the message for something that was given in place of a loss."""
    hint = " That is a torch module. One of xploss.torch has its loss as `.loss`."
    return f"a loss, such as xploss.MSELoss(), not {value!r}." + hint * hasattr(value, "forward")


def _clean_parameter(declared: Parameter, label: str, value: Any) -> Any:
    """The value to store: a float, a read-only NumPy copy, or a framework's own array."""
    # The value is a `Symbol` when a hook that is being traced constructs this loss.
    if (value is None and declared.optional) or isinstance(value, Symbol):
        return value
    if type(value) in (int, float) and not declared.per_class:
        return _check(declared, label, float(value))
    backend = backend_of(value)
    numbers = backend.to_numpy(value, label)
    if numbers is None:  # traced, so a bad value gives NaN when the loss runs
        return value
    numbers = numbers.astype(np.float64)
    if numbers.size:  # a NaN is caught too, since `min` and `max` both return it
        _check(declared, label, float(numbers.min()))
        _check(declared, label, float(numbers.max()))
    if declared.per_class and numbers.ndim != 1:
        raise ValueError(f"{label} has shape {numbers.shape}, but needs one number per class.")
    if backend is not numpy_backend:
        return value
    keep_labels(numbers, value, label, per_class=declared.per_class)
    make_constant(numbers)
    return numbers if numbers.ndim else float(numbers)


def _check(declared: Parameter, label: str, number: float) -> float:
    if not (abs(number) < math.inf or number == declared.domain.le) or declared.domain.outside(
        number
    ):
        raise ValueError(f"{label} is {number:g}, but must be in {declared.domain}.")
    return number


def _clean_option(declared: Option, label: str, value: Any) -> Any:
    if declared.choices:
        if value not in declared.choices:
            allowed = ", ".join(map(repr, declared.choices))
            raise ValueError(f"{label} is {value!r}, but must be one of {allowed}.")
        return declared.choices[declared.choices.index(value)]
    if declared.convert is None and hasattr(value, "shape") and not isinstance(value, np.generic):
        raise TypeError(f"{label} is an array, so it must be declared with xploss.param.")
    try:
        cleaned = declared.convert(value) if declared.convert else value
        _ = {cleaned: None}  # hashes it, in a way that torch 2.11 can compile
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{label} is {value!r}, but {error}.") from None
    return cleaned


def integer(value: Any) -> int:
    """Converts an option that is an integer."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError("must be an integer")
    return operator.index(value)


def optional_integer(value: Any) -> int | None:
    """Converts an option that is an integer or None."""
    return None if value is None else integer(value)


def at_least_one(value: Any) -> int | None:
    """Converts an option that is a positive integer or None."""
    if value is not None and integer(value) < 1:
        raise ValueError("must be at least 1")
    return optional_integer(value)


def as_axis(value: Any) -> int | str:
    """A `convert` for an option that is an axis: its number, or an xarray dimension's name."""
    return value if isinstance(value, str) else integer(value)


def axes(value: Any) -> int | str | tuple[int | str, ...] | None:
    """Converts an option that is an axis, several axes or None."""
    if isinstance(value, tuple | list):
        return tuple(map(as_axis, value))
    return None if value is None else as_axis(value)
