"""The programs of the stages: weights, reduction and the chain rule around a loss's hooks.

This is array API code like the formulas, and is traced into the same kernel with them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xploss._plan.batch import Batch, Traits, all_of
from xploss._plan.definition import Definition
from xploss._plan.hooks import denominator, derive, evaluate
from xploss._plan.parts import Parts, run
from xploss._plan.request import TOTAL_WEIGHT, UPSTREAM, VALUE, WEIGHT, Request, operand_of
from xploss._plan.stage import FAULT, Scope
from xploss.special import row_sum
from xploss.typing import Array, Namespace

REPEATS = "_repeats"
"""How many times each weight counts: the size of the summed axes along which none varies."""

_HEADROOM = 2.0**26
"""The least total weight to divide by, as a multiple of the smallest normal number.

Any closer to underflow, the weighted losses lose their digits.
"""


def as_divisor(xp: Namespace, total: Array) -> Array:
    """The number to divide by, for a total weight.

    It is ∞ for a total of 0, so that the mean of nothing is 0. It is NaN for a total that is too
    large or too small to divide by accurately.
    """
    tiny = xp.finfo(total.dtype).smallest_normal
    # XLA divides by way of the reciprocal, which is 0 beyond 1 / tiny.
    out_of_reach = (total > 1 / tiny) | (total < tiny * _HEADROOM)
    return xp.where(total == 0, math.inf, xp.where(out_of_reach, math.nan, total))


def _narrowed(xp: Namespace, operands: Mapping[str, Array]) -> Mapping[str, Array]:
    """The operands, with the weights in the working dtype.

    A positive weight that is too small for that dtype is rounded up, so that it is not taken for 0.
    """
    weight, dtype = operands.get(WEIGHT), operands[REPEATS].dtype
    if weight is None or weight.dtype == dtype:
        return operands
    tiny = float(xp.finfo(dtype).smallest_normal)
    weight = xp.where((weight > 0) & (weight < tiny), tiny, weight)
    return {**operands, WEIGHT: xp.astype(weight, dtype)}


def _product(xp: Namespace, weight: Array, share: Array) -> Array:
    """`weight * share`, rounded up where positive factors underflow, so it is not taken for 0."""
    product = weight * share
    tiny = float(xp.finfo(product.dtype).smallest_normal)
    return xp.where((weight > 0) & (share > 0) & (product < tiny), tiny, product)


@dataclass(frozen=True)
class TotalWeight:
    """The total weight of the units."""

    traits: Traits

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        xp, repeats = scope.xp, operands[REPEATS]
        operands = _narrowed(xp, operands)
        batch = Batch(
            self.traits, scope, operands, repeats.dtype, by_rows=True, checks_parameters=False
        )
        count = xp.ones_like(repeats) if batch.weight is None else batch.weight
        if self.traits.counted is not None:
            loss, inputs, _ = batch.arguments(batch.active)
            share = denominator(loss, xp, *inputs)
            if loss._masks_elements and not loss._has_rows:  # its hooks see one element
                kept = batch.kept_elements
                share = row_sum(xp, share if kept is None else xp.where(kept, share, 0.0))
            if batch.active is not None:
                share = xp.where(batch.active | xp.isfinite(share), share, 0.0)
            count = count * share if batch.weight is None else _product(xp, count, share)
        count = count if batch.unmasked is None else xp.where(batch.unmasked, count, 0.0)
        return {TOTAL_WEIGHT: scope.total(batch.nan_if_invalid(count)) * repeats}


@dataclass(frozen=True)
class TotalSampleWeight:
    """The total weight of the samples that masks and zero weights do not remove entirely.

    Each row is a whole sample.
    """

    traits: Traits
    weighs_samples: bool
    """Whether there is a weight with one number for each sample."""

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        xp, repeats = scope.xp, operands[REPEATS]
        operands = _narrowed(xp, operands)
        batch = Batch(
            self.traits, scope, operands, repeats.dtype, by_rows=False, checks_parameters=False
        )
        count, left = xp.ones_like(repeats), batch.unmasked
        if self.weighs_samples:
            count = xp.max(batch.weight, axis=-1, keepdims=True)  # a row's weights are all equal
        elif batch.weight is not None:
            left = all_of([left, batch.weight != 0])
        if left is not None:
            count = xp.where(xp.any(left, axis=-1, keepdims=True), count, 0.0)
        if batch.invalid is not None:
            count = xp.where(xp.any(batch.invalid, axis=-1, keepdims=True), math.nan, count)
        return {TOTAL_WEIGHT: scope.total(count) * repeats}


IN_FULL = "_in_full"
"""The suffix in the name of a broadcast input's gradient, before that is summed."""


