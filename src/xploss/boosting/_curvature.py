"""The parabola that stands for each sample's loss in one round of gradient boosting.

A leaf moves by −Σ slope / Σ curvature. The slope is always the loss's own, up to a factor common to
all samples on all workers, so the curvature decides how fast a booster goes and not where it stops.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from xploss._backends import numpy as numpy_backend
from xploss._loss import Components, Input, Loss, Multiclass, Pointwise, Pooled, Residual, Rowwise
from xploss._loss.fields import nested, option, param
from xploss._plan import HESSIAN, VALUE
from xploss._plan.hooks import evaluate
from xploss.typing import Array, Namespace

Targets = tuple[Array, ...]
"""A loss's inputs after the first."""

Unit = Callable[[Array, Array, Array], Array]
"""Gives what to divide both results by, from the slope, the curvature and the total weight."""

_LEAST_CURVATURE = 1e-16
"""XGBoost's floor for its own objectives."""
_ENOUGH_FOR_A_MEDIAN = 2**11
_WORTH_THREADS = 2**20
"""With fewer scores, a helper would mostly wait for the booster's own threads, which still spin."""
_SLOWER = 3.0
"""Under the secant, for a distribution's later parameters. A quicker scale fits the noise."""
_SHORTEST_STEP = 0.4
"""In median distances. Much shorter steps stall, and longer ones fit the noise."""


class Parabolas:
    """The slope and the curvature of a loss whose reduction is the sum, for each raw score.

    `margin(columns)` is a factor for the curvature, by which a booster's own objective plays safe.
    """

    def __init__(self, loss: Loss, margin: Callable[[int], float]) -> None:
        terms: Any = loss._summed_losses
        self._loss, self._margin, self._limit = loss, margin, _longest_newton_step(loss)
        expects = all(term._has_hook("expected_curvature", "formula") for term in terms)
        self.counts_in_rows = expects or self._limit is None
        self._kernel: Any = None
        if expects or self._limit is not None or is_all(loss, Residual):
            rule = "expected" if expects else "secant" if self._limit is None else "newton"
            self._kernel = _in_one_kernel(loss, rule, self._limit)
        self.takes_float32 = self._kernel is not None
        # A booster's regularisation is made for the halved squared error, whose curvature is 1.
        self._halves = self._limit is not None and is_all(loss, Residual)
        self._units: dict[tuple[int, ...], Array] = {}

    def __call__(
        self, raw: Array, targets: Targets, weight: Array, unit_of: Unit
    ) -> tuple[Array, Array]:
        """Both, weighted."""
        slope, curvature = self._unscaled(raw, targets, weight)
        if not np.isfinite(slope.sum()):
            _raise_for_row(self._loss, raw, targets, slope)
        mass = np.float64(len(raw)) if weight is None else weight.sum()
        weight = 1.0 if weight is None else _along_rows(weight, raw)
        lowest = curvature.min(initial=np.inf)
        if not lowest > 0 and (self._limit is None or not np.isinf(self._limit).all()):
            # If samples on a flat part weighed nothing, no split would gain by setting them apart.
            typical = ratio_or_one(column_sums(curvature), mass)
            curvature = np.where(curvature > 0, curvature, weight * typical)

        unit = unit_of(slope, curvature, mass) if self.counts_in_rows else self._unit(raw)
        for x, divisor in ((slope, unit), (curvature, unit / self._margin(raw[0].size))):
            if np.any(divisor != 1):
                _scale_columns(x, 1 / divisor)
        if not lowest > _LEAST_CURVATURE * np.max(weight) * np.max(unit):
            curvature = np.fmax(curvature, _LEAST_CURVATURE * weight)
        return slope, curvature

    def _unscaled(self, raw: Array, targets: Targets, weight: Array) -> tuple[Array, ...]:
        loss, kernel = self._loss, self._kernel
        if kernel is not None and kernel.rule == "secant":
            kernel = kernel._with_fields(step=self._shortest_residual(raw, targets[0], weight))
        if kernel is not None and raw.size >= _WORTH_THREADS:
            return kernel.grad_and_hessian(raw, *targets, sample_weight=weight)
        if kernel is not None:
            operands = kernel._operands((raw, *targets), {}, weight, None)
            request = *kernel._spec.first_gradient, HESSIAN
            return numpy_backend.run(kernel, request, operands, memory=numpy_backend.ON_ONE_THREAD)
        if self._limit is not None:
            slope, exact = loss.grad_and_hessian(raw, *targets, sample_weight=weight)
            with np.errstate(all="ignore"):
                return slope, _limited_newton(np, slope, exact, self._limit)
        slope = loss.grad(raw, *targets, sample_weight=weight)
        if not np.isfinite(slope).all():
            _raise_for_row(loss, raw, targets, slope)
        curvature = _secant_downhill(loss, raw, targets, weight, slope)
        if loss.inputs[0].components:
            curvature[:, 1:] *= _SLOWER
        return slope, curvature

    def _shortest_residual(self, raw: Array, target: Array, weight: Array) -> Array:
        rows = sample_of(len(raw))
        raw, target, weight = raw[rows], target[rows], None if weight is None else weight[rows]
        slope = self._loss.grad(raw, target, sample_weight=weight)
        step = _shortest_step(np.abs(raw - _along_rows(target, raw)), target, weight, slope)
        return step if raw.ndim > 1 else float(step[0])

    def _unit(self, raw: Array) -> Array:
        if (shape := raw.shape[1:]) not in self._units:
            origin = np.zeros((1, *shape))
            bend = self._loss.grad_and_hessian(origin, origin)[1] if self._halves else np.ones(1)
            self._units[shape] = ratio_or_one(bend, 1.0)
        return self._units[shape]


