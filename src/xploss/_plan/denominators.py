"""The programs that find what a mean divides by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xploss._plan.batch import Batch, Traits, all_of
from xploss._plan.hooks import denominator
from xploss._plan.layout import WEIGHT
from xploss._plan.request import TOTAL_WEIGHT
from xploss._plan.stage import Scope
from xploss.special import row_sum
from xploss.typing import Array, Namespace

REPEATS = "_repeats"
"""How much each position of the weights counts, for the axes along which they do not vary."""

_HEADROOM = 2.0**26
"""Closer to underflow than this, the weighted losses lose their digits."""


def as_divisor(xp: Namespace, total: Array) -> Array:
    """A total weight to divide by. The mean of nothing is 0, and NaN for a total out of reach."""
    tiny = xp.finfo(total.dtype).smallest_normal
    # XLA divides by way of the reciprocal, which is 0 beyond 1 / tiny.
    out_of_reach = (total > 1 / tiny) | (total < tiny * _HEADROOM)
    return xp.where(total == 0, math.inf, xp.where(out_of_reach, math.nan, total))


def _narrowed(xp: Namespace, operands: Mapping[str, Array]) -> Mapping[str, Array]:
    """With the weights in the working dtype. One too small for it must not pass for a 0."""
    weight, dtype = operands.get(WEIGHT), operands[REPEATS].dtype
    if weight is None or weight.dtype == dtype:
        return operands
    tiny = float(xp.finfo(dtype).smallest_normal)
    weight = xp.where((weight > 0) & (weight < tiny), tiny, weight)
    return {**operands, WEIGHT: xp.astype(weight, dtype)}


def _product(xp: Namespace, weight: Array, share: Array) -> Array:
    """A product of positive numbers that underflows must not pass for a 0 either."""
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
        return {TOTAL_WEIGHT: scope.total(batch.spoil(count)) * repeats}


@dataclass(frozen=True)
class TotalSampleWeight:
    """The total weight of the samples that have anything left. Each row is a whole sample."""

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
            count = xp.max(batch.weight, axis=-1, keepdims=True)  # of equal numbers
        elif batch.weight is not None:
            left = all_of([left, batch.weight != 0])
        if left is not None:
            count = xp.where(xp.any(left, axis=-1, keepdims=True), count, 0.0)
        if batch.spoiled is not None:
            count = xp.where(xp.any(batch.spoiled, axis=-1, keepdims=True), math.nan, count)
        return {TOTAL_WEIGHT: scope.total(count) * repeats}
