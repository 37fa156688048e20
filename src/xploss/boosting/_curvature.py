"""The parabola that stands for each sample's loss in one round of gradient boosting.

A leaf moves by −Σ slope / Σ curvature. The slope is always the loss's own, up to a factor common to
all samples on all workers, so the curvature decides how fast a booster goes and not where it stops.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from xploss._loss import Loss, Multiclass, Pooled, Residual, Rowwise
from xploss.typing import Array

Targets = tuple[Array, ...]
"""A loss's inputs after the first."""

_LEAST_CURVATURE = 1e-16
"""XGBoost's floor for its own objectives."""
_ENOUGH_FOR_A_MEDIAN = 2**15
_SLOWER = 3.0
"""For a distribution's parameters after the first. A scale that keeps pace fits the noise."""
_SHORTEST_STEP = 0.4
"""In median distances. Much shorter steps stall, and longer ones fit the noise."""


def slope_and_curvature(
    loss: Loss, raw: Array, targets: Targets, weight: Array, unit_of: Callable[..., Array]
) -> tuple[Array, Array]:
    """Both for each raw score, weighted. The reduction of `loss` must be the sum."""
    limit = _longest_newton_step(loss)
    if limit is None:
        slope = _finite(loss, raw, targets, loss.grad(raw, *targets, sample_weight=weight))
        secant = _secant_to_target if is_all(loss, Residual) else _secant_downhill
        curvature = secant(loss, raw, targets, weight, slope)
        if loss.inputs[0].components:
            curvature[:, 1:] *= _SLOWER
    else:
        slope, exact = loss.grad_and_hessian(raw, *targets, sample_weight=weight)
        curvature = _limited_newton(_finite(loss, raw, targets, slope), exact, limit)

    weight = _along_rows(np.ones(len(raw)) if weight is None else weight, raw)
    if limit is None or not np.isinf(limit).all():
        # If the samples on a flat part weighed nothing, no split would gain by setting them apart.
        typical = ratio_or_one(curvature.sum(axis=0), weight.sum())
        curvature = np.where(curvature > 0, curvature, weight * typical)

    # A booster's regularisation is made for the halved squared error, whose curvature is 1.
    if limit is None:
        unit = unit_of(slope, curvature, weight)
    elif is_all(loss, Residual):
        origin = np.zeros((1, *raw.shape[1:]))
        unit = ratio_or_one(loss.grad_and_hessian(origin, origin)[1], 1.0)
    else:
        unit = 1.0
    return slope / unit, np.maximum(curvature / unit, _LEAST_CURVATURE * weight)


def classifies(loss: Loss) -> bool:
    """Whether the target is a label or a probability, so that scores have no unit."""
    bounds = (term.inputs[1].domain.bounds for term in loss._summed_losses)
    return is_all(loss, Multiclass) or any(low >= -1 and high <= 1 for low, high in bounds)


def is_all(loss: Loss, kind: type[Loss]) -> bool:
    """Whether a loss, or each term of a sum, is of this kind."""
    return all(isinstance(term, kind) for term in loss._summed_losses)


def ratio_or_one(x: Array, y: Array) -> Array:
    """`x / y` where `x` is positive, and 1 elsewhere."""
    return np.divide(x, y, out=np.ones_like(x), where=x > 0)


def _longest_newton_step(loss: Loss) -> Array | None:
    """None if the second derivative is no guide."""
    terms: Any = loss._summed_losses
    if all(term._has_hook("max_newton_step", "formula") for term in terms):
        return functools.reduce(np.minimum, (term.max_newton_step for term in terms))
    return 1.0 if classifies(loss) or is_all(loss, Pooled) else None


def _finite(loss: Loss, raw: Array, targets: Targets, slope: Array) -> Array:
    if not np.isfinite(slope).all():
        row = np.argwhere(~np.isfinite(slope))[0, 0]
        raise ValueError(
            f"{type(loss).__name__}: the gradient is not finite in row {row}, "
            f"whose target is {', '.join(str(x[row]) for x in targets)} "
            f"and whose raw score is {raw[row]}."
        )
    return slope


def _limited_newton(slope: Array, exact: Array, limit: float) -> Array:
    """The exact curvature, raised wherever Newton's step would be longer than `limit`."""
    least = np.abs(slope) / limit
    # A longer step still grows a little. If all were cut to one length, no split would gain.
    with np.errstate(all="ignore"):
        excess = np.log(least / exact)
    return np.fmax(exact, least / (1 + np.where(np.isfinite(excess) & (excess > 0), excess, 0) / 8))


