"""Losses as objectives and metrics for LightGBM and XGBoost."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xploss._backends.host import as_numpy
from xploss._extras import require
from xploss._loss.loss import Loss
from xploss._loss.shapes import Multiclass
from xploss.losses._best_constant import best_constant
from xploss.losses._curvature import slope_and_curvature, why_unboostable
from xploss.typing import Array

__all__ = ["LightGBMObjective", "XGBoostObjective", "lightgbm", "xgboost"]


@dataclass(frozen=True)
class _Objective:
    """What the two boosters share."""

    loss: Loss

    def __post_init__(self) -> None:
        if not isinstance(self.loss, Loss):
            raise TypeError(f"Boosting needs a loss such as xploss.MSELoss(), not {self.loss!r}.")
        if reason := why_unboostable(self.loss):
            raise ValueError(f"{self._name} cannot be boosted: {reason}.")

    def sklearn_objective(
        self, y: Array, raw: Array, sample_weight: Array | None = None
    ) -> tuple[Array, Array]:
        """The gradient and the curvature, for an estimator's `objective`."""
        raw, y, weight = self._operands(y, raw, sample_weight)
        slope, curvature = slope_and_curvature(self._summed, raw, y, weight)
        if isinstance(self.loss, Multiclass):
            curvature *= self._multiclass_factor(raw.shape[1])
        return slope, curvature

    def init_score(self, y: Array, sample_weight: Array | None = None) -> Array:
        """The best constant raw score: a float, or a vector with one for each class or output."""
        y, weight = self._labels(y, sample_weight)
        scores = best_constant(self._summed, y, np.ones(len(y)) if weight is None else weight)
        return scores if scores.ndim else float(scores)

    def inverse_link(self, raw: Array) -> Array:
        """Probabilities or means from raw scores, or the scores if the loss has no link."""
        raw = self._floats(raw, "raw")
        return self.loss.inverse_link(np, raw) if hasattr(self.loss, "inverse_link") else raw

    def _multiclass_factor(self, classes: int) -> float:
        """The margin of safety that the booster puts on the diagonal of the softmax's Hessian."""
        raise NotImplementedError

    @property
    def _name(self) -> str:
        return type(self.loss).__name__

    @cached_property
    def _summed(self) -> Loss:
        columns = {"axis": -1} if isinstance(self.loss, Multiclass) else {}
        return self.loss.replace(reduction="sum", **columns)

    def _value(self, y: Array, raw: Array, sample_weight: Array | None) -> float:
        raw, y, weight = self._operands(y, raw, sample_weight)
        reduction = "mean" if self.loss.reduction == "none" else self.loss.reduction
        return float(self._summed.replace(reduction=reduction)(raw, y, sample_weight=weight))

    def _operands(self, y: Array, raw: Array, weight: Array | None) -> tuple[Array, Array, Array]:
        raw = self._floats(raw, "raw")
        if isinstance(self.loss, Multiclass) and raw.ndim == 1:
            raise ValueError(
                f"{self._name} needs a score for each class, but the booster has one for each row. "
                "Set num_class, or for two classes use a binary loss such as BCEWithLogitsLoss."
            )
        if np.size(y) == raw.size:  # XGBoost flattens a target with several columns
            y = np.reshape(y, raw.shape)
        return raw, *self._labels(y, weight)

    def _labels(self, y: Array, weight: Array | None) -> tuple[Array, Array]:
        y = self._floats(y, "y")
        weight = None if weight is None else self._floats(weight, "sample_weight")
        if weight is not None and weight.shape != y.shape[:1]:
            raise ValueError(
                f"{self._name}: y has shape {y.shape} but sample_weight has shape {weight.shape}. "
                "Give one weight for each row."
            )
        if y.ndim == 2 and y.shape[1] == 1 and isinstance(self.loss, Multiclass):
            y = y[:, 0]
        if not isinstance(self.loss, Multiclass) or y.ndim > 1:
            return y, weight
        # Boosters keep class labels as floats.
        if (odd := y[~np.isfinite(y) | (y != np.round(y))]).size:
            raise ValueError(f"{self._name}: y holds {odd[0]}, but class labels must be integers.")
        if self.loss.ignore_index is not None:
            weight = np.where(y == self.loss.ignore_index, 0.0, 1.0 if weight is None else weight)
        return y.astype(np.int64), weight

    def _floats(self, x: Array, name: str) -> Array:
        return np.asarray(as_numpy(x, f"{self._name}: {name}"), dtype=np.float64)


