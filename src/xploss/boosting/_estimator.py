"""What the estimators add to either booster's own: the start, the link, labels and offsets."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.preprocessing import LabelEncoder
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from xploss._loss import Loss, Rowwise
from xploss._loss.tools import columns_for
from xploss.boosting._best_constant import NoBestConstantError, best_constant, shape_of_scores
from xploss.boosting._curvature import classifies, is_all
from xploss.boosting._objective import Objective
from xploss.losses import BCEWithLogitsLoss, CrossEntropyLoss, ExpectileLoss, MSELoss, QuantileLoss
from xploss.typing import Array

_OF_THE_LOSS = "loss__"
_OF_RANKS = {"auc", "aucpr", "average_precision"}
"""The boosters' metrics that raw scores serve as well as probabilities do."""


class Rows(NamedTuple):
    """A training or validation set."""

    x: Array
    y: Array
    weight: Array | None
    offset: Array | None


class Estimator:
    """Comes before a booster's estimator among the bases. A plain regressor does the work."""

    loss: Loss | None
    loss_: Loss
    """The loss that was fitted."""
    init_score_: Array
    """The raw score from which boosting started."""

    _plain: ClassVar[Any]
    """The booster's class of the same name."""
    _objective_class: ClassVar[type[Objective]]
    _multi_output: ClassVar[bool] = False

    def __init__(self, *, loss: Loss | None = None, **kwargs: Any) -> None:
        self.loss = loss
        super().__init__(**kwargs)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The booster's parameters, `loss`, and with `deep` its settings as `loss__<name>`."""
        settings = self.loss.__getstate__() if deep and isinstance(self.loss, Loss) else {}
        nested = {_OF_THE_LOSS + name: value for name, value in settings.items()}
        return {**self._as(self._plain).get_params(deep), "loss": self.loss, **nested}

    def set_params(self, **params: Any) -> Self:
        """A `loss__<name>` replaces the loss by a copy with that setting."""
        self.loss = params.pop("loss", self.loss)
        nested = [name for name in params if name.startswith(_OF_THE_LOSS)]
        if changes := {name.removeprefix(_OF_THE_LOSS): params.pop(name) for name in nested}:
            if self.loss is None:
                raise ValueError(f"{nested[0]} needs a loss. Give the estimator one as loss=.")
            self.loss = self.loss.replace(**changes)
        self._plain.set_params(self, **params)
        return self

    def _as(self, cls: Any) -> Any:
        """This estimator's state, in one of the booster's own classes."""
        twin = object.__new__(cls)
        vars(twin).update(vars(self))
        return twin

    def _prepare(self, sets: Sequence[Rows], start: Array = None) -> tuple[Any, list[Rows]]:
        """Fits the start to the first set. Gives the objective, and the sets as it takes them."""
        if self.objective not in (None, self._plain().objective):  # type: ignore[attr-defined]
            raise ValueError(f"{type(self).__name__} minimises its loss, and takes no objective.")
        if sets[0].y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        self.loss_ = self._choose_loss(sets[0].y)
        objective = self._objective_class(self.loss_)
        sets = [rows._replace(y=self._label(objective, rows.y)) for rows in sets]
        targets, weight = objective._labels(sets[0].y, sets[0].weight)
        if not len(targets[0]):
            raise ValueError(f"{type(self).__name__} needs at least one sample.")
        weight = np.ones(len(targets[0])) if weight is None else weight
        self.init_score_ = np.zeros(shape_of_scores(self.loss_, targets[0], np.ones(len(weight))))
        sets = [rows._replace(offset=self._offset(rows.offset, len(rows.y))) for rows in sets]
        if start is None:
            with contextlib.suppress(NoBestConstantError):
                start = best_constant(objective._summed, targets, weight, sets[0].offset)
        if start is not None and np.size(start) in (1, self.init_score_.size):
            self.init_score_ += np.squeeze(start)
        return objective, sets

    def _choose_loss(self, y: Array) -> Loss:
        return MSELoss() if self.loss is None else self.loss

    def _label(self, objective: Objective, y: Array) -> Array:
        if objective._has_side_data:
            return objective.label(
                *columns_for(self.loss_, y if hasattr(y, "shape") else np.array(y))
            )
        y = np.asarray(y)
        if np.iscomplexobj(y):
            raise ValueError("Complex data not supported.")
        return self._column_or_table(y).astype(np.float64)

    def _column_or_table(self, y: Array) -> Array:
        if self._multi_output and y.ndim == 2:
            return y[:, 0] if y.shape[1] == 1 else y
        return column_or_1d(y, warn=True)

    def _offset(self, offset: Array | None, count: int) -> Array | None:
        """With the shape of the raw scores. A distribution's goes to its first parameter."""
        if offset is None:
            return None
        offset, shape = np.asarray(offset, np.float64), (count, *self.init_score_.shape)
        if offset.shape not in (shape, (count,), (count, 1)) or not np.isfinite(offset).all():
            raise ValueError(
                f"The offset must be finite, with a number for each row or the raw scores' shape "
                f"{shape}. It has shape {offset.shape}."
            )
        if offset.size == np.prod(shape):
            return offset.reshape(shape)
        moves = np.arange(shape[1]) == 0 if self.loss_.inputs[0].components else np.ones(shape[1])
        return offset.reshape(-1, 1) * moves

    def _starts(self, rows: Rows) -> Array:
        """The raw scores before the first round."""
        start = np.full((len(rows.y), *self.init_score_.shape), self.init_score_)
        start = start if rows.offset is None else start + rows.offset
        return start.ravel() if self.init_score_.size == 1 else start

    def _check_metrics(self, objective: Objective, *given: Any) -> None:
        """Any metric but the loss's own would take the raw scores for predictions."""
        metrics = [x for each in given for x in (each if isinstance(each, list) else [each])]
        others = [x for x in metrics if x not in (None, "None", *_OF_RANKS)]
        plain = not (objective._has_link or objective._has_side_data or classifies(self.loss_))
        if others and not (plain and self.init_score_.size == 1):
            raise ValueError(
                f"{objective._name}: the metric {others[0]!r} would be given raw scores. Leave it "
                "out: the loss itself is the metric."
            )

    def _adopt(self, fitted: Any, settings: Mapping[str, Any]) -> Self:
        """Takes over what the booster's estimator has learnt, and none of its settings."""
        skipped = {*settings, "kwargs", "_other_params", "_objective", "_classes", "_n_classes"}
        vars(self).update({k: x for k, x in vars(fitted).items() if k not in skipped})
        return self

    def _scores(self, raw: Array, offset: Array | None) -> Array:
        raw = raw.reshape(len(raw), *self.init_score_.shape).astype(np.float64)
        return raw if offset is None else raw + self._offset(offset, len(raw))

    def _raw(self, X: Array, **kwargs: Any) -> Array:
        """The raw scores, with the start and any offset."""
        raise NotImplementedError

    def _from_raw(self, raw: Array) -> Array:
        """What `predict` returns for these raw scores."""
        raise NotImplementedError


