"""LightGBM's estimators, with a loss."""

from typing import Any, Self

import lightgbm
import numpy as np
from sklearn.utils.validation import check_is_fitted

from xploss.boosting._estimator import (
    Classifier,
    Estimator,
    Regressor,
    Rows,
    either,
    validation_sets,
    weighed,
)
from xploss.boosting._lightgbm import LightGBMObjective
from xploss.typing import Array


class _WithLightGBM(Estimator):
    _objective_class = LightGBMObjective

    def fit(
        self,
        X: Array,
        y: Array,
        sample_weight: Array | None = None,
        *,
        offset: Array | None = None,
        eval_X: Any = None,
        eval_y: Any = None,
        eval_set: Any = None,
        eval_sample_weight: Any = None,
        eval_offset: Any = None,
        **kwargs: Any,
    ) -> Self:
        """Fits the start and the trees. Other arguments are those of LightGBM's `fit`.

        `offset`, such as log exposure, is added to the raw scores. `eval_offset` lists one for each
        validation set. `init_score` and `eval_init_score` are other names for them.
        """
        if kwargs.get("init_model") is not None:
            raise ValueError("init_model would replace the start. Give its raw scores as offset.")
        if eval_X is not None:
            several = isinstance(eval_X, tuple)
            eval_set = list(zip(eval_X, eval_y, strict=True)) if several else [(eval_X, eval_y)]
        settings = self._as(self._plain).get_params()
        train = Rows(X, y, sample_weight, either(offset, kwargs, "init_score"))
        offsets = either(eval_offset, kwargs, "eval_init_score")
        held = validation_sets(eval_set, eval_sample_weight, offsets, train)
        by_class = [settings["class_weight"], *(kwargs.pop("eval_class_weight", None) or ())]
        sets = list(map(weighed, [train, *held], by_class + [None] * len(held)))
        objective, (train, *held) = self._prepare(sets)

        extra = kwargs.pop("eval_metric", None) or []
        self._check_metrics(objective, extra, settings.get("metric"), settings.get("metrics"))
        settings = {"metric": "None", "feature_pre_filter": False, **settings} | {
            "objective": objective.sklearn_objective,
            "class_weight": None,
            "num_class": self.init_score_.size,
        }
        if held:
            kwargs |= {
                "eval_X": tuple(rows.x for rows in held),
                "eval_y": tuple(rows.y for rows in held),
                "eval_sample_weight": [rows.weight for rows in held],
                "eval_init_score": list(map(self._starts, held)),
            }
        metrics = [objective.sklearn_metric, *(extra if isinstance(extra, list) else [extra])]
        model = lightgbm.LGBMRegressor(**settings)
        model.fit(X, train.y, train.weight, self._starts(train), eval_metric=metrics, **kwargs)
        return self._adopt(model, settings)

    def predict(self, X: Array, raw_score: bool = False, **kwargs: Any) -> Array:
        """The prediction, or the raw scores. It takes `offset`, and LightGBM's arguments."""
        if kwargs.get("pred_leaf") or kwargs.get("pred_contrib"):
            result = self._as(lightgbm.LGBMRegressor).predict(X, **kwargs)
            if kwargs.get("pred_contrib") and not kwargs.get("start_iteration"):
                # Each score's last column is its expected value.
                for index, start in enumerate(self.init_score_.flat, 1):
                    part, place = (
                        (result[index - 1], 1) if type(result) is list else (result, index)
                    )
                    column = place * (self._n_features + 1) - 1  # type: ignore[attr-defined]
                    part[:, [column]] += np.full((part.shape[0], 1), start)
            return result
        raw = self._raw(X, **kwargs)
        return raw if raw_score else self._from_raw(raw)

    def _raw(self, X: Array, offset: Array | None = None, **kwargs: Any) -> Array:
        check_is_fitted(self)
        raw = self._scores(self._as(lightgbm.LGBMRegressor).predict(X, True, **kwargs), offset)
        # As in LightGBM's own models, the start belongs to the first round.
        return raw if kwargs.get("start_iteration", 0) > 0 else raw + self.init_score_


class LGBMRegressor(_WithLightGBM, Regressor, lightgbm.LGBMRegressor):  # type: ignore[misc]
    """`lightgbm.LGBMRegressor` that minimises `loss`, by default `MSELoss`, with its link."""

    _plain = lightgbm.LGBMRegressor


class LGBMClassifier(_WithLightGBM, Classifier, lightgbm.LGBMClassifier):  # type: ignore[misc]
    """`lightgbm.LGBMClassifier` that minimises `loss`, by default the cross-entropy."""

    _plain = lightgbm.LGBMClassifier
