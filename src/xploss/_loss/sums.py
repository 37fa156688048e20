"""Sums of losses, such as `a + 0.5 * b`.

Elementwise terms become one formula, which reads the data once. Any other term is a separate call.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from xploss._backends import Backend, backend_of, namespace_of
from xploss._loss.loss import Loss
from xploss._loss.shapes import Pointwise, Rowwise
from xploss._plan import TOTAL_WEIGHT, UPSTREAM, VALUE, Input, Operands, Request, Spec
from xploss._plan.declarations import Domain, Nested, Parameter, Several
from xploss._plan.hooks import evaluate
from xploss._plan.request import gradient_of, operand_of
from xploss.typing import Array, Namespace


class _Call(NamedTuple):
    """One call that adds to a sum: a term, or a smaller sum that is one formula."""

    spec: Spec
    names: tuple[str, ...]
    """For each operand of the call, its name among the sum's operands."""
    coefficient: str
    """The name of the call's coefficient, or "" for a smaller sum, which applies its own."""


class _SumSpec(Spec):
    def __init__(self, cls: type[Loss], options: Mapping[str, Any]) -> None:
        super().__init__(cls, options)
        groups, first = _groups(options["terms"]), options["terms"][0]
        if len(groups) > 1 or not _can_share(first, first):
            self.calls = tuple(map(self._call, groups))

    def terms(self, path: str) -> list[tuple[str, Spec, str | float]]:
        specs = enumerate(self.options["terms"])
        return [(f"{path}terms[{i}].", x, f"{path}coefficients[{i}]") for i, x in specs]

    def _call(self, group: list[int]) -> _Call:
        paths, specs, coefficients = zip(*(self.terms("")[i] for i in group), strict=True)
        names = [path + name for path, x in zip(paths, specs, strict=True) for name in x.parameters]
        spec, coefficient = specs[0], coefficients[0]
        if len(group) > 1:
            spec, coefficient = Spec.of(Sum, (specs, (None,) * len(group))), ""
            names += coefficients
        rest = self.operand_names[len(self.inputs) + len(self.parameters) :]
        return _Call(spec, (*self.input_names, *names, *rest), coefficient)