class LightGBMObjective(_Objective):
    """A loss in the forms that LightGBM calls. `lightgbm(loss)` makes one."""

    def objective(self, raw: Array, data: Any) -> tuple[Array, Array]:
        """The gradient and the curvature, for `params["objective"]` of `lightgbm.train`."""
        return self.sklearn_objective(data.get_label(), raw, data.get_weight())

    def metric(self, raw: Array, data: Any) -> tuple[str, float, bool]:
        """The loss's name and value, for `feval` of `lightgbm.train`."""
        return self.sklearn_metric(data.get_label(), raw, data.get_weight())

    def sklearn_metric(
        self, y: Array, raw: Array, sample_weight: Array | None = None
    ) -> tuple[str, float, bool]:
        """The loss's name and value, for `eval_metric` of an estimator's `fit`."""
        return self._name, self._value(y, raw, sample_weight), False

    def _multiclass_factor(self, classes: int) -> float:
        return classes / (classes - 1)


class XGBoostObjective(_Objective):
    """A loss in the forms that XGBoost calls. `xgboost(loss)` makes one."""

    def objective(self, raw: Array, data: Any) -> tuple[Array, Array]:
        """The gradient and the curvature, for `obj` of `xgboost.train`."""
        return self.sklearn_objective(data.get_label(), raw, _weight_of(data))

    def metric(self, raw: Array, data: Any) -> tuple[str, float]:
        """The loss's name and value, for `custom_metric` of `xgboost.train`."""
        return self._name, self._value(data.get_label(), raw, _weight_of(data))

    @property
    def sklearn_metric(self) -> Callable[..., float]:
        """The loss's value, for an estimator's `eval_metric`."""
        return _NamedMetric(self)

    def _multiclass_factor(self, classes: int) -> float:
        return 2.0


@dataclass(frozen=True)
class _NamedMetric:
    """XGBoost logs a metric under its `__name__`, which a method cannot take from its loss."""

    objective: XGBoostObjective

    @property
    def __name__(self) -> str:
        return self.objective._name

    def __call__(self, y: Array, raw: Array, sample_weight: Array | None = None) -> float:
        return self.objective._value(y, raw, sample_weight)


def _weight_of(matrix: Any) -> Array | None:
    weight = matrix.get_weight()
    return weight if weight.size else None


def lightgbm(loss: Loss) -> LightGBMObjective:
    """Turns a pointwise or multiclass loss into an objective and a metric for LightGBM.

    Raises:
        ValueError: If the loss cannot be boosted.

    Examples:
        >>> huber = xploss.boosting.lightgbm(xploss.HuberLoss(delta=1.0))
        >>> huber.init_score([1.0, 2.0, 90.0])
        2.0
    """
    require("lightgbm", extra="lightgbm")
    return LightGBMObjective(loss)


def xgboost(loss: Loss) -> XGBoostObjective:
    """Turns a pointwise or multiclass loss into an objective and a metric for XGBoost.

    Raises:
        ValueError: If the loss cannot be boosted.

    Examples:
        >>> poisson = xploss.boosting.xgboost(xploss.PoissonNLLLoss())
        >>> poisson.inverse_link([0.0])
        array([1.])
    """
    require("xgboost", extra="xgboost")
    return XGBoostObjective(loss)