class _Rule(Loss):
    """A loss whose `second_derivative` is a booster's curvature, so that one kernel gives both."""

    loss: Loss = nested()
    rule: str = option(choices=("newton", "secant", "expected"))
    step: Array = param(gt=0, le=np.inf)
    """Newton's longest step, or the secant's shortest."""

    def _declared_inputs(self) -> tuple[Input, ...]:
        return tuple(
            replace(x, broadcasts=f"loss.{x.broadcasts}") if isinstance(x.broadcasts, str) else x
            for x in self.loss.inputs
        )

    def _writes(self, output: str) -> bool:
        return output in (VALUE, HESSIAN, *self._spec.first_gradient)

    def _evaluate(self, output: str, xp: Namespace, *inputs: Array) -> Array:
        if output != HESSIAN:
            return evaluate(self.loss, output, xp, inputs)
        slope = self._slope(xp, *inputs)
        if self.rule == "secant":
            return self._secant_to_target(xp, inputs[0] - inputs[1], slope)
        if self.rule == "newton":
            return _limited_newton(xp, slope, evaluate(self.loss, HESSIAN, xp, inputs), self.step)
        pred: Components = inputs[0]
        expected = pred._join(cast(Any, self.loss).expected_curvature(xp, pred))
        return xp.maximum(expected, xp.abs(slope) / self.step)

    def _slope(self, xp: Namespace, *inputs: Array) -> Array:
        return evaluate(self.loss, self._spec.first_gradient[0], xp, inputs)

    def _secant_to_target(self, xp: Namespace, residual: Array, slope: Array) -> Array:
        """Slope over residual, as in iteratively reweighted least squares."""

        def steepness(distance: Array) -> Array:
            at = xp.where(residual < 0, -distance, distance)
            return xp.abs(self._slope(xp, at, xp.zeros_like(at)))

        near, beyond = steepness(self.step), steepness(-self.step)
        # A lopsided loss, such as an extreme quantile's, has its minimum far from the median
        # sample. So it needs finer steps, and on its gentle side shorter ones, which would else
        # overshoot.
        low, high = xp.minimum(near, beyond), xp.maximum(near, beyond)
        step = xp.maximum(xp.abs(residual), self.step * xp.sqrt(xp.where(low > 0, low / high, 1.0)))
        # The slope of a loss such as Cauchy's is steepest near the target.
        own = xp.maximum(steepness(step), xp.abs(slope))
        return xp.sqrt(own * xp.maximum(own, beyond)) / step


class _PointwiseRule(_Rule, Pointwise):
    pass


class _RowRule(_Rule, Rowwise):
    step: Array = param(gt=0, le=np.inf, per_class=True)


class _ClassRule(_Rule, Rowwise):
    pass


def _in_one_kernel(loss: Any, rule: str, limit: Array) -> _Rule | None:
    """None for a loss that is several calls, or whose Hessian is more than a formula."""
    spec, (first, *others) = loss._spec, loss._summed_losses
    if spec.calls or any(x.multiplies for x in spec.parameters.values()):
        return None
    if not is_all(loss, Pointwise) and (others or not isinstance(loss, Rowwise)):
        return None
    kind: type[_Rule] = _PointwiseRule if is_all(loss, Pointwise) else _ClassRule
    if rule == "expected":
        count = len(first.inputs[0].components)
        kind, limit = _RowRule, np.broadcast_to(np.inf if limit is None else limit, count)
    return kind(loss, rule, 1.0 if limit is None else limit, reduction="sum")


def classifies(loss: Loss) -> bool:
    """Whether the target is a label or a probability, so that scores have no unit."""
    bounds = (term.inputs[1].domain.bounds for term in loss._summed_losses)
    return is_all(loss, Multiclass) or any(low >= -1 and high <= 1 for low, high in bounds)


