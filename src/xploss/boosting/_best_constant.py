"""The one prediction that minimises a loss over a whole data set."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from xploss._loss import Loss, Multiclass, Pooled
from xploss.boosting._curvature import Targets, is_all, sample_of
from xploss.typing import Array

_CANDIDATES = 33
_BISECTIONS = 200
_SWEEPS = 100
_SWEEPS_OF_PARAMETERS = 6
_UNIT_STEPS = 32
_SLIGHT_GAIN = 1e-4
"""As a share of the loss."""
_LEVEL = 1e-11
"""A slope that is this share of the first is as good as 0, if the minimum is known to be near."""
_UNDERFLOWING = 1e-200


class NoBestConstantError(ValueError):
    """The loss keeps falling as a score goes to infinity."""


def best_constant(loss: Loss, targets: Targets, weight: Array, offset: Array | None) -> Array:
    """One score for each output or class. The reduction of `loss` must be the sum."""
    target, scores = targets[0], np.zeros(shape_of_scores(loss, targets[0], weight))
    total = _Total(loss, targets, weight, offset)
    total.check(scores)
    if is_all(loss, Multiclass) or loss.inputs[1].ordered:
        return _best_class_scores(total, scores)
    if is_all(loss, Pooled) and math.isclose(total.value(scores), total.value(scores + 1)):
        return scores  # only the differences of its scores count

    # The search among candidates needs no more rows than a median does. Nor does a distribution,
    # whose start is rough.
    rows, several = sample_of(len(weight)), bool(loss.inputs[0].components)
    sample = total.at(rows) if weight[rows].any() and not is_all(loss, Pooled) else total
    total = sample if several else total
    for index in np.ndindex(scores.shape):
        # A loss that is not convex may have a minimum at each cluster of targets.
        column = sample.targets[0][(slice(None), *index)] if target.ndim > 1 else sample.targets[0]
        quantiles = np.quantile(
            column, np.linspace(0, 1, _CANDIDATES), weights=sample.weight, method="inverted_cdf"
        )
        candidates = np.union1d(quantiles[np.isfinite(quantiles)], 0.0)
        if sample is not total and len(sample.weight) < len(weight):
            with contextlib.suppress(NoBestConstantError):  # the sample may lack a rare class
                sample.minimise(rough := scores.copy(), index, candidates)
                candidates = np.array([rough[index]])
        total.minimise(scores, index, candidates, several)
    for _ in range(_SWEEPS_OF_PARAMETERS * several):
        before = total.value(scores)
        for index in np.ndindex(scores.shape):
            total.minimise(scores, index, np.array([scores[index]]), several)
        if total.value(scores) > before - _SLIGHT_GAIN * abs(before):
            break
    return scores


def best_shift(loss: Loss, targets: Targets, weight: Array, raw: Array, index: int) -> Array:
    """What to add to each row of raw scores to lower their loss most, by moving one parameter."""
    shift = np.zeros(raw.shape[1:])
    with contextlib.suppress(NoBestConstantError):
        _Total(loss, targets, weight, raw).minimise(shift, (index,), np.zeros(1), stays_near=True)
        return shift
    return np.zeros(raw.shape[1:])


def shape_of_scores(loss: Loss, target: Array, weight: Array) -> tuple[int, ...]:
    """That of one row's raw scores."""
    if components := loss.inputs[0].components:
        return (len(components),)
    if target.dtype.kind == "i" and loss.inputs[1].classes:
        return (_class_count(loss, target[weight > 0]) - loss.inputs[1].ordered,)
    broadcasting = (term for term in loss._summed_losses if term.inputs[1].broadcasts)
    vectors = [np.shape(value) for term in broadcasting for value in term._parameters]
    return np.broadcast_shapes(target.shape[1:], *vectors)


def _best_class_scores(total: "_Total", zeros: Array) -> Array:
    """Descends one class at a time, from even scores and from the classes' log frequencies."""
    target, weight = total.targets[0][total.weight > 0], total.weight[total.weight > 0]
    mass = np.bincount(target, weight, len(zeros)) if target.ndim == 1 else weight @ target
    if target.ndim == len(total.targets) == 1 and total.offset is None:
        # One row for each label stands for all that have it.
        total = _Total(total.loss, (np.arange(len(mass)),), mass, None)

    frequencies = np.log(np.where(mass > 0, mass / mass.sum(), 1.0))
    scores = min([frequencies[: len(zeros)], zeros], key=total.value)
    for _ in range(_SWEEPS):
        before = scores.copy()
        for index in np.ndindex(scores.shape):
            total.minimise(scores, index, np.array([scores[index]]))
        if np.ptp(scores - before) < 1e-10:
            break
    return scores


