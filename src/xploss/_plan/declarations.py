"""What a loss declares of its inputs, parameters and options."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xploss._plan.domains import REAL, Domain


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