class Sum(Loss):
    """A weighted sum of losses that take the same inputs. `a + 0.5 * b` makes one.

    Each term reduces with its own denominator. Elementwise terms share one pass over the data.

    Args:
        terms: The losses.
        coefficients: A number for each. torch and JAX can differentiate with respect to it.

    Examples:
        >>> both = xploss.MSELoss() + 0.5 * xploss.L1Loss()
        >>> float(both([1.0, 3.0], [0.0, 0.0]))
        6.0
        >>> both.coefficients
        (1.0, 0.5)
    """

    terms: Sequence[Loss] = dataclasses.field(metadata={"xploss": Several(Nested())})
    coefficients: Sequence[Array] = dataclasses.field(metadata={"xploss": Several(Parameter())})

    _spec_class: ClassVar[type[Spec]] = _SumSpec

    def _shared_reduction(self) -> str | None:
        """The reduction that the terms share, or None if they differ."""
        reductions = [term.reduction for term in self.terms]
        return reductions[0] if all(x == reductions[0] for x in reductions) else None

    reduction: ClassVar[Any] = property(_shared_reduction)  # type: ignore[misc]

    def _fields_to_store(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The checked fields, with each term that is itself a sum replaced by its own terms."""
        if not 0 < len(fields["terms"]) == len(fields["coefficients"]):
            raise ValueError("Sum needs at least one term, and a coefficient for each.")
        terms, coefficients = [], []
        for term, outer in zip(fields["terms"], fields["coefficients"], strict=True):
            if getattr(outer, "ndim", 0):
                raise ValueError(
                    f"Sum: a coefficient has shape {tuple(outer.shape)}, but must be one number. "
                    "To weigh samples, use sample_weight."
                )
            terms += term._summed_losses
            inner = term.coefficients if isinstance(term, Sum) else [1.0]
            coefficients += [_product(outer, x) for x in inner]
        for first, second in [(terms[0]._spec, term._spec) for term in terms[1:]]:
            if first.input_names != second.input_names:
                raise ValueError(
                    f"Sum: {first.name} takes {first.input_names} but {second.name} takes "
                    f"{second.input_names}. Call each on its own inputs, and add the results."
                )
            if (first.reduction == "none") != (second.reduction == "none"):
                raise ValueError(
                    f'Sum: only one of {first.name} and {second.name} has reduction="none". '
                    "Set it on every term or on none."
                )
        return {"terms": tuple(terms), "coefficients": tuple(coefficients)}

    @property
    def _summed_losses(self) -> Sequence[Loss]:
        return self.terms

    @property
    def _pools_the_batch(self) -> bool:
        return any(term._pools_the_batch for term in self.terms)

    def _all_inputs(self, inputs: tuple[Array, ...], named: dict[str, Array]) -> tuple[Array, ...]:
        return self.terms[0]._all_inputs(inputs, named)

    def _options_of_sum(self) -> dict[str, Any]:
        return {"terms": tuple(term._spec.summing() for term in self.terms)}

    def elementwise(self, xp: Namespace, *inputs: Array, order: int = 0) -> Array:
        """As `Pointwise.elementwise`, if every term has that."""
        pairs: Any = zip(self.coefficients, self.terms, strict=True)
        return sum(c * term.elementwise(xp, *inputs, order=order) for c, term in pairs)

    def __repr__(self) -> str:
        plain = len(self.terms) > 1
        return " + ".join(
            repr(term) if plain and _is_one(x) else f"{x!r} * {term!r}"
            for x, term in zip(self.coefficients, self.terms, strict=True)
        )

    # As several calls

    def _run_on(self, backend: Backend, request: Request, operands: Operands) -> tuple[Array, ...]:
        spec = self._spec
        if not spec.calls:
            return backend.run(self, request, operands)
        given = spec.named(operands)
        if request == (TOTAL_WEIGHT,):
            rank = operands[0].ndim if hasattr(operands[0], "ndim") else np.ndim(operands[0])
            require_one_denominator(self, rank)
            return (self._run_call(spec.calls[0], backend, request, given, 1.0)[TOTAL_WEIGHT],)
        # Derivatives that we or autodiff will add up must not each be rounded to half precision.
        first, adds = spec.input_names[0], len(spec.calls) > 1 and spec.calls[0].spec.has_plan
        owners = {x: operand_of(x) if operand_of(x) in given else first for x in request}
        halves = {x: given[k].dtype for x, k in owners.items() if adds and _is_half(given[k])}
        given |= {owners[output]: _cast(given[owners[output]], "float32") for output in halves}
        halves.pop(VALUE, None)
        totals: dict[str, Array] = {}
        for each in spec.calls:
            factor = given.get(each.coefficient, 1.0)
            for output, x in self._run_call(each, backend, request, given, factor).items():
                if output in totals and totals[output].shape != x.shape:
                    raise ValueError(
                        f'Sum: with reduction="none", {spec.calls[0].spec.name} gives shape '
                        f"{tuple(totals[output].shape)} but {each.spec.name} gives "
                        f"{tuple(x.shape)}. Call each, and combine the results yourself."
                    )
                totals[output] = totals[output] + x if output in totals else x
        return tuple([_cast(totals[x], halves[x]) if x in halves else totals[x] for x in request])

    def _run_call(
        self,
        each: _Call,
        backend: Backend,
        request: Request,
        given: Mapping[str, Array],
        factor: Array,
    ) -> dict[str, Array]:
        """One pass's share of each requested output that it adds to, multiplied by `factor`."""
        names = zip(each.names, each.spec.operand_names, strict=True)
        renamed = {gradient_of(outer): gradient_of(inner) for outer, inner in names}
        own = [x for x in request if x in renamed or operand_of(x) not in self._spec.parameters]
        factor = factor if type(factor) is float or backend_of(factor) is backend else float(factor)
        # The factor is passed as the upstream gradient, so that it scales the derivatives within
        # the kernel, before they are rounded.
        scales = not _is_one(factor) and own != [VALUE]
        part, operands = self._part(each, {**given, UPSTREAM: factor} if scales else given)
        found = backend.run(part, tuple([renamed.get(x, x) for x in own]), operands) if own else ()
        results = dict(zip(own, found, strict=True))
        if VALUE in results and not _is_one(factor):
            results[VALUE] = factor * results[VALUE]
        if gradient_of(each.coefficient) in request:
            (value,) = backend.run(part, (VALUE,), operands)
            results[gradient_of(each.coefficient)] = namespace_of(value).sum(value)
        return results

    def _part(self, each: _Call, given: Mapping[str, Array]) -> tuple[Loss, Operands]:
        """The loss of one pass, and its operands."""
        scalars = dict(zip(self._spec.parameters, self._scalars, strict=True))
        part = self._view_as(each.spec, [scalars[name] for name in each.names if name in scalars])
        return part, tuple([given.get(name) for name in each.names])

    def _explain_call(self, operands: Operands) -> str:
        parts = [self._part(each, self._spec.named(operands)) for each in self._spec.calls]
        lines = [part._explain_call(own) for part, own in parts]
        return "\n".join(lines) or super()._explain_call(operands)

    # As one formula

    def _declared_inputs(self) -> tuple[Input, ...]:
        """The inputs of the sum. Each accepts only what every term accepts."""
        versions = zip(*(term.inputs for term in self.terms), strict=True)
        return tuple(map(_strictest, versions))

    @property
    def _masks_elements(self) -> bool:  # type: ignore[override]
        return self.terms[0]._masks_elements

    def _row_axes(self, ndim: int) -> tuple[int, ...] | None:
        return self.terms[0]._row_axes(ndim)

    def _writes(self, output: str) -> bool:
        return all(term._spec.hooks.gives(own) for _, term, own in self._shares(output))

    def _evaluate(self, output: str, xp: Namespace, *inputs: Array) -> Array:
        shares = (c * evaluate(term, own, xp, inputs) for c, term, own in self._shares(output))
        return functools.reduce(operator.add, shares)

    def _shares(self, output: str) -> list[tuple[Array, Loss, str]]:
        """What adds up to an output: a factor, a term, and which output of that term."""
        name, pairs = operand_of(output), [*zip(self.coefficients, self.terms, strict=True)]
        for (coefficient, term), (path, _, own) in zip(pairs, self._spec.terms(""), strict=True):
            if name == own:
                return [(1.0, term, VALUE)]
            if name.startswith(path):
                return [(coefficient, term, gradient_of(name.removeprefix(path)))]
        return [(coefficient, term, output) for coefficient, term in pairs]


Loss._sum_class = Sum


def require_one_denominator(loss: Loss, ndim: int, masked_alike: Loss | None = None) -> None:
    if not has_one_denominator(loss, ndim, masked_alike):
        raise ValueError(
            "The terms of this sum may have different denominators, so no one weight gives their "
            "mean over batches. Accumulate the sum_and_weight of each term."
        )


def has_one_denominator(loss: Loss, ndim: int, masked_alike: Loss | None = None) -> bool:
    """Whether the terms divide by the same number, for any data with so many axes.

    `masked_alike` has further terms, which leave out the labels that the first term ignores.
    """

    def divides_by(index: int, term: Loss) -> object:
        spec = term._spec
        parameters = zip(spec.parameters, term._effective, strict=True)
        given = tuple(name for name, x in parameters if x is not None)
        counted = (spec.hooks.counted(labels, given) for labels in (False, True))
        if not spec.has_plan or any(x is not None for x in counted):
            return index
        ignored = (term if index < len(own) else own[0]).ignore_index
        # Each `Rowwise` loss counts the rows that have any element left, or else refuses a mask of
        # elements. So two of them never count differently.
        by_element = term._masks_elements and not isinstance(term, Rowwise)
        masks = ignored, by_element, term.weights_inside
        return term.reduction, term._row_axes(ndim), masks

    own = loss._summed_losses
    terms = [*own, *(() if masked_alike is None else masked_alike._summed_losses)]
    return len(terms) == 1 or len({divides_by(index, x) for index, x in enumerate(terms)}) == 1


def _groups(specs: Sequence[Spec]) -> list[list[int]]:
    """The indices of the terms in each pass."""
    groups: list[list[int]] = []
    for index, spec in enumerate(specs):
        fitting = (group for group in groups if all(_can_share(spec, specs[i]) for i in group))
        if group := next(fitting, None):
            group.append(index)
        else:
            groups.append([index])
    return groups


def _can_share(a: Spec, b: Spec) -> bool:
    """Whether two terms can be one formula.

    Both must be elementwise, with the same denominator, and one check of each input must serve
    both.
    """
    return (
        all(
            issubclass(spec.cls, Pointwise)
            and spec.hooks.is_arithmetic(VALUE)
            and spec.cls.denominator is Pointwise.denominator
            and not any(declared.multiplies for declared in spec.parameters.values())
            for spec in (a, b)
        )
        and a.reduction == b.reduction
        and a.cls._masks_elements == b.cls._masks_elements
        and all(
            (x.domain == y.domain or Domain.REAL in (x.domain, y.domain))
            and (x.predicted, x.integer, x.per_row) == (y.predicted, y.integer, y.per_row)
            for x, y in zip(a.inputs, b.inputs, strict=True)
        )
    )


def _strictest(versions: Sequence[Input]) -> Input:
    rules = enumerate(x.broadcasts for x in versions)
    named = [f"terms[{index}].{rule}" for index, rule in rules if isinstance(rule, str)]
    return dataclasses.replace(
        next((x for x in versions if x.domain != Domain.REAL), versions[0]),
        classes=all(x.classes for x in versions),
        broadcasts=all(x.broadcasts for x in versions) and next(iter(named), True),
    )


def _is_half(x: Array) -> bool:
    """Whether `x` is float16 or bfloat16.

    The size is tested first, since getting a NumPy dtype's name takes longer than a small call.
    """
    dtype = getattr(x, "dtype", None)
    return getattr(dtype, "itemsize", 0) == 2 and "float16" in str(dtype)


def _cast(x: Array, dtype: Any) -> Array:
    if hasattr(x, "is_cuda"):
        return x.float() if dtype == "float32" else x.to(dtype)
    return x.astype(dtype)


def _is_one(x: Array) -> bool:
    return type(x) is float and x == 1


def _product(a: Array, b: Array) -> Array:
    if _is_one(a) or _is_one(b):
        return b if _is_one(a) else a
    if any(getattr(x, "requires_grad", False) for x in (a, b)):
        raise ValueError(
            "Sum: a product with a trainable coefficient would be computed once, and miss its "
            "updates. Give the term that coefficient alone, or scale the loss's result."
        )
    return a * b
