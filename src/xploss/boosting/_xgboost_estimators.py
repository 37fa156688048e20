"""XGBoost's estimators, with a loss."""

from typing import Any, Self

import numpy as np
import xgboost
from sklearn.utils.validation import check_is_fitted

from xploss.boosting._estimator import (
    Classifier,
    Estimator,
    Regressor,
    Rows,
    either,
    validation_sets,
)
from xploss.boosting._xgboost import XGBoostObjective
from xploss.typing import Array


class _WithXGBoost(Estimator):
    _objective_class = XGBoostObjective
    _multi_output = True

    def fit(
        self,
        X: Array,
        y: Array,
        *,
        sample_weight: Array | None = None,
        offset: Array | None = None,
        eval_set: Any = None,
        sample_weight_eval_set: Any = None,
        eval_offset: Any = None,
        **kwargs: Any,
    ) -> Self:
        """Fits the start and the trees. Other arguments are those of XGBoost's `fit`.

        `offset`, such as log exposure, is added to the raw scores. `eval_offset` lists one for each
        validation set. `base_margin` and `base_margin_eval_set` are other names for them.
        """
        if kwargs.get("xgb_model") is not None:
            raise ValueError("xgb_model would replace the start. Give its raw scores as offset.")
        settings = self._as(self._plain).get_params()
        train = Rows(X, y, sample_weight, either(offset, kwargs, "base_margin"))
        offsets = either(eval_offset, kwargs, "base_margin_eval_set")
        held = validation_sets(eval_set, sample_weight_eval_set, offsets, train)
        objective, (train, *held) = self._prepare([train, *held], settings["base_score"])

        self._check_metrics(objective, extra := settings["eval_metric"] or [])
        metrics = [*(extra if isinstance(extra, list) else [extra]), objective.sklearn_metric]
        settings |= {
            "objective": objective.sklearn_objective,
            "eval_metric": metrics if extra else objective.sklearn_metric,
            "disable_default_eval_metric": True,
            "base_score": np.ravel(self.init_score_).tolist(),
        }
        if self.init_score_.size > 1 and train.y.ndim == 1:
            settings["num_class"] = self.init_score_.size

        def margin(rows: Rows) -> Array | None:
            return None if rows.offset is None else self._starts(rows)

        if held:
            kwargs |= {
                "eval_set": [(rows.x, rows.y) for rows in held],
                "sample_weight_eval_set": [rows.weight for rows in held],
                "base_margin_eval_set": list(map(margin, held)),
            }
        model = xgboost.XGBRegressor(**settings)
        model.fit(X, train.y, sample_weight=train.weight, base_margin=margin(train), **kwargs)
        return self._adopt(model, settings)

    def predict(
        self, X: Array, *, raw_score: bool = False, output_margin: bool = False, **kwargs: Any
    ) -> Array:
        """The prediction, or the raw scores. It takes `offset`, and XGBoost's arguments."""
        raw = self._raw(X, **kwargs)
        return raw if raw_score or output_margin else self._from_raw(raw)

    def get_xgb_params(self) -> dict[str, Any]:
        """Those that a fitted booster may be given anew, so neither its start nor its objective."""
        params = self._as(self._plain).get_xgb_params()
        return {k: x for k, x in params.items() if k not in ("objective", "base_score")}

    def _raw(self, X: Array, offset: Array | None = None, **kwargs: Any) -> Array:
        check_is_fitted(self, "init_score_")
        offset = either(offset, kwargs, "base_margin")
        raw = self._as(xgboost.XGBRegressor).predict(X, output_margin=True, **kwargs)
        return self._scores(raw, offset)


class XGBRegressor(_WithXGBoost, Regressor, xgboost.XGBRegressor):
    """`xgboost.XGBRegressor` that minimises `loss`, by default `MSELoss`, with its link."""

    _plain = xgboost.XGBRegressor


class XGBClassifier(_WithXGBoost, Classifier, xgboost.XGBClassifier):  # type: ignore[override]
    """`xgboost.XGBClassifier` that minimises `loss`, by default the cross-entropy."""

    _plain = xgboost.XGBClassifier