def is_all(loss: Loss, kind: type[Loss]) -> bool:
    """Whether a loss, or each term of a sum, is of this kind."""
    return all(isinstance(term, kind) for term in loss._summed_losses)


def column_sums(x: Array) -> Array:
    """`x.sum(axis=0)`, which for a few columns in C order would take ten times as long."""
    return (
        np.array([column.sum() for column in x.T], np.float64)
        if x.ndim > 1
        else np.float64(x.sum())
    )


def ratio_or_one(x: Array, y: Array) -> Array:
    """`x / y` where `x` is positive, and 1 elsewhere."""
    return np.divide(x, y, out=np.ones_like(x), where=x > 0)


def _longest_newton_step(loss: Loss) -> Array | None:
    """None if the second derivative is no guide."""
    terms: Any = loss._summed_losses
    if all(term._has_hook("max_newton_step", "formula") for term in terms):
        return functools.reduce(np.minimum, (term.max_newton_step for term in terms))
    return 1.0 if classifies(loss) or is_all(loss, Pooled) else None


def _raise_for_row(loss: Loss, raw: Array, targets: Targets, slope: Array) -> None:
    """Raises if a slope is not finite. Their sum alone may have overflowed."""
    for row, *_ in np.argwhere(~np.isfinite(slope)):
        raise ValueError(
            f"{type(loss).__name__}: the gradient is not finite in row {row}, "
            f"whose target is {', '.join(str(x[row]) for x in targets if x is not None)} "
            f"and whose raw score is {raw[row]}."
        )


def _limited_newton(xp: Namespace, slope: Array, exact: Array, limit: Array) -> Array:
    """The exact curvature, raised wherever Newton's step would be longer than `limit`."""
    least = xp.abs(slope) * (1 / limit)
    # A longer step still grows a little. If all were cut to one length, no split would gain.
    excess = xp.log(least / exact)
    raised = least / (1 + xp.where(xp.isfinite(excess) & (excess > 0), excess, 0.0) / 8)
    return xp.where(exact > raised, exact, raised)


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


def _scale_columns(x: Array, factors: Array) -> None:
    """In place. Broadcasting over a few columns in C order would take ten times as long."""
    columns = np.atleast_2d(x.T)
    for column, factor in zip(
        columns, np.broadcast_to(np.ravel(factors), len(columns)), strict=True
    ):
        column *= float(factor)


def sample_of(count: int) -> Array:
    """Enough rows for a median. They are spread irregularly, since data may be periodic."""
    return slice(None) if count <= _ENOUGH_FOR_A_MEDIAN else (_SPREAD * count).astype(np.intp)


_SPREAD = np.sort(np.arange(_ENOUGH_FOR_A_MEDIAN) * (5**0.5 - 1) / 2 % 1)


def _shortest_step(distance: Array, target: Array, weight: Array, slope: Array) -> Array:
    """For each column. Without it, a sample beside a kink would pin its whole leaf."""
    rows = sample_of(len(distance))
    targets = np.broadcast_to(_along_rows(target, distance), distance.shape)
    columns = (np.atleast_2d(x[rows].T) for x in (distance, targets, slope))
    weight = None if weight is None else weight[rows]
    typical = [_typical(d, t, s, weight) for d, t, s in zip(*columns, strict=True)]
    return _SHORTEST_STEP * np.array(typical)


def _typical(distance: Array, target: Array, slope: Array, weight: Array) -> float:
    """The median distance of the samples that are still to be fitted."""

    def median(x: Array, rows: Array) -> float:
        if weight is None:
            return float(np.sort(x := x[rows])[(len(x) - 1) // 2])
        return float(np.quantile(x[rows], 0.5, weights=weight[rows], method="inverted_cdf"))

    sloping = (slope != 0) & (distance > 0)
    if not sloping.any():
        return 1.0
    # A target that most samples share, as 0 often is, is fitted at once and would set the pace.
    varied = sloping & (target != median(target, sloping))
    return median(distance, varied if varied.any() else sloping)


def _along_rows(x: Array, raw: Array) -> Array:
    return x[:, None] if x.ndim < raw.ndim else x


def pull_on_width(loss: Any, raw: Array) -> Array:
    """Each row's `expected_curvature` for its log scale, or 1 if the loss has none.

    Dividing the weights by it gives each row the same say in a common width. The CRPS grows with
    the scale, so otherwise the widest rows would decide alone.
    """
    names = loss.inputs[0].components
    if names[1] != "log_scale" or not loss._has_hook("expected_curvature", "formula"):
        return 1.0
    pred = Components(np, names, raw, np.arange(len(names)))
    return pred._join(loss.expected_curvature(np, pred))[:, 1]
