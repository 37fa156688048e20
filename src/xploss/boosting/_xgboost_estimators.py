"""XGBoost's estimators, with a loss."""

import json
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, Self

import numpy as np
import xgboost
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from xploss._loss import Loss, Multiclass
from xploss._loss.tools import as_json, from_json, raw_scores_for
from xploss.boosting._curvature import is_all
from xploss.boosting._estimator import PATIENCE, WITHOUT_TREES, Classifier, Estimator, Regressor
from xploss.boosting._rows import Rows, either, validation_sets
from xploss.boosting._xgboost import XGBoostObjective
from xploss.losses import CoxLoss
from xploss.typing import Array


class _LossAsMetric(xgboost.callback.TrainingCallback):
    """The loss as a metric. XGBoost rounds one to six decimals, so this logs it again in full."""

    def __init__(self, objective: XGBoostObjective) -> None:
        self._objective, self.__name__ = objective, objective._name
        self._values: list[float] = []

    def __call__(self, y: Array, raw: Array, sample_weight: Array | None = None) -> float:
        self._values.append(self._objective._value(y, raw, sample_weight))
        return self._values[-1]

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if not xgboost.collective.is_distributed():  # there the log has the workers' average
            for log, value in zip(evals_log.values(), self._values, strict=True):
                log[self.__name__][-1] = value
        self._values.clear()
        return False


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
        start = None if settings["base_score"] is None else self._raw_base_score
        objective, (train, *chosen) = self._prepare([train, *held], settings, start)
        holds_out, held = len(chosen) > len(held), chosen

        # As in the parent, `eval_metric` replaces the default, which is the loss.
        metrics, callbacks = settings["eval_metric"] or [], list(settings["callbacks"] or ())
        metrics = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
        self._check_metrics(objective, metrics)
        metrics = [self._on_predictions(objective, x) if callable(x) else x for x in metrics]
        if not metrics:
            callbacks.insert(0, metric := _LossAsMetric(objective))
            metrics = [metric]
        if holds_out and not any(isinstance(x, xgboost.callback.EarlyStopping) for x in callbacks):
            rounds, settings["early_stopping_rounds"] = settings["early_stopping_rounds"], None
            is_linear = settings["booster"] == "gblinear"
            callbacks.append(
                xgboost.callback.EarlyStopping(rounds=rounds or PATIENCE, save_best=not is_linear)
            )
            kwargs.setdefault("verbose", False)
        settings |= {
            "objective": "reg:squarederror" if self._is_built_in else objective._step,
            "eval_metric": metrics if metrics[1:] else metrics[0],
            "callbacks": callbacks,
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
        kwargs |= {"sample_weight": train.weight, "base_margin": margin(train)}
        model = xgboost.XGBRegressor(**settings).fit(train.x, train.y, **kwargs)
        if holds_out:
            raw = self._scores(model.predict(held[0].x, output_margin=True), None)
            if (shift := self._calibration(objective, held[0], raw)) is None:
                alone = settings | WITHOUT_TREES | {"callbacks": None}
                model = xgboost.XGBRegressor(**alone).fit(train.x, train.y, **kwargs)
            else:
                self.init_score_ += shift
                model.get_booster().set_param("base_score", str(self.init_score_.ravel().tolist()))
        return self._adopt(model, settings)

    def predict(
        self,
        X: Array,
        *,
        raw_score: bool = False,
        output_margin: bool = False,
        offset: Array | None = None,
        **kwargs: Any,
    ) -> Array:
        """The prediction, or the raw scores. It takes `offset`, and XGBoost's arguments."""
        raw = self._raw(X, offset, **kwargs)
        return raw if raw_score or output_margin else self._from_raw(raw)

    def save_model(self, fname: Any) -> None:
        """Writes XGBoost's own file, with the loss and the labels among its attributes."""
        check_is_fitted(self, "init_score_")
        state = {"loss": as_json(self.loss_, attrgetter("__name__")), "offset": self.has_offset_}
        state["shape"] = self.init_score_.shape
        state["labels"] = self._labels.tolist() if is_classifier(self) else None
        self._Booster.set_attr(xploss=json.dumps(state))
        self._plain.save_model(self, fname)

    def load_model(self, fname: Any) -> None:
        """Reads such a file. A loss of your own must be given to the constructor first."""
        twin = self._as(self._plain)
        vars(twin).pop("_Booster", None)
        twin.load_model(fname)
        if twin.objective != "reg:squarederror":
            raise ValueError(f"That model has XGBoost's own objective {twin.objective!r}.")
        start = np.array(twin.base_score, np.float64)
        if text := twin.get_booster().attr("xploss"):
            state, given = json.loads(text), [self.loss] if isinstance(self.loss, Loss) else []
            own = {type(x).__name__: type(x) for loss in given for x in loss._summed_losses}
            loss = from_json(state["loss"], own.get, "Give the estimator such a loss as loss=")
        elif isinstance(loss := self.loss, Loss) and not is_classifier(self):
            state = {
                "offset": False,
                "shape": start.shape if start.size > 1 else (),
                "labels": None,
            }
        else:
            raise ValueError(
                "That file does not name its loss and labels. Give a regressor its loss=."
            )
        self._Booster, self.loss, self.loss_ = twin.get_booster(), loss, loss
        self.init_score_, self.has_offset_ = start.reshape(state["shape"]), state["offset"]
        for name in ("booster", "feature_types", "enable_categorical"):
            setattr(self, name, getattr(twin, name))
        if state["labels"] is not None:
            self._labels = np.array(state["labels"])

    def get_xgb_params(self) -> dict[str, Any]:
        """Those that a fitted booster may be given anew, so neither its start nor its objective."""
        params = self._as(self._plain).get_xgb_params()
        return {k: x for k, x in params.items() if k not in ("objective", "base_score")}

    def _objective_for(self, settings: Mapping[str, Any]) -> XGBoostObjective:
        objective = XGBoostObjective(self.loss_)
        objective._check_params(settings)
        return objective

    def _raw_base_score(self, shape: tuple[int, ...]) -> Array:
        """As in XGBoost, it is a prediction or a hazard ratio, but for several classes raw."""
        given = np.asarray(self.base_score, np.float64)  # type: ignore[attr-defined]
        if given.size != np.prod(shape) and (given.size != 1 or self._is_distribution):
            raise ValueError(
                f"base_score is {given.tolist()}, but each row has {np.prod(shape)} scores."
            )
        given = np.broadcast_to(np.squeeze(given), shape)
        if is_all(self.loss_, Multiclass) or self.loss_.inputs[1].ordered:
            return given
        if is_all(self.loss_, CoxLoss):
            return np.log(given)
        return raw_scores_for(self._linked, given[None], "base_score is")[0]

    def _on_predictions(self, objective: XGBoostObjective, metric: Any) -> Callable[..., float]:
        def call(y: Array, raw: Array, **weight: Array) -> float:
            return metric(*self._for_metric(objective, metric, y, raw), **weight)

        call.__name__ = metric.__name__
        return call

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