def _secant_to_target(
    loss: Loss, raw: Array, targets: Targets, weight: Array, slope: Array
) -> Array:
    """Slope over residual, as in iteratively reweighted least squares."""
    (target,) = targets
    residual = raw - _along_rows(target, raw)

    def steepness(distance: Array) -> Array:
        at = np.copysign(1.0, residual) * distance
        return np.abs(loss.grad(at, np.zeros_like(target), sample_weight=weight))

    shortest = _shortest_step(np.abs(residual), target, weight, slope)
    near, beyond = steepness(shortest), steepness(-shortest)
    # A lopsided loss, such as an extreme quantile's, has its minimum far from the median sample.
    # So it needs finer steps, and on its gentle side shorter ones, which would else overshoot.
    balance = ratio_or_one(np.minimum(near, beyond), np.maximum(near, beyond))
    step = np.fmax(np.abs(residual), shortest * np.sqrt(balance))
    # The slope of a loss such as Cauchy's is steepest near the target.
    own = np.maximum(steepness(step), np.abs(slope))
    return np.sqrt(own) * np.sqrt(np.maximum(own, beyond)) / step


def _secant_downhill(
    loss: Loss, raw: Array, targets: Targets, weight: Array, slope: Array
) -> Array:
    """The slope's mean rate of change, over the way downhill on which it falls to half."""
    uphill, half = np.where(slope < 0, -1.0, 1.0), np.abs(slope) / 2

    def slope_at(moved: Array) -> Array:
        if not is_all(loss, Rowwise):
            return loss.grad(moved, *targets, sample_weight=weight)
        # The scores of a row bear on each other, so each moves alone.
        found, trial = np.empty_like(raw), raw.copy()
        for j in range(raw.shape[1]):
            trial[:, j] = moved[:, j]
            found[:, j] = loss.grad(trial, *targets, sample_weight=weight)[:, j]
            trial[:, j] = raw[:, j]
        return found

    def fall(distance: Array) -> Array:
        return uphill * (slope - slope_at(raw - uphill * distance))

    # Bisects the binary exponent between −64 and 64, to 0.5%: trees would fit a coarser grid.
    exponent = np.full_like(raw, 64.0)
    for stride in 2.0 ** np.arange(6, -8, -1):
        too_near = fall(np.exp2(exponent - stride)) < half
        exponent = np.where(too_near, exponent, exponent - stride)
    distance = np.exp2(exponent)
    # Lengthening is to flatten a kink. It must not reach an exponential wall and add curvature.
    steps = distance, np.fmax(distance, _shortest_step(distance, targets[0], weight, slope))
    curvature = np.minimum(*(np.fmax(fall(step), half) / step for step in steps))
    return np.where(exponent < 64, curvature, 0.0)  # a slope that never halves is a flat part


def _shortest_step(distance: Array, target: Array, weight: Array, slope: Array) -> Array:
    """For each column. Without it, a sample beside a kink would pin its whole leaf."""
    targets = np.broadcast_to(_along_rows(target, distance), distance.shape)
    columns = (np.atleast_2d(x.T) for x in (distance, targets, slope))
    typical = [_typical(d, t, s, weight) for d, t, s in zip(*columns, strict=True)]
    return _SHORTEST_STEP * np.array(typical)


def _typical(distance: Array, target: Array, slope: Array, weight: Array) -> float:
    """The median distance of the samples that are still to be fitted."""

    def median(x: Array, rows: Array) -> float:
        rows = np.flatnonzero(rows)
        rows = rows[:: len(rows) // _ENOUGH_FOR_A_MEDIAN + 1]
        weights = None if weight is None else weight[rows]
        return float(np.quantile(x[rows], 0.5, weights=weights, method="inverted_cdf"))

    sloping = (slope != 0) & (distance > 0)
    if not sloping.any():
        return 1.0
    # A target that most samples share, as 0 often is, is fitted at once and would set the pace.
    varied = sloping & (target != median(target, sloping))
    return median(distance, varied if varied.any() else sloping)


def _along_rows(x: Array, raw: Array) -> Array:
    return x[:, None] if x.ndim < raw.ndim else x
