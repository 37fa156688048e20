"""LightGBM's estimators, with a loss."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import lightgbm
import numpy as np
from sklearn.utils.validation import check_is_fitted

from xploss.boosting._estimator import PATIENCE, WITHOUT_TREES, Classifier, Estimator, Regressor
from xploss.boosting._lightgbm import METRIC, LightGBMObjective, spans_machines
from xploss.boosting._rows import Rows, either, validation_sets, weighed
from xploss.typing import Array

_OBJECTIVE = ("objective_type", "app", "application")
_BOOSTING = ("boosting_type", "boosting", "boost")
_STOPPING = ("early_stopping_round", "early_stopping_rounds", "early_stopping", "n_iter_no_change")
_NO_METRIC = ("None", "na", "null", "custom")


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
        is_training_set = [rows.x is X and rows.y is y for rows in held]
        from_average = settings.pop("boost_from_average", True) not in (False, "false")
        objective, (train, *held) = self._prepare(
            sets, settings, None if from_average else np.zeros
        )

        holds_out = bool(held) and not is_training_set
        metrics = self._metrics(objective, settings, kwargs.pop("eval_metric", None))
        settings = {"feature_pre_filter": False, **settings} | {
            "objective": None
            if self._is_built_in
            else lambda y, raw, w: objective._step(y, raw, w),
            "class_weight": None,
            "num_class": self.init_score_.size,
        }
        callbacks = list(kwargs.pop("callbacks", None) or ())
        stops = any(map(settings.get, _STOPPING)) or any(
            hasattr(x, "stopping_rounds") for x in callbacks
        )
        if holds_out and not stops and "dart" not in map(settings.get, _BOOSTING):
            callbacks.append(lightgbm.early_stopping(PATIENCE, verbose=False))
        if held:
            # LightGBM knows the training set by its identity, and does not stop early on it.
            pairs = zip(held, is_training_set or [False], strict=True)
            kwargs |= {
                "eval_X": tuple(rows.x for rows in held),
                "eval_y": tuple(train.y if same else rows.y for rows, same in pairs),
                "eval_sample_weight": [rows.weight for rows in held],
                "eval_init_score": list(map(self._starts, held)),
            }
        model = lightgbm.LGBMRegressor(**settings)
        kwargs |= {"eval_metric": metrics, "callbacks": callbacks}
        model.fit(train.x, train.y, train.weight, self._starts(train), **kwargs)
        if holds_out:
            raw = self._scores(model.booster_.predict(held[0].x, raw_score=True), None)
            if (shift := self._calibration(objective, held[0], raw + self.init_score_)) is None:
                model.set_params(**WITHOUT_TREES)
                model.fit(train.x, train.y, train.weight, self._starts(train), **kwargs)
            else:
                self.init_score_ += shift
        _add_to_first_round(model.booster_, self.init_score_)
        return self._adopt(model, {*settings, "boost_from_average"})

    def predict(
        self, X: Array, raw_score: bool = False, *, offset: Array | None = None, **kwargs: Any
    ) -> Array:
        """The prediction, or the raw scores. It takes `offset`, and LightGBM's arguments."""
        if not (kwargs.get("pred_leaf") or kwargs.get("pred_contrib")):
            raw = self._raw(X, offset, **kwargs)
            return raw if raw_score else self._from_raw(raw)
        result = self._as(lightgbm.LGBMRegressor).predict(X, **kwargs)
        if offset is not None and not kwargs.get("pred_leaf"):
            # Each score's last column is its expected value. For sparse data each has a matrix.
            parts, width = result if type(result) is list else [result], self.n_features_ + 1  # type: ignore[attr-defined]
            count = parts[0].shape[0]
            offsets = np.asarray(self._offset(offset, count)).reshape(count, -1)
            for part, own in zip(parts, np.split(offsets, len(parts), axis=1), strict=True):
                part[:, width - 1 :: width] += own
        return result

    def _raw(self, X: Array, offset: Array | None = None, **kwargs: Any) -> Array:
        check_is_fitted(self)
        return self._scores(self._as(lightgbm.LGBMRegressor).predict(X, True, **kwargs), offset)

    def _objective_for(self, settings: Mapping[str, Any]) -> LightGBMObjective:
        if any(map(settings.get, _OBJECTIVE)):
            raise ValueError(f"{type(self).__name__} minimises its loss, and takes no objective.")
        if {"rf", "random_forest"} & {*map(settings.get, _BOOSTING)}:
            raise ValueError("LightGBM's random forest works with its own objectives only.")
        objective = LightGBMObjective(self.loss_, spans_machines(settings))
        objective._check_params(settings)
        return objective

    def _metrics(
        self, objective: LightGBMObjective, settings: dict[str, Any], extra: Any
    ) -> list[Any]:
        """Those for `fit`. As in the parent, `metric` replaces the default, which is the loss."""
        chosen = [x for name in METRIC if (x := settings.pop(name, None)) is not None]
        chosen = [
            x for each in chosen for x in (each.split(",") if isinstance(each, str) else each)
        ]
        named = [x for x in chosen if x not in _NO_METRIC]
        extra = extra if isinstance(extra, list) else [extra] * (extra is not None)
        self._check_metrics(objective, [*named, *extra])
        settings["metric"] = named or "None"

        def loss(y: Array, raw: Array, weight: Array) -> tuple[str, float, bool]:
            return objective._name, objective._value(y, raw, weight), False

        def on_predictions(metric: Callable[..., Any]) -> Callable[..., Any]:
            count = len(inspect.signature(metric).parameters)
            return lambda y, raw, weight, group: metric(
                *[*self._for_metric(objective, metric, y, raw), weight, group][:count]
            )

        default = [] if named or (chosen and extra) else [loss]
        return default + [on_predictions(x) if callable(x) else x for x in extra]

    def _migrate_from_0_2_0(self) -> None:
        super()._migrate_from_0_2_0()
        if (booster := vars(self)["_Booster"]) is not None:
            _add_to_first_round(booster, self.init_score_)


def _add_to_first_round(booster: lightgbm.Booster, start: Array) -> None:
    """Adds a start to each output's first tree, where LightGBM keeps that of its own objectives."""
    head, *trees = booster.model_to_string(num_iteration=-1).split("\nTree=")
    for index, number in enumerate(np.ravel(start).tolist()[: len(trees)]):

        def moved(line: re.Match[str], number: float = number) -> str:
            return line[1] + " ".join(repr(float(x) + number) for x in line[2].split())

        trees[index] = re.sub(
            r"(?m)^((?:leaf_value|internal_value|leaf_const)=)(.*)", moved, trees[index]
        )
    # The trees' lengths in characters have changed, and LightGBM can do without them.
    booster.model_from_string("\nTree=".join([re.sub(r"tree_sizes=.*\n", "", head), *trees]))


class LGBMRegressor(_WithLightGBM, Regressor, lightgbm.LGBMRegressor):  # type: ignore[misc]
    """`lightgbm.LGBMRegressor` that minimises `loss`, by default `MSELoss`, with its link."""

    _plain = lightgbm.LGBMRegressor


class LGBMClassifier(_WithLightGBM, Classifier, lightgbm.LGBMClassifier):  # type: ignore[misc]
    """`lightgbm.LGBMClassifier` that minimises `loss`, by default the cross-entropy."""

    _plain = lightgbm.LGBMClassifier
