"""A loss in the forms that LightGBM calls, and the settings of LightGBM that bear on it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from xploss._extras import require
from xploss._locking import cached_property
from xploss._loss import Loss
from xploss.boosting._curvature import column_sums, ratio_or_one
from xploss.boosting._objective import Objective, running
from xploss.losses import MSELoss
from xploss.typing import Array

_WEIGH_ROWS = "Give the rows sample weights instead"
_SET_ON_THE_LOSS = "Set the loss's own parameter instead"
_IGNORED = {
    "scale_pos_weight": (1, _WEIGH_ROWS),
    "is_unbalance": (False, _WEIGH_ROWS),
    "unbalance": (False, _WEIGH_ROWS),
    "unbalanced_sets": (False, _WEIGH_ROWS),
    "pos_bagging_fraction": (1, _WEIGH_ROWS),
    "neg_bagging_fraction": (1, _WEIGH_ROWS),
    "boost_from_average": (False, "Start from the objective's init_score instead"),
    "reg_sqrt": (False, "Transform the targets yourself"),
    "sigmoid": (1, "Leave it out"),
    "poisson_max_delta_step": (None, "Use max_delta_step instead"),
    "alpha": (None, _SET_ON_THE_LOSS),
    "fair_c": (None, _SET_ON_THE_LOSS),
    "tweedie_variance_power": (None, _SET_ON_THE_LOSS),
}
"""What only LightGBM's own objectives read: the value that asks for nothing, and what to do."""
_ALSO_READ_BY_METRICS = {
    "alpha": ("huber", "quantile"),
    "fair_c": ("fair",),
    "tweedie_variance_power": ("tweedie",),
}
_PENALTIES = (
    *("lambda_l1", "reg_alpha", "l1_regularization"),
    *("lambda_l2", "reg_lambda", "lambda", "l2_regularization"),
    *("min_gain_to_split", "min_split_gain"),
)
METRIC = ("metric", "metrics", "metric_types")
_MONOTONE = ("monotone_constraints", "mc", "monotone_constraint", "monotonic_cst")
_UNIT_ACROSS_MACHINES = 2.0**-40
"""So small that `min_sum_hessian_in_leaf` forbids no split, however large the targets are."""


class LightGBMObjective(Objective):
    """A loss in the forms that LightGBM calls. `lightgbm(loss)` makes one."""

    def objective(self, raw: Array, data: Any) -> tuple[Array, Array]:
        """The gradient and the curvature, for `params["objective"]` of `lightgbm.train`."""
        own = self._on_several_machines if spans_machines(data.params or {}) else self
        return own.sklearn_objective(data.get_label(), raw, data.get_weight())

    def metric(self, raw: Array, data: Any) -> tuple[str, float, bool]:
        """The loss's name and value, for `feval` of `lightgbm.train`."""
        return self.sklearn_metric(data.get_label(), raw, data.get_weight())

    def sklearn_metric(
        self, y: Array, raw: Array, sample_weight: Array | None = None
    ) -> tuple[str, float, bool]:
        """The loss's name and value, for `eval_metric` of an estimator's `fit`."""
        if call := running("lightgbm", "Booster.eval_train", "Booster.eval_valid", "Booster.eval"):
            self._check_scores_are_raw(call["self"].params.get("objective", "none"))
        return self._name, self._value(y, raw, sample_weight), False

    def _multiclass_factor(self, classes: int) -> float:
        return classes / (classes - 1)

    @cached_property
    def _on_several_machines(self) -> "LightGBMObjective":
        twin = LightGBMObjective(self.loss, distributed=True)
        vars(twin)["_kept"] = self._kept
        return twin

    def _unit(self, slope: Array, curvature: Array, mass: Array) -> Array:
        # LightGBM's workers have no way to share an average.
        return (
            _UNIT_ACROSS_MACHINES
            if self.distributed
            else ratio_or_one(column_sums(curvature), mass)
        )

    def _check_settings(self) -> None:
        if call := running("lightgbm", "Booster.update"):
            self._check_params(call["self"].params)
            if call["self"].valid_sets:
                self._check_validation(call["self"])

    def _check_params(self, params: Mapping[str, Any]) -> None:
        metrics = str([params.get(name) for name in METRIC])
        for name, (neutral, advice) in _IGNORED.items():
            used = any(metric in metrics for metric in _ALSO_READ_BY_METRICS.get(name, ()))
            if params.get(name) not in (None, neutral, "false") and not used:
                self._refuse(name, advice)
        for name in _MONOTONE:
            self._check_unconstrained(params.get(name))
        if not self._parabolas.counts_in_rows:
            return
        if spans_machines(params) and not self.distributed:
            raise ValueError(
                f"{self._name}: each machine would scale its gradients in its own way. Make the "
                "objective with xploss.boosting.lightgbm(loss, distributed=True)."
            )
        for name in _PENALTIES if self.distributed else ():
            if float(params.get(name) or 0):
                raise ValueError(
                    f"{self._name}: {name} would have no effect on several machines, which cannot "
                    "agree on this loss's scale. Use min_data_in_leaf or path_smooth instead."
                )

    def _check_validation(self, booster: Any) -> None:
        if np.any(booster.train_set.init_score) and any(
            data.init_score is None for data in booster.valid_sets
        ):
            raise ValueError(
                f"{self._name}: the training set has an init_score, but a validation set has none, "
                "so its metric would be wrong. Give it the same start, as init_score or "
                "eval_init_score."
            )
        if not (fit := running("lightgbm", "LGBMModel.fit")) or isinstance(self.loss, MSELoss):
            return
        stops_early = booster.params.get("early_stopping_round") or any(
            hasattr(callback, "stopping_rounds") for callback in fit["callbacks"] or ()
        )
        if stops_early and not any(map(fit["self"].get_params().get, METRIC)):
            raise ValueError(
                f"{self._name}: the estimator would stop early on its default metric, which is "
                'another loss. Give it metric="None", and give fit eval_metric=sklearn_metric.'
            )


def spans_machines(params: Mapping[str, Any]) -> bool:
    """Whether these settings are for training on several machines."""
    listed = any(map(params.get, ("machines", "workers", "nodes")))
    return listed or int(params.get("num_machines") or params.get("num_machine") or 1) > 1


def lightgbm(loss: Loss, *, distributed: bool = False) -> LightGBMObjective:
    """Turns a loss into an objective and a metric for LightGBM.

    Args:
        loss: The loss.
        distributed: Whether several machines train together. `sklearn_objective` needs to be told.

    Raises:
        ValueError: If the loss cannot be boosted.

    Examples:
        >>> huber = xploss.boosting.lightgbm(xploss.HuberLoss(delta=1.0))
        >>> huber.init_score([1.0, 2.0, 90.0])
        2.0
    """
    require("lightgbm", extra="lightgbm")
    return LightGBMObjective(loss, distributed)
