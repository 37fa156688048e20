"""A loss in the forms that XGBoost calls, and the settings of XGBoost that bear on it."""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

from xploss._extras import require
from xploss._loss import Loss
from xploss.boosting._curvature import column_sums, ratio_or_one
from xploss.boosting._objective import Objective, running
from xploss.typing import Array

_TWO_DIGITS_LEFT = 1e-4
_LEAST_GAIN = 1e-5
"""For a typical sample. XGBoost makes no split that gains less than 1e-6."""
_OF_ITS_OWN_OBJECTIVES = (
    *("quantile_alpha", "expectile_alpha", "huber_slope", "tweedie_variance_power"),
    *("aft_loss_distribution", "aft_loss_distribution_scale"),
)
_checked: WeakSet[Any] = WeakSet()
"""The boosters whose settings have been read, which takes as long as a small round."""


class XGBoostObjective(Objective):
    """A loss in the forms that XGBoost calls. `xgboost(loss)` makes one."""

    def objective(self, raw: Array, data: Any) -> tuple[Array, Array]:
        """The gradient and the curvature, for `obj` of `xgboost.train`."""
        return self.sklearn_objective(data.get_label(), raw, _weight_of(data))

    def metric(self, raw: Array, data: Any) -> tuple[str, float]:
        """The loss's name and value, for `custom_metric` of `xgboost.train`."""
        return self._name, self.sklearn_metric(data.get_label(), raw, _weight_of(data))

    @property
    def sklearn_metric(self) -> Callable[..., float]:
        """The loss's value, for an estimator's `eval_metric`."""
        return _NamedMetric(self)

    def _multiclass_factor(self, classes: int) -> float:
        return 2.0

    def _unit(self, slope: Array, curvature: Array, mass: Array) -> Array:
        from xgboost import collective

        totals = np.array(
            np.broadcast_arrays(column_sums(np.abs(slope)), column_sums(curvature), mass)
        )
        if collective.is_distributed():
            totals = collective.allreduce(totals, collective.Op.SUM).reshape(totals.shape)
        pull, bend, mass = totals
        # Tiny targets need a smaller unit, or no split would gain enough.
        gain = ratio_or_one(pull, bend) ** 2
        return ratio_or_one(bend, mass) * np.minimum(gain / _LEAST_GAIN, 1.0)

    def _check_settings(self) -> None:
        if (call := running("xgboost", "Booster.update")) and call["self"] not in _checked:
            learner = json.loads(call["self"].save_config())["learner"]
            trees = learner["gradient_booster"].get("tree_train_param", {})
            self._check_params(trees | learner["objective"].get("reg_loss_param", {}))
            _checked.add(call["self"])

    def _check_params(self, params: Mapping[str, Any]) -> None:
        if float(params.get("scale_pos_weight") or 1) != 1:
            self._refuse("scale_pos_weight", "Give the rows sample weights instead")
        for name in _OF_ITS_OWN_OBJECTIVES:
            if params.get(name) is not None:
                self._refuse(name, "Set the loss's own parameter instead")
        self._check_unconstrained(params.get("monotone_constraints"))


@dataclass(frozen=True)
class _NamedMetric:
    """XGBoost logs a metric under its `__name__`, which a method cannot take from its loss."""

    objective: XGBoostObjective

    def __reduce__(self) -> tuple[Any, ...]:
        """As a method pickles, by public names."""
        return getattr, (self.objective, "sklearn_metric")

    @property
    def __name__(self) -> str:
        return self.objective._name

    def __call__(self, y: Array, raw: Array, sample_weight: Array | None = None) -> float:
        value = self.objective._value(y, raw, sample_weight)
        if call := running("xgboost", "Booster.eval_set"):
            if not call["output_margin"]:
                self.objective._check_scores_are_raw(_own_objective(call["self"])["name"])
            if 0 < abs(value) < _TWO_DIGITS_LEFT:
                warnings.warn(
                    f"{self.__name__} is below {_TWO_DIGITS_LEFT}, and XGBoost rounds a custom "
                    "metric to six decimals, so early stopping may miss its progress. "
                    "Use the metric of a multiple, such as 1e6 * loss.",
                    stacklevel=1,
                )
        return value


def _own_objective(booster: Any) -> dict[str, Any]:
    return json.loads(booster.save_config())["learner"]["objective"]


def _weight_of(matrix: Any) -> Array | None:
    weight = matrix.get_weight()
    return weight if weight.size else None


def xgboost(loss: Loss) -> XGBoostObjective:
    """Turns a loss into an objective and a metric for XGBoost.

    Raises:
        ValueError: If the loss cannot be boosted.

    Examples:
        >>> poisson = xploss.boosting.xgboost(xploss.PoissonNLLLoss())
        >>> poisson.inverse_link([0.0])
        array([1.])
    """
    require("xgboost", extra="xgboost")
    return XGBoostObjective(loss)
