"""Sums of losses, such as `a + 0.5 * b`."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from xploss._backends import backend_of
from xploss._backends.protocol import Backend
from xploss._loss.fields import clean
from xploss._loss.loss import Loss
from xploss._loss.one_pass import COEFFICIENT, passes
from xploss._loss.out import run_into
from xploss._loss.products import OfProducts
from xploss._plan.request import HVP, VALUE, Operands, Request
from xploss.typing import Array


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

    terms: Sequence[Loss]
    coefficients: Sequence[Array]

    reduction: ClassVar[Any] = None  # type: ignore[misc]
    """That of the terms, or None if they differ."""
    _passes: ClassVar[list[tuple[Array, Any]]]

    def __init__(self, terms: Sequence[Loss], coefficients: Sequence[Array]) -> None:
        if not 0 < len(terms) == len(coefficients):
            raise ValueError("Sum needs at least one term, and a coefficient for each.")
        given, terms, coefficients = zip(terms, coefficients, strict=True), [], []
        for term, outer in given:
            if not isinstance(term, Loss):
                raise TypeError(f"Sum needs losses such as xploss.MSELoss(), not {term!r}.")
            terms += terms_of(term)
            inner = term.coefficients if isinstance(term, Sum) else (1.0,)
            coefficients += [_product(clean_coefficient(outer), x) for x in inner]
        for term in terms[1:]:
            first, second = terms[0]._spec, term._spec
            if first.input_names != second.input_names:
                raise ValueError(
                    f"Sum: {first.name} takes {first.input_names} but {second.name} takes "
                    f"{second.input_names}. Call each on its own inputs, and add the results."
                )
            if (terms[0].reduction == "none") != (term.reduction == "none"):
                raise ValueError(
                    f'Sum: only one of {first.name} and {second.name} has reduction="none". '
                    "Set it on every term or on none."
                )
        self._join(terms, coefficients)

    def _join(self, terms: Iterable[Loss], coefficients: Iterable[Array]) -> Self:
        """Takes these, unchecked: their values may be traced, or not numbers at all."""
        terms, coefficients = tuple(terms), tuple(coefficients)
        agree = all(term.reduction == terms[0].reduction for term in terms)
        for name, value in {
            "terms": terms,
            "coefficients": coefficients,
            "inputs": terms[0].inputs,
            "reduction": terms[0].reduction if agree else None,
            "_passes": passes(terms, coefficients),
        }.items():
            object.__setattr__(self, name, value)
        return self

    def __call__(
        self,
        *inputs: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> Array:
        return self._run((VALUE,), self._operands(inputs, named, sample_weight, where), None)[0]

    def hvp(
        self,
        *inputs: Array,
        vector: Array,
        sample_weight: Array | None = None,
        where: Array | None = None,
        **named: Array,
    ) -> Array:
        operands = self._operands(inputs, named, sample_weight, where, vector)
        return self._run((HVP,), operands, None)[0]

    def sum_and_weight(self, *inputs: Array, **keywords: Array) -> tuple[Array, Array]:
        """The numerator and the denominator, if the terms share that."""
        pred: Array = inputs[0] if inputs else keywords.get(self.inputs[0].name)
        if not share_a_denominator(self.terms, np.ndim(pred)):
            raise ValueError(
                "Sum: its terms have different denominators, so no one weight gives their mean "
                "over batches. Accumulate the sum_and_weight of each of its terms."
            )
        _, weight = self.terms[0].sum_and_weight(*inputs, **keywords)
        summing = [term.replace(**term._options_of_sum()) for term in self.terms]
        return self.replace(terms=summing)(*inputs, **keywords), weight

    def explain(self, *inputs: Array, **keywords: Array) -> str:
        """Says how each pass over the data would run."""
        sample_weight, where = keywords.pop("sample_weight", None), keywords.pop("where", None)
        operands, lines = self._operands(inputs, keywords, sample_weight, where), []
        for _, part in self._passes:
            if isinstance(part, OfProducts):
                lines.append(part.explain())
                continue
            spec = part._spec
            request = (VALUE, *spec.first_gradient * (spec.input_names[0] in spec.closed_forms))
            way = backend_of(operands[0]).explain(part, request, operands_of(part, operands))
            name = spec.name
            if not isinstance(part, Loss):
                name = " + ".join(cls.__name__ for cls, _ in part.terms)
            lines.append(f"{name} runs as {way}.")
        return "\n".join(lines)

    def replace(self, **changes: Any) -> Self:
        """A copy with other `terms` or `coefficients`, or with a setting changed in every term."""
        terms = changes.pop("terms", self.terms)
        coefficients = changes.pop("coefficients", self.coefficients)
        for name in changes:
            if not any(name in term._declared for term in terms):
                raise TypeError(f"Sum: none of its terms has the setting {name!r}.")
        own = [{name: x for name, x in changes.items() if name in t._declared} for t in terms]
        return type(self)([t.replace(**x) for t, x in zip(terms, own, strict=True)], coefficients)

    def _operands(
        self,
        inputs: tuple[Array, ...],
        named: dict[str, Array],
        sample_weight: Array | None,
        where: Array | None,
        vector: Array | None = None,
    ) -> Operands:
        """Without parameters, which each pass adds."""
        return (*self.terms[0]._all_inputs(inputs, named), sample_weight, where, vector, None)

    def _gradients(self, wrt: str | Sequence[str] | None) -> Request:
        return self.terms[0]._gradients(wrt)

    def _run(self, request: Request, operands: Operands, out: Any) -> tuple[Array, ...]:
        if out is None:
            return self._run_on(backend_of(operands[0]), request, operands)
        (coefficient, part), *others = self._passes
        if others or not _is_one(coefficient):
            return run_into(self, request, operands, out)
        return run_into(part, request, operands_of(part, operands), out)

    def _run_on(self, backend: Backend, request: Request, operands: Operands) -> tuple[Array, ...]:
        totals: list[Array] = []
        for coefficient, part in self._passes:
            if type(coefficient) is not float and backend_of(coefficient) is not backend:
                coefficient = float(coefficient)
            results = _scaled(coefficient, part, backend, request, operands_of(part, operands))
            if totals and totals[0].shape != results[0].shape:
                raise ValueError(
                    f'Sum: with reduction="none", {self.terms[0]._spec.name} gives shape '
                    f"{tuple(totals[0].shape)} but {part._spec.name} gives "
                    f"{tuple(results[0].shape)}. Call each, and combine the results yourself."
                )
            totals = [a + b for a, b in zip(totals, results, strict=True)] if totals else results
        return tuple(totals)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self._comparable() == other._comparable()

    def __hash__(self) -> int:
        # torch 2.11 hashes a sum that compiled code makes, before it has any terms.
        return hash(self._comparable()) if hasattr(self, "terms") else 0

    def _comparable(self) -> tuple[Any, ...]:
        return *self.terms, *(x if type(x) is float else (id(x),) for x in self.coefficients)

    def __repr__(self) -> str:
        plain = len(self.terms) > 1
        return " + ".join(
            repr(term) if plain and _is_one(x) else f"{x!r} * {term!r}"
            for x, term in zip(self.coefficients, self.terms, strict=True)
        )


def clean_coefficient(x: Any) -> Array:
    """The value to store: a float, or a framework's own number."""
    x = clean(COEFFICIENT, "Sum: a coefficient", x)
    if getattr(x, "ndim", 0):
        raise ValueError(
            f"Sum: a coefficient has shape {tuple(x.shape)}, but must be one number. "
            "To weigh samples, use sample_weight."
        )
    return x


