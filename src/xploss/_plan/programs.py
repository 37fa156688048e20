"""The programs of the stages: weights, reduction and the chain rule around a loss's hooks.

This is array API code like the formulas, and is traced into the same kernel with them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xploss._plan.batch import CLASS_FACTOR, Batch, Traits, all_of, class_sums
from xploss._plan.denominators import as_divisor
from xploss._plan.hooks import denominator, derive, evaluate
from xploss._plan.request import TOTAL_WEIGHT, UPSTREAM, VALUE, Request, gradient_of
from xploss._plan.stage import FAULT, Scope
from xploss.special import row_sum
from xploss.typing import Array, Namespace

IN_FULL = "_in_full"
"""Ends the name of a broadcast input's gradient before it is summed."""


def _masked(xp: Namespace, keep: Array | None, x: Array) -> Array:
    return x if keep is None else xp.where(keep, x, 0.0)


@dataclass(frozen=True)
class ClassSums:
    """The sums within each class that a `Grouped` loss needs."""

    traits: Traits

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        xp, pred = scope.xp, operands[self.traits.spec.input_names[0]]
        batch = Batch(self.traits, scope, operands, pred.dtype, by_rows=True)
        loss, (*inputs, weight), _ = batch.arguments(batch.active)
        sums = [row_sum(xp, weight * term) for term in loss.class_terms(xp, *inputs)]
        return dict(zip(class_sums(loss), sums, strict=True))


@dataclass(frozen=True)
class ClassFactor:
    """The weight of each class of a `Grouped` loss. Its rows hold one element for each class."""

    traits: Traits

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        loss = self.traits.spec.template
        sums = (operands[name] for name in class_sums(loss))
        return {CLASS_FACTOR: loss.element_weight(scope.xp, *sums)}


@dataclass(frozen=True)
class Evaluate:
    """The value and derivatives that were asked for."""

    traits: Traits
    outputs: Request
    flag_faults: bool
    sums_rows: bool
    """Whether a pointwise formula is to be summed over each row."""

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        xp, spec = scope.xp, self.traits.spec
        pred = operands[spec.input_names[0]]
        batch = Batch(self.traits, scope, operands, pred.dtype, by_rows=spec.cls._has_rows)
        if scope.concrete:
            batch.raise_on_fault()

        # Autodiff must see the loss of a unit of weight 0: it is the derivative by that weight.
        keep = batch.active
        sees_zero_weights = scope.detach is not None and batch.weight is not None
        if sees_zero_weights:
            loss, inputs, _ = batch.arguments()
            finite = xp.isfinite(evaluate(loss, VALUE, xp, inputs))
            keep = all_of([batch.unmasked, batch.active | finite])
        loss, inputs, vector = batch.arguments(keep)

        weight, divisor = batch.weight, operands.get(TOTAL_WEIGHT)
        if divisor is not None:
            divisor = as_divisor(xp, divisor)
            scale = (1 if weight is None else weight) / divisor
        else:
            scale = xp.ones_like(batch.spoiled, dtype=pred.dtype) if weight is None else weight
        scale = _masked(xp, keep, batch.spoil(scale))
        if UPSTREAM in operands:
            scale = scale * _masked(xp, keep, operands[UPSTREAM])

        results = {}
        for name in self.outputs:
            output = name.removesuffix(IN_FULL)
            x = evaluate(loss, output, xp, inputs, vector)
            if output == VALUE:
                x = xp.broadcast_arrays(x, pred)[0] if self.sums_rows else x
                values = _masked(xp, keep, batch.spoil_value(x))
                values = values if weight is None else values * _masked(xp, keep, weight)
                results[name] = self._reduce(scope, values, divisor)
                continue
            if scope.detach is not None:
                x = batch.spoil(x)  # XLA would turn `astype(condition) * NaN` into a selection
            owner = output.removeprefix(gradient_of(""))
            if VALUE in operands and owner in (self.traits.counted or ()):  # the quotient rule
                x = x - derive(loss, denominator, owner, xp, inputs) * operands[VALUE]
            usable = batch.active | (keep & xp.isfinite(x)) if sees_zero_weights else keep
            results[name] = _masked(xp, usable, x) * scale
            if batch.kept_elements is not None:
                results[name] = xp.where(batch.kept_elements, results[name], 0.0)
        if self.flag_faults:
            fault = batch.fault()
            if fault is None:
                fault = xp.asarray(False)
            elif self.sums_rows:
                fault = xp.any(fault & batch.spoiled, axis=-1, keepdims=True)
            results[FAULT] = scope.anywhere(fault)
        return results

    def _reduce(self, scope: Scope, values: Array, divisor: Array | None) -> Array:
        if self.traits.spec.options["reduction"] == "none":
            return row_sum(scope.xp, values) if self.sums_rows else values
        return scope.total(values) if divisor is None else scope.total(values) / divisor


@dataclass(frozen=True)
class SumRows:
    """The gradient of an input that was broadcast."""

    output: str

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        return {self.output: row_sum(scope.xp, operands[self.output + IN_FULL])}


@dataclass(frozen=True)
class Zeros:
    """Every output for an empty prediction."""

    outputs: Request
    first: str

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        return dict.fromkeys(self.outputs, scope.xp.sum(operands[self.first]))
