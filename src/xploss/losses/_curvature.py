"""The parabola that stands for each sample's loss in one round of gradient boosting.

A leaf moves by −Σ slope / Σ curvature. The slope is always the loss's own, up to a factor common to
all samples, so the curvature decides how fast a booster goes and never where it stops.
"""

import math

import numpy as np

from xploss._loss.loss import Loss
from xploss._loss.shapes import Multiclass, Pointwise, Residual
from xploss.typing import Array

_LEAST_CURVATURE = 1e-16
"""XGBoost's floor for its own objectives."""
_ENOUGH_FOR_A_MEDIAN = 2**15
_MEDIANS_IN_A_STEP = 2.5
"""The shortest step that a sample may ask for. Shorter ones stall, and longer ones jitter."""


def why_unboostable(loss: Loss) -> str | None:
    """The reason that a booster cannot minimise this loss, if there is one."""
    if not isinstance(loss, Pointwise | Multiclass):
        return "it is neither a pointwise nor a multiclass loss"
    if len(loss.inputs) != 2:
        names = ", ".join(item.name for item in loss.inputs)
        return f"it takes {names}, and a booster has only scores and labels"
    if not hasattr(loss, "derivative"):
        return "it has no method `derivative`"
    if _is_exact(getattr(loss, "max_newton_step", None)) and not hasattr(loss, "second_derivative"):
        return "its `max_newton_step` is infinite, but it has no method `second_derivative`"
    if (domain := loss.inputs[0].domain).bounds != (-math.inf, math.inf):
        return (
            f"its prediction must be in {domain}, which a sum of trees may leave. "
            "Choose a loss of logits or logarithms"
        )
    return getattr(loss, "unboostable", None)


def slope_and_curvature(
    loss: Loss, raw: Array, target: Array, weight: Array
) -> tuple[Array, Array]:
    """Both for each raw score, weighted. The reduction of `loss` must be the sum."""
    limit = getattr(loss, "max_newton_step", 1.0 if _classifies(loss) else None)
    if limit is not None and hasattr(loss, "second_derivative"):
        slope, exact = loss.grad_and_hessian(raw, target, sample_weight=weight)
    else:
        slope, exact = loss.grad(raw, target, sample_weight=weight), 0.0
    if not np.isfinite(slope).all():
        row = np.argwhere(~np.isfinite(slope))[0, 0]
        raise ValueError(
            f"{type(loss).__name__}: the gradient is not finite in row {row}, "
            f"whose target is {target[row]} and whose raw score is {raw[row]}."
        )

    if limit is not None:
        curvature = _limited_newton(slope, exact, limit)
    elif isinstance(loss, Residual):
        curvature = _secant_to_target(loss, raw, target, weight, slope)
    else:
        curvature = _secant_downhill(loss, raw, target, weight, slope)

    weight = _along_rows(np.ones(len(raw)) if weight is None else weight, raw)
    if not _is_exact(limit):
        # If the samples on a flat part weighed nothing, no split would gain by setting them apart.
        curvature = np.where(curvature > 0, curvature, weight * _average(curvature, weight))
    if limit is None or isinstance(loss, Residual):
        # A booster's regularisation is made for the halved squared error, whose curvature is 1.
        unit = _average(curvature, weight)
        slope, curvature = slope / unit, curvature / unit
    return slope, np.maximum(curvature, _LEAST_CURVATURE * weight)


def _is_exact(limit: Array | None) -> bool:
    return limit is not None and bool(np.isinf(limit).all())


def _classifies(loss: Loss) -> bool:
    """Whether the target is a label or a probability, so that scores have no unit."""
    low, high = loss.inputs[1].domain.bounds
    return isinstance(loss, Multiclass) or (low >= -1 and high <= 1)


def _limited_newton(slope: Array, exact: Array, limit: float) -> Array:
    """The exact curvature, raised wherever Newton's step would be longer than `limit`."""
    least = np.abs(slope) / limit
    # A longer step still grows a little. If all were cut to one length, no split would gain.
    with np.errstate(all="ignore"):
        excess = np.log(least / exact)
    return np.fmax(exact, least / (1 + np.where(np.isfinite(excess) & (excess > 0), excess, 0) / 8))


def _secant_to_target(loss: Loss, raw: Array, target: Array, weight: Array, slope: Array) -> Array:
    """Slope over residual, as in iteratively reweighted least squares."""
    residual = raw - _along_rows(target, raw)
    step = _lengthened(np.abs(residual), target, weight, slope)
    reach, origin = np.copysign(step, residual), np.zeros_like(target)
    own = np.abs(loss.grad(reach, origin, sample_weight=weight))
    opposite = np.abs(loss.grad(-reach, origin, sample_weight=weight))
    # Part of a lengthened step lies beyond the target, where a quantile's loss may be far steeper.
    beyond = (1 - np.abs(residual) / step) * (own + opposite) / 2
    # The slope of a loss such as Cauchy's is steepest near the target.
    return np.maximum(np.maximum(own, np.abs(slope)), beyond) / step


def _secant_downhill(loss: Loss, raw: Array, target: Array, weight: Array, slope: Array) -> Array:
    """The slope's mean rate of change, over the way downhill on which it falls to half."""
    uphill, half = np.where(slope < 0, -1.0, 1.0), np.abs(slope) / 2

    def fall(distance: Array) -> Array:
        return uphill * (slope - loss.grad(raw - uphill * distance, target, sample_weight=weight))

    # Bisects the distance's binary exponent between −64 and 64, which leaves an error of 9%.
    exponent = np.full_like(raw, 64.0)
    for stride in 2.0 ** np.arange(6, -4, -1):
        too_near = fall(np.exp2(exponent - stride)) < half
        exponent = np.where(too_near, exponent, exponent - stride)
    distance = np.exp2(exponent)
    # Lengthening is to flatten a kink. It must not reach an exponential wall and add curvature.
    steps = distance, _lengthened(distance, target, weight, slope)
    return np.minimum(*(np.fmax(fall(step), half) / step for step in steps))


def _lengthened(distance: Array, target: Array, weight: Array, slope: Array) -> Array:
    """Each distance, or the shortest step for its column if that is longer.

    Otherwise a sample beside a kink would have a huge curvature, and pin its whole leaf.
    """
    targets = np.broadcast_to(_along_rows(target, distance), distance.shape)
    columns = (np.atleast_2d(x.T) for x in (distance, targets, slope))
    typical = [_typical(d, t, s, weight) for d, t, s in zip(*columns, strict=True)]
    return np.fmax(distance, _MEDIANS_IN_A_STEP * np.array(typical))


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


def _average(curvature: Array, weight: Array) -> Array:
    """Each column's curvature for a unit of weight, or 1 if it has none."""
    total = curvature.sum(axis=0)
    return np.divide(total, weight.sum(), out=np.ones_like(total), where=total > 0)


def _along_rows(x: Array, raw: Array) -> Array:
    return x[:, None] if x.ndim < raw.ndim else x
