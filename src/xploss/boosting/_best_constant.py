"""The one prediction that minimises a loss over a whole data set."""

import math
from collections.abc import Callable

import numpy as np

from xploss._loss.loss import Loss
from xploss._loss.shapes import Multiclass
from xploss._loss.sums import terms_of
from xploss.boosting._curvature import is_all
from xploss.typing import Array

_CANDIDATES = 33
_BISECTIONS = 100
_SWEEPS = 100
_UNDERFLOWING = 1e-200


def best_constant(loss: Loss, target: Array, weight: Array) -> Array:
    """One score for each output or class. The reduction of `loss` must be the sum."""
    if is_all(loss, Multiclass):
        return _best_class_scores(loss, target, weight)
    broadcasting = (term for term in terms_of(loss) if term.inputs[1].broadcasts)
    vectors = [np.shape(value) for term in broadcasting for value in term._parameters]
    total = _Total(loss, target, weight)
    scores = np.zeros(np.broadcast_shapes(target.shape[1:], *vectors))
    total.check(scores)
    for index in np.ndindex(scores.shape):
        # A loss that is not convex may have a minimum at each cluster of targets.
        column = target[(slice(None), *index)] if target.ndim > 1 else target
        quantiles = np.quantile(
            column, np.linspace(0, 1, _CANDIDATES), weights=weight, method="inverted_cdf"
        )
        total.minimise(scores, index, np.union1d(quantiles[np.isfinite(quantiles)], 0.0))
    return scores


def _best_class_scores(loss: Loss, target: Array, weight: Array) -> Array:
    """Descends one class at a time, from even scores and from the classes' log frequencies."""
    if target.ndim == 1:  # one row for each label stands for all that have it
        classes = _class_count(loss, target[weight > 0])
        _Total(loss, target, weight).check(np.zeros(classes))
        mass = np.bincount(target[weight > 0], weight[weight > 0], classes)
        target, weight = np.arange(classes), mass
    else:
        _Total(loss, target, weight).check(np.zeros(target.shape[1]))
        mass = weight[weight > 0] @ target[weight > 0]

    total = _Total(loss, target, weight)
    starts = [np.log(np.where(mass > 0, mass / mass.sum(), 1.0)), np.zeros(len(mass))]
    scores = min(starts, key=total.value)
    for _ in range(_SWEEPS):
        before = scores.copy()
        for index in np.ndindex(scores.shape):
            total.minimise(scores, index, np.array([scores[index]]))
        if np.ptp(scores - before) < 1e-10:
            break
    return scores


def _class_count(loss: Loss, labels: Array) -> int:
    weights = getattr(terms_of(loss)[0], "class_weight", None)
    return int(labels.max(initial=0)) + 1 if weights is None else len(weights)


class _Total:
    """The loss of a data set, as a function of the scores that all its samples share."""

    def __init__(self, loss: Loss, target: Array, weight: Array) -> None:
        self._loss, self._target, self._weight = loss, target, weight
        self._name = type(loss).__name__

    def value(self, scores: Array) -> float:
        return float(self._loss(self._tiled(scores), self._target, sample_weight=self._weight))

    def check(self, scores: Array) -> None:
        if not math.isfinite(self.value(scores)):
            raise ValueError(f"{self._name}: y or sample_weight holds NaN or inf.")
        if not self._weight.any():
            raise ValueError(f"{self._name}: init_score needs a sample whose weight is not 0.")

    def minimise(self, scores: Array, index: tuple[int, ...], candidates: Array) -> None:
        """Sets one score to the minimum that lies downhill of the best candidate."""

        def value(x: float) -> float:
            scores[index] = x
            result = self.value(scores)
            return math.inf if math.isnan(result) else result

        def slope(x: float) -> float:
            scores[index] = x
            grad = self._loss.grad(self._tiled(scores), self._target, sample_weight=self._weight)
            with np.errstate(all="ignore"):  # a trial far beyond the minimum may overflow
                return float(grad[(slice(None), *index)].sum())

        start = float(min(candidates, key=value))
        gaps = np.abs(candidates - start)
        step = float(gaps[gaps > 0].min(initial=1.0)) / 16
        ends = _bracket_minimum(slope, start, step)
        if ends is None:
            raise ValueError(
                f"{self._name}: no constant is best, since the loss keeps falling as a score "
                "goes to infinity. That happens if a class has no sample or all counts are 0, "
                "and for some bounded losses. Start from 0 instead."
            )
        scores[index] = min(start, *ends, key=value)

    def _tiled(self, scores: Array) -> Array:
        return np.full((len(self._target), *scores.shape), scores)


def _bracket_minimum(
    slope: Callable[[float], float], start: float, step: float
) -> tuple[float, float] | None:
    """Close points on both sides of where the way downhill ends, or None if it does not."""
    if (first := slope(start)) == 0:
        return start, start
    downhill = -math.copysign(1.0, first)
    near, far = start, start + downhill * step
    while slope(far) * downhill < 0:
        step *= 2
        near, far = far, far + downhill * step
        if math.isinf(far):
            return None
    for _ in range(_BISECTIONS):
        middle = near / 2 + far / 2
        if middle in (near, far):
            break
        near, far = (middle, far) if slope(middle) * downhill < 0 else (near, middle)
    return None if abs(slope(near)) < _UNDERFLOWING * abs(first) else (far, near)