class Regressor(Estimator):
    """Predicts in the target's units."""

    def score(self, X: Array, y: Array, sample_weight: Array | None = None) -> float:
        """R², or the negated loss if the prediction is not one number for each target."""
        check_is_fitted(self)
        objective = self._objective_class(self.loss_)
        label = self._label(objective, y)
        if objective._has_side_data or label.shape[1:] != self.init_score_.shape:
            return -objective._value(label, self._raw(X), sample_weight)
        return float(self._plain.score(self, X, y, sample_weight))

    def _from_raw(self, raw: Array) -> Array:
        loss = self.loss_._summed_losses[0]
        if isinstance(loss, QuantileLoss | ExpectileLoss) and np.ndim(loss._parameters[0]):
            # Sorting never worsens the columns' total loss.
            return np.sort(raw, axis=1)[:, np.argsort(np.argsort(loss._parameters[0]))]
        return self._objective_class(self.loss_).inverse_link(raw)


def _gives_probabilities(estimator: Estimator) -> bool:
    terms = (
        estimator.loss._summed_losses if isinstance(estimator.loss, Loss) else [CrossEntropyLoss()]
    )
    return len(terms) == 1 and hasattr(terms[0], "inverse_link")


class Classifier(Estimator):
    """Predicts labels of any kind, and their probabilities."""

    _encoder: Any

    @property
    def classes_(self) -> Array:
        """The labels, in the order of the columns of `predict_proba`."""
        check_is_fitted(self)
        return self._encoder.classes_

    @property
    def n_classes_(self) -> int:
        """How many labels there are."""
        return len(self.classes_)

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Array, *, raw_score: bool = False, **kwargs: Any) -> Array:
        """The probability of each class. It takes what `predict` does."""
        if raw_score or any(map(kwargs.get, ("output_margin", "pred_leaf", "pred_contrib"))):
            return self.predict(X, raw_score=raw_score, **kwargs)  # type: ignore[attr-defined]
        return self._probabilities(self._raw(X, **kwargs))

    def decision_function(self, X: Array, **kwargs: Any) -> Array:
        """The raw scores. For two classes, the one score that favours the second."""
        raw = self._raw(X, **kwargs)
        if raw.ndim == 1 or not is_all(self.loss_, Rowwise):
            return raw
        if self.loss_.inputs[1].ordered:  # its scores are not one for each class
            raw = np.log(self._probabilities(raw))
        return raw[:, 1] - raw[:, 0] if raw.shape[1] == 2 else raw

    def _choose_loss(self, y: Array) -> Loss:
        y = self._column_or_table(np.asarray(y))
        check_classification_targets(y)
        self._encoder = LabelEncoder().fit(y if y.ndim == 1 else [0, 1])
        count, name = len(self._encoder.classes_), type(self.loss).__name__
        if self.loss is None:
            return CrossEntropyLoss() if count > 2 else BCEWithLogitsLoss()
        if not isinstance(self.loss, Loss):
            return self.loss  # which the objective refuses
        if len(self.loss.inputs) > 2 or not classifies(self.loss):
            raise ValueError(f"{name} is not a loss of class labels. Use the regressor.")
        if count > 2 and not is_all(self.loss, Rowwise):
            raise ValueError(
                f"{name} is for two classes, but y has {count}. Use a multiclass loss."
            )
        if self.loss.inputs[1].ordered and y.dtype.kind not in "biuf":
            raise ValueError(f"{name} needs the classes' order. Give numbers as labels.")
        if self.loss._summed_losses[0].ignore_index in range(count):
            raise ValueError(
                f"{name}: leave the rows out, or weigh them 0, instead of ignore_index."
            )
        return self.loss

    def _label(self, objective: Objective, y: Array) -> Array:
        y = np.asarray(y)
        if y.ndim == 2 and y.shape[1] > 1:  # a row may have several labels
            return y.astype(np.float64)
        return self._encoder.transform(y.ravel()).astype(np.float64)

    def _probabilities(self, raw: Array) -> Array:
        p = self._objective_class(self.loss_).inverse_link(raw)
        return np.stack([1 - p, p], axis=1) if p.ndim == 1 else p

    def _from_raw(self, raw: Array) -> Array:
        if is_all(self.loss_, Rowwise):
            best = (self._probabilities(raw) if _gives_probabilities(self) else raw).argmax(axis=1)
        elif _gives_probabilities(self):
            best = self._objective_class(self.loss_).inverse_link(raw) > 0.5
        else:
            each = self.loss_.replace(reduction="none")
            best = each(raw, np.ones_like(raw)) < each(raw, np.zeros_like(raw))
        return self.classes_[best.astype(np.intp)]


