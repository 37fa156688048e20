"""The elementwise terms of a sum as one formula, which reads the data once."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from xploss._internals.dynamo import constant
from xploss._loss.loss import Loss
from xploss._loss.shapes import Pointwise
from xploss._plan.declarations import REAL, Input, Option, Parameter
from xploss._plan.definition import Definition
from xploss._plan.hooks import evaluate
from xploss._plan.request import VALUE, gradient_of
from xploss._plan.spec import Spec
from xploss.typing import Array, Namespace

COEFFICIENT = Parameter(REAL, optional=False, per_class=False, neutral=None, multiplies=False)

_Kind = tuple[Any, tuple[Any, ...]]
"""The arguments of `Spec.of`, which pickle and pass through torch.compile as a spec does not."""


def passes(terms: Sequence[Definition], coefficients: Sequence[Array]) -> list[tuple[Array, Any]]:
    """Fewer terms with the same sum, each after its coefficient."""
    kinds = tuple([(type(term), tuple(term._spec.options.values())) for term in terms])
    found = []
    for group in _groups(kinds):
        if len(group) == 1:
            found.append((coefficients[group[0]], terms[group[0]]))
            continue
        options = (terms[group[0]]._spec.options["reduction"], tuple([kinds[i] for i in group]))
        values = [x for i in group for x in (coefficients[i], *terms[i]._parameters)]
        found.append((1.0, Spec.of(Sum, options).bind(values)))
    return found


@constant  # Dynamo would look through the cache
def _groups(kinds: tuple[_Kind, ...]) -> tuple[tuple[int, ...], ...]:
    """The indices of the terms in each pass."""
    return _find_groups(kinds)


@functools.lru_cache(maxsize=256)
def _find_groups(kinds: tuple[_Kind, ...]) -> tuple[tuple[int, ...], ...]:
    specs = [Spec.of(*kind) for kind in kinds]
    groups: list[list[int]] = []
    for index, spec in enumerate(specs):
        fitting = (group for group in groups if all(_can_share(spec, specs[i]) for i in group))
        if group := next(fitting, None):
            group.append(index)
        else:
            groups.append([index])
    return tuple(map(tuple, groups))


def _can_share(a: Spec, b: Spec) -> bool:
    """Whether both are elementwise with one denominator, and one check serves each input."""
    return (
        all(
            issubclass(spec.cls, Pointwise)
            and spec.hooks.is_arithmetic(VALUE)
            and spec.cls.denominator is Pointwise.denominator
            and not any(declared.multiplies for declared in spec.parameters.values())
            for spec in (a, b)
        )
        and a.options["reduction"] == b.options["reduction"]
        and a.cls._masks_elements == b.cls._masks_elements
        and all(
            (x.domain == y.domain or REAL in (x.domain, y.domain))
            and (x.predicted, x.integer, x.per_row) == (y.predicted, y.integer, y.per_row)
            for x, y in zip(a.template.inputs, b.template.inputs, strict=True)
        )
    )


class Sum(Definition):
    """Has the name of the public class, for error messages."""

    terms: tuple[_Kind, ...]
    _declared: ClassVar[dict[str, Parameter | Option]] = {"reduction": Option(), "terms": Option()}
    _run_on = Loss._run_on

    @classmethod
    def _operands_for(
        cls, options: Mapping[str, Any]
    ) -> tuple[tuple[Input, ...], dict[str, Parameter]]:
        specs = [Spec.of(*kind) for kind in options["terms"]]
        parameters = {
            _name(name, index): declared
            for index, spec in enumerate(specs)
            for name, declared in (("", COEFFICIENT), *spec.parameters.items())
        }
        versions = zip(*(spec.template.inputs for spec in specs), strict=True)
        return tuple(map(_strictest, versions)), parameters

    @property
    def inputs(self) -> tuple[Input, ...]:  # type: ignore[override]
        return self._spec.inputs

    @property
    def _masks_elements(self) -> bool:  # type: ignore[override]
        return self.terms[0][0]._masks_elements

    def _row_axes(self, ndim: int) -> tuple[int, ...] | None:
        return Spec.of(*self.terms[0]).template._row_axes(ndim)

    def _writes(self, output: str) -> bool:
        return all(term._spec.hooks.gives(own) for _, term, own in self._shares(output))

    def _evaluate(self, output: str, xp: Namespace, *inputs: Array) -> Array:
        shares = (c * evaluate(term, own, xp, inputs) for c, term, own in self._shares(output))
        return functools.reduce(operator.add, shares)

    def _shares(self, output: str) -> list[tuple[Array, Definition, str]]:
        """What adds up to an output: a factor, a term, and the output of that term."""
        shares = []
        for index, spec in enumerate(Spec.of(*kind) for kind in self.terms):
            term = spec.bind([getattr(self, _name(name, index)) for name in spec.parameters])
            coefficient = getattr(self, _name("", index))
            if output == gradient_of(_name("", index)):
                return [(1.0, term, VALUE)]
            for name in spec.parameters:
                if output == gradient_of(_name(name, index)):
                    return [(coefficient, term, gradient_of(name))]
            shares.append((coefficient, term, output))
        return shares


def _name(parameter: str, index: int) -> str:
    """The name in the sum of a term's parameter, or with "" of its coefficient."""
    return f"{parameter}_of_term_{index}" if parameter else f"coefficient_{index}"


def _strictest(versions: Sequence[Input]) -> Input:
    """The input that takes what every term takes."""
    named = [_name(b, i) for i, x in enumerate(versions) if isinstance(b := x.broadcasts, str)]
    return dataclasses.replace(
        next((x for x in versions if x.domain != REAL), versions[0]),
        classes=all(x.classes for x in versions),
        broadcasts=all(x.broadcasts for x in versions) and next(iter(named), True),
    )