def terms_of(loss: Loss) -> Sequence[Loss]:
    """Those of a sum, or else the loss itself."""
    return loss.terms if isinstance(loss, Sum) else (loss,)


def share_a_denominator(terms: Sequence[Loss], ndim: int) -> bool:
    """Whether the terms divide by the same number, for any data with so many axes."""

    def divides_by(index: int, term: Loss) -> object:
        if isinstance(term, OfProducts):
            return index
        pairs = zip(term._spec.parameters, term._effective, strict=True)
        given = tuple(name for name, x in pairs if x is not None)
        if any(term._spec.hooks.counted(labels, given) is not None for labels in (False, True)):
            return index
        masks = term.ignore_index, term._masks_elements, term.weights_inside
        return term.reduction, term._row_axes(ndim), masks

    return len({divides_by(index, term) for index, term in enumerate(terms)}) == 1


def operands_of(part: Any, operands: Operands) -> Operands:
    """The operands of one pass, from those of its sum."""
    count = len(part._spec.input_names)
    return (*operands[:count], *part._effective, *operands[count:])


def _scaled(
    coefficient: Array, part: Any, backend: Backend, request: Request, operands: Operands
) -> list[Array]:
    """A coefficient times the outputs of one pass."""
    if _is_one(coefficient):
        return list(part._run_on(backend, request, operands))
    derivatives = tuple([output for output in request if output != VALUE])
    if not derivatives or isinstance(part, OfProducts) or not any(map(_is_half, operands)):
        return [coefficient * x for x in part._run_on(backend, request, operands)]
    # As the upstream gradient, it scales a derivative before that is rounded to half precision.
    value = _scaled(coefficient, part, backend, (VALUE,), operands) if VALUE in request else []
    return [*value, *part._run_on(backend, derivatives, (*operands[:-1], coefficient))]


def _is_half(x: Array) -> bool:
    """By its size, since the name of a NumPy dtype takes longer to get than a small call."""
    dtype = getattr(x, "dtype", None)
    return getattr(dtype, "itemsize", 0) == 2 and "float16" in str(dtype)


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