def weighed(rows: Rows, class_weight: Any) -> Rows:
    """With the classes' weights in those of the rows, so that the start is fitted to them too."""
    if class_weight is None:
        return rows
    weight = compute_sample_weight(class_weight, rows.y)
    return rows._replace(weight=weight if rows.weight is None else weight * np.asarray(rows.weight))


def validation_sets(pairs: Any, weights: Any, offsets: Any, train: Rows) -> list[Rows]:
    """From a `fit`'s lists of pairs, of weights and of offsets."""
    lone = isinstance(pairs, tuple) and not isinstance(pairs[0], tuple)
    pairs = [pairs] if lone else list(pairs or ())
    if pairs and train.offset is not None and offsets is None:
        raise ValueError(
            "The training set has an offset, so each validation set needs eval_offset."
        )
    extras = ([None] * len(pairs) if x is None else x for x in (weights, offsets))
    return [Rows(*pair, *rest) for pair, *rest in zip(pairs, *extras, strict=True)]


def either(ours: Array | None, kwargs: dict[str, Any], theirs: str) -> Array | None:
    """An offset, under our name or the booster's."""
    if (given := kwargs.pop(theirs, None)) is not None and ours is not None:
        raise TypeError(f"{theirs} is another name for the offset. Give only one of them.")
    return ours if given is None else given