def _class_count(loss: Loss, labels: Array) -> int:
    weights = getattr(loss._summed_losses[0], "class_weight", None)
    return int(labels.max(initial=0)) + 1 if weights is None else len(weights)


@dataclass
class _Total:
    """The loss of a data set, as a function of the scores that all its samples share."""

    loss: Loss
    targets: Targets
    weight: Array
    offset: Array | None

    @property
    def _name(self) -> str:
        return type(self.loss).__name__

    def at(self, rows: Array) -> "_Total":
        targets = tuple(x if x is None else x[rows] for x in self.targets)
        return _Total(
            self.loss,
            targets,
            self.weight[rows],
            self.offset if self.offset is None else self.offset[rows],
        )

    def value(self, scores: Array) -> float:
        return float(self.loss(self._tiled(scores), *self.targets, sample_weight=self.weight))

    def check(self, scores: Array) -> None:
        if not math.isfinite(self.value(scores)):
            raise ValueError(f"{self._name}: y or sample_weight holds NaN or inf, or y is invalid.")
        if not self.weight.any():
            raise ValueError(f"{self._name}: init_score needs a sample whose weight is not zero.")

    def minimise(
        self, scores: Array, index: tuple[int, ...], candidates: Array, stays_near: bool = False
    ) -> None:
        """Sets one score to the minimum that lies downhill of the best candidate.

        With `stays_near`, a score whose best value is infinite, as the degrees of freedom of normal
        data are, stops while it still has a slope. Some rows may need another value.
        """

        def value(x: float) -> float:
            scores[index] = x
            result = self.value(scores)
            return math.inf if math.isnan(result) else result

        def slope(x: float) -> float:
            scores[index] = x
            grad = self.loss.grad(self._tiled(scores), *self.targets, sample_weight=self.weight)
            with np.errstate(all="ignore"):  # a trial far beyond the minimum may overflow
                return float(grad[(slice(None), *index)].sum())

        start = float(min(candidates, key=value))
        gaps = np.abs(candidates - start)
        step = float(gaps[gaps > 0].min(initial=1.0)) / 16
        ends = _bracket_minimum(slope, start, step)
        if stays_near and ends is None:
            downhill = -math.copysign(1.0, slope(start))
            for x in start + downhill * np.arange(_UNIT_STEPS):
                if value(x + downhill) > (here := value(x)) - _SLIGHT_GAIN * abs(here):
                    start, ends = x, (x, x)
                    break
        if ends is None:
            raise NoBestConstantError(
                f"{self._name}: no constant is best, since the loss keeps falling as a score "
                "goes to infinity. That happens if a class has no sample or all counts are 0, "
                "and for some bounded losses. Start from 0 instead."
            )
        scores[index] = min(start, *ends, key=value)

    def _tiled(self, scores: Array) -> Array:
        tiled = np.broadcast_to(scores, (len(self.weight), *scores.shape))
        return tiled if self.offset is None else tiled + self.offset


def _bracket_minimum(
    slope: Callable[[float], float], start: float, step: float
) -> tuple[float, float] | None:
    """Close points on both sides of where the way downhill ends, or None if it does not."""
    if (first := slope(start)) == 0:
        return start, start
    downhill = -math.copysign(1.0, first)
    near, far = start, start + downhill * step
    at_near = first
    while (at_far := slope(far)) * downhill < 0:
        step *= 2
        near, far, at_near = far, far + downhill * step, at_far
        if math.isinf(far):
            return None
    for turn in range(_BISECTIONS):
        if (middle := near / 2 + far / 2) in (near, far):
            break
        # A smooth slope is found in a few steps of the secant. Each is followed by a bisection.
        guess = near + (far - near) * (at_near / (at_near - at_far))
        middle = guess if turn % 2 and min(near, far) < guess < max(near, far) else middle
        if (here := slope(middle)) * downhill < 0:
            near, at_near = middle, here
        else:
            far, at_far = middle, here
        if 0 < abs(here) < _LEVEL * abs(first) and abs(at_far) > _UNDERFLOWING * abs(first):
            return middle, middle
    return None if abs(slope(near)) < _UNDERFLOWING * abs(first) else (far, near)