@dataclass(frozen=True)
class Evaluate:
    """The value and derivatives that were asked for."""

    traits: Traits
    outputs: Request
    flag_faults: bool
    sums_rows: bool
    """Whether a pointwise formula is to be summed over each row."""
    parts: Parts | None
    """The hooks' graph, for a loss with named axes."""

    def __call__(self, scope: Scope, operands: Mapping[str, Array]) -> Mapping[str, Array]:
        stage = _Evaluation(self, scope, operands)
        results = {
            name: stage.value() if name == VALUE else stage.derivative(name.removesuffix(IN_FULL))
            for name in self.outputs
        }
        return {**results, FAULT: stage.fault()} if self.flag_faults else results


class _Evaluation:
    """One run of `Evaluate`, with what its outputs share."""

    def __init__(self, program: Evaluate, scope: Scope, operands: Mapping[str, Array]) -> None:
        self._scope, self._operands, self._sums_rows = scope, operands, program.sums_rows
        self._xp = xp = scope.xp
        self._parts = program.parts
        self._within_units = program.traits.within_units
        self._counted = program.traits.counted or ()
        self._spec = spec = program.traits.spec
        self._pred = pred = operands[spec.input_names[0]]
        self._batch = batch = Batch(program.traits, scope, operands, pred.dtype, spec.cls._has_rows)
        if scope.concrete:
            batch.raise_on_fault()
        total = operands.get(TOTAL_WEIGHT)
        self._divisor = None if total is None else as_divisor(xp, total)

        # Autodiff must see the loss of a unit of weight 0, because that loss is the derivative with
        # respect to the weight.
        self._kept = batch.active
        self._keeps_zero_weights = scope.detach is not None and batch.weight is not None
        if self._keeps_zero_weights:
            finite = xp.isfinite(self._evaluate(VALUE, *batch.arguments()))
            self._kept = all_of([batch.unmasked, batch.active | finite])
        self._loss, self._inputs, self._vector = batch.arguments(self._kept)

    def value(self) -> Array:
        xp, weight = self._xp, self._batch.weight
        x = self._evaluate(VALUE, self._loss, self._inputs, None)
        x = xp.broadcast_arrays(x, self._pred)[0] if self._sums_rows else x
        if weight is None:
            x = self._masked(self._batch.nan_if_invalid(x, output=VALUE))
        else:
            x = self._batch.nan_if_invalid(x, weight, output=VALUE)
            x = self._masked(x) * self._masked(weight)
        if self._spec.reduction == "none":
            return row_sum(xp, x) if self._sums_rows else x
        total = self._scope.total(x)
        return total if self._divisor is None else total / self._divisor

    def derivative(self, output: str) -> Array:
        xp, batch, operands = self._xp, self._batch, self._operands
        x = self._evaluate(output, self._loss, self._inputs, self._vector)
        owner = operand_of(output)
        by_quotient_rule = VALUE in operands and owner in self._counted
        if by_quotient_rule:
            x = x - derive(self._loss, denominator, owner, xp, self._inputs) * operands[VALUE]
        scale = self._scale(x, None if by_quotient_rule else output)
        if self._keeps_zero_weights:
            x = xp.where(batch.active | (self._kept & xp.isfinite(x)), x, 0.0) * scale
        else:
            x = self._masked(x) * scale
        # A removed element has a gradient of 0 only for the inputs that vary within the unit. The
        # formula may still read a parameter at that element.
        per_row = owner in self._spec.input_names and owner not in self._within_units
        if per_row or owner in self._spec.parameters or batch.kept_elements is None:
            return x
        return xp.where(batch.kept_elements, x, 0.0)

    def fault(self) -> Array:
        xp, fault = self._xp, self._batch.fault()
        if fault is None:
            fault = xp.asarray(False)
        elif self._sums_rows:
            fault = xp.any(xp.broadcast_arrays(fault, self._pred)[0], axis=-1, keepdims=True)
        return self._scope.anywhere(fault)

    def _evaluate(self, output: str, loss: Definition, inputs: list[Array], vector: Array) -> Array:
        if self._parts is None:
            return evaluate(loss, output, self._xp, inputs, vector)
        roots = {output: self._parts.outputs[output]}
        return run(roots, self._scope, self._operands, (loss, inputs, vector))[output]

    def _scale(self, derivative: Array, output: str | None) -> Array:
        """The derivative of the result with respect to each unit's loss.

        It is NaN where `output` depends on an invalid element. None stands for the whole unit.
        """
        weight = self._batch.weight
        if self._divisor is not None:
            scale = (1 if weight is None else weight) / self._divisor
        elif weight is None:
            scale = self._xp.ones_like(self._batch.invalid, dtype=self._pred.dtype)
        else:
            scale = weight
        scale = self._masked(self._batch.nan_if_invalid(scale, derivative, output=output))
        upstream = self._operands.get(UPSTREAM)
        return scale if upstream is None else scale * self._masked(upstream)

    def _masked(self, x: Array) -> Array:
        return x if self._kept is None else self._xp.where(self._kept, x, 0.0)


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
